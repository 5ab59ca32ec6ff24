"""Asks a pool what runs there, and keeps a way open to each replica for the controller's own probes."""

import contextlib
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from msgspec.structs import replace

from gpufleet.controller.documents import Documents
from gpufleet.controller.events import describe, log
from gpufleet.controller.pool import Drivers, PoolState, Survey
from gpufleet.controller.replicas import LISTENING, Key
from gpufleet.model.status import Endpoint, ReplicaStatus

_CONNECTING_AT_ONCE = 16


class _Link(NamedTuple):
    leads_to: tuple[str | None, ...]
    endpoint: Endpoint
    close: Callable[[], None]


class Surveyor:
    def __init__(self, pool: PoolState, documents: Documents) -> None:
        self._pool, self._documents, self._drivers = pool, documents, Drivers()
        self._links: dict[Key, _Link] = {}
        self._pause = self._not_before = 0.0

    def step(self) -> float:
        """Asks often while replicas change, and ever more seldom while they do not."""
        pool, settings = self._pool, self._pool.settings
        if (early := self._not_before - time.monotonic()) > 0:
            return early
        before = pool.statuses()
        try:
            survey = pool.survey = self._survey()
        except Exception:
            pool.survey = pool.survey and pool.survey._replace(is_current=False)
            raise
        finally:
            pool.was_asked, self._not_before = True, time.monotonic() + settings.interval
        self._documents.forget_removed(pool.name, survey.status)
        now = pool.statuses()
        if {each.name for each in before} - {each.name for each in now} and not pool.is_acting:
            pool.reconcile_at = 0
        self._connect(survey, now)
        is_changing = pool.is_acting or _states(before) != _states(now)
        # Pods come and go without us, and asking for them is cheap.
        longest = (
            settings.sensor_interval if pool.desired.goal.pool.kubernetes else settings.reconcile_interval
        )
        self._pause = min(
            2 * (settings.interval if is_changing else self._pause or settings.interval), longest
        )
        return self._pause

    def close(self) -> None:
        for key in list(self._links):
            self._drop(key)

    def _survey(self) -> Survey:
        pool, began = self._pool, time.monotonic()
        driver = self._drivers.of(pool.desired.goal.pool)
        status = driver.status(pool.deployments)
        known = pool.survey.status.unreachable if pool.survey else {}
        for host in sorted(status.unreachable.keys() - known.keys()):
            log("host-unreachable", "warning", pool=pool.name, host=host, message=status.unreachable[host])
        for host in sorted(known.keys() - status.unreachable.keys()):
            log("host-reachable", pool=pool.name, host=host)
        if pool.survey and status.unreachable and not status.record.number:
            # No host has answered, so this says nothing about the replicas.
            last = pool.survey.status
            return pool.survey._replace(
                status=replace(last, unreachable=status.unreachable), is_current=False
            )
        return Survey(status, began, driver)

    def _connect(self, survey: Survey, replicas: list[ReplicaStatus]) -> None:
        pool = self._pool
        for key in self._links.keys() - set(map(pool.key, replicas)):
            self._drop(key)
        with ThreadPoolExecutor(_CONNECTING_AT_ONCE) as threads:
            for replica in filter(self._needs_a_link, replicas if survey.is_current else ()):
                threads.submit(self._open, survey, replica)
        self._publish()

    def _needs_a_link(self, replica: ReplicaStatus) -> bool:
        """A tunnel can die, and a key or a model can change."""
        key = self._pool.key(replica)
        link, known = self._links.get(key), self._pool.replicas.get(key)
        is_broken = bool(
            known and known.finding and known.finding.health.state not in ("ready", replica.state)
        )
        return replica.state in LISTENING and (not link or link.leads_to != _address(replica) or is_broken)

    def _open(self, survey: Survey, replica: ReplicaStatus) -> None:
        key, stack = self._pool.key(replica), contextlib.ExitStack()
        self._drop(key)
        try:
            deployment = next(each for each in self._pool.deployments if each.name == replica.deployment)
            endpoint = stack.enter_context(survey.driver.connect(replica, deployment))
        except Exception as error:
            log("connect-failed", "warning", **key._asdict(), message=describe(error))
            return
        self._links[key] = _Link(_address(replica), endpoint, stack.close)
        self._publish()

    def _drop(self, key: Key) -> None:
        if link := self._links.pop(key, None):
            link.close()

    def _publish(self) -> None:
        self._pool.endpoints = {key: link.endpoint for key, link in self._links.copy().items()}


def _address(replica: ReplicaStatus) -> tuple[str | None, ...]:
    return replica.host, replica.url, replica.revision


def _states(replicas: list[ReplicaStatus]) -> dict[str, str]:
    return {replica.name: replica.state for replica in replicas}
