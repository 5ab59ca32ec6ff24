"""Joins the documents, the probes and each pool's threads. It runs on the event loop, and never blocks."""

import asyncio
import time
from collections.abc import Callable

from gpufleet import __version__
from gpufleet.controller.catalogue import Page
from gpufleet.controller.crew import Crew
from gpufleet.controller.discovery import target_groups
from gpufleet.controller.documents import Documents
from gpufleet.controller.events import log
from gpufleet.controller.metrics import write_pool, write_replica
from gpufleet.controller.pool import PoolState
from gpufleet.controller.repairs import Repairs
from gpufleet.controller.replicas import Key, Replica, follow
from gpufleet.controller.settings import Settings
from gpufleet.controller.worker import Worker
from gpufleet.health.watcher import Target, Watcher
from gpufleet.host.files import Json

_STOP_SECONDS = 45
_FIRST_SURVEY_SECONDS = 60


class WatchedFleet:
    def __init__(self, settings: Settings, documents: Documents, leads: Callable[[], bool]) -> None:
        self._settings, self._documents, self._leads = settings, documents, leads
        self._watcher: Watcher[Key] = Watcher(settings.interval, settings.timeout)
        self._repairs = Repairs(settings.restart_after, settings.restart_budget)
        self._crews: dict[str, Crew] = {}
        self._leaving: list[Crew] = []
        self._others: dict[Key, Replica] = {}
        self._started = time.monotonic()

    @property
    def workers(self) -> list[Worker]:
        return [worker for crew in self._crews.values() for worker in crew.workers]

    def tick(self) -> None:
        self._follow_documents()
        verify = not self._settings.insecure
        others = {Key("", "", each.url): Target(each, verify) for each in self._documents.endpoints}
        own = {
            key: Target(each) for crew in self._crews.values() for key, each in crew.pool.endpoints.items()
        }
        self._watcher.watch(own | others)
        findings = self._watcher.findings
        self._others = follow(
            self._others, ((key, found.health, found, None) for key in others if (found := findings.get(key)))
        )
        for crew in self._crews.values():
            crew.take_in(findings)
        suspected = self._repairs.suspects_itself
        self._repairs.review(self._replicas())
        if self._repairs.suspects_itself and not suspected:
            log("self-suspicion", "error", message="nearly every replica looks dead, so none is restarted")
        elif suspected and not self._repairs.suspects_itself:
            log("self-suspicion-over")
        for crew in self._crews.values():
            crew.prompt()

    def page(self) -> Page:
        page, mode = Page(), "observe" if self._settings.observe_only else "repair"
        page.add("controller_info", {"version": __version__, "mode": mode}, 1)
        page.add("controller_leader", {}, self._leads())
        page.add("controller_suspects_itself", {}, self._repairs.suspects_itself)
        page.add("restart_budget_remaining", {}, self._repairs.budget_left)
        page.add("documents_valid", {}, self._documents.is_valid)
        for replica in self._replicas():
            write_replica(page, replica)
        for crew in self._crews.values():
            write_pool(page, crew.pool)
            for history in crew.monitor.histories.values():
                history.write(page)
        return page

    def targets(self) -> list[Json] | None:
        """None just after a start, when a short list would make Prometheus drop engines that are there."""
        pools = [crew.pool for crew in self._crews.values()]
        if time.monotonic() < self._started + _FIRST_SURVEY_SECONDS and not all(x.was_asked for x in pools):
            return None
        return list(target_groups(pools, self._documents.endpoints))

    async def stop(self) -> bool:
        """Whether every thread has ended, and so has given its lock back."""
        crews = [*self._crews.values(), *self._leaving]
        for crew in crews:
            crew.stop()
        await self._watcher.close()
        deadline = time.monotonic() + _STOP_SECONDS
        while any(map(_is_working, crews)) and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        await asyncio.gather(*(asyncio.to_thread(crew.surveyor.close) for crew in crews))
        return not any(map(_is_working, crews))

    def _follow_documents(self) -> None:
        pools = self._documents.pools
        for name in self._crews.keys() - pools.keys():
            self._leaving.append(self._crews.pop(name))
            self._leaving[-1].stop()
        for crew in [crew for crew in self._leaving if not _is_working(crew)]:
            self._leaving.remove(crew)
            asyncio.get_running_loop().run_in_executor(None, crew.surveyor.close)
        for name, desired in pools.items():
            if name not in self._crews:
                pool = PoolState(desired, self._settings, self._leads)
                self._crews[name] = Crew(pool, self._documents, self._repairs)
            self._crews[name].want(desired)

    def _replicas(self) -> list[Replica]:
        return [
            *(x for crew in self._crews.values() for x in crew.pool.replicas.values()),
            *self._others.values(),
        ]


def _is_working(crew: Crew) -> bool:
    return any(worker.is_alive for worker in crew.workers)
