"""Runs a pool's scheduled load tests, one at a time."""

import math
import time
from collections.abc import Mapping, Sequence
from functools import partial

from gpufleet.controller.documents import Desired, Documents
from gpufleet.controller.events import describe, log
from gpufleet.controller.load_metrics import LoadHistory
from gpufleet.controller.pool import PoolState
from gpufleet.controller.replicas import Replica
from gpufleet.host.progress import Reading
from gpufleet.load.result import Result
from gpufleet.load.runner import Subject, measure
from gpufleet.load.server import Server
from gpufleet.spec.loadtest import LoadTest
from gpufleet.spec.units import seconds

_HEAVY_KV_USAGE = 0.5


class _SkippedError(Exception):
    pass


def schedule(pools: Mapping[str, Desired]) -> dict[tuple[str, str], tuple[float, float]]:
    """Each test's period and its offset in Unix time: spread evenly, and alike after a restart."""
    periods = sorted(
        ((pool, wanted.name), seconds(wanted.deployment.monitor.every))
        for pool, desired in pools.items()
        for wanted in desired.goal.deployments
        if wanted.deployment.monitor
    )
    return {key: (every, every * index / len(periods)) for index, (key, every) in enumerate(periods)}


def why_too_busy(readings: Sequence[Reading | None], test: LoadTest) -> str | None:
    """Under such traffic the test would slow users down, and measure mostly them."""
    known = [reading for reading in readings if reading and reading.total("running") is not None]
    if len(known) < len(readings):
        return "its traffic is unknown, since a replica shows no metrics"
    if waiting := sum(reading.total("waiting") or 0 for reading in known):
        return f"{waiting:g} requests are queued"
    if (usage := max(reading.kv_usage or 0 for reading in known)) >= _HEAVY_KV_USAGE:
        return f"a KV cache is {usage:.0%} full"
    running = sum(reading.total("running") or 0 for reading in known)
    limit = max(len(known), *((level or 0) / 2 for level in test.levels))
    return f"{running:g} requests are running" if running > limit else None


class Monitor:
    def __init__(self, pool: PoolState, documents: Documents) -> None:
        self.histories: dict[str, LoadHistory] = {}  # by deployment
        self._pool, self._documents = pool, documents
        self._slots: dict[tuple[str, float, float], float] = {}

    def step(self) -> float:
        pool, tests = self._pool, self._pool.desired.monitors if self._pool.may_act else {}
        timings = [
            (name, *timing)
            for (its_pool, name), timing in schedule(self._documents.pools).items()
            if its_pool == pool.name and name in tests
        ]
        self.histories = {name: self._history(name, tests[name], every) for name, every, _ in timings}
        self._slots = {timing: self._slots.get(timing) or _next_slot(*timing[1:]) for timing in timings}
        timing = min(self._slots, key=self._slots.__getitem__, default=None)
        if timing and self._slots[timing] <= time.time():
            self._run(timing[0], tests[timing[0]])
            self._slots[timing] = _next_slot(*timing[1:])
        return min(min(self._slots.values(), default=math.inf) - time.time(), pool.settings.interval)

    def _history(self, name: str, test: LoadTest, every: float) -> LoadHistory:
        labels = {"pool": self._pool.name, "deployment": name, "load_test": test.name}
        old = self.histories.get(name)
        return old if old and (old.labels, old.every) == (labels, every) else LoadHistory(labels, every)

    def _run(self, name: str, test: LoadTest) -> None:
        history = self.histories[name]
        try:
            results = self._measure(name, test)
        except _SkippedError as reason:
            history.skipped()
            log("load-test-skipped", "info", **history.labels, message=str(reason))
        except Exception as error:
            history.finished([], succeeded=False)
            log("load-test-failed", "error", **history.labels, message=describe(error))
        else:
            problems = [text for each in results for text in (*each.invalid_reasons, *each.failure_examples)]
            history.finished(results, succeeded=not problems)
            log(
                "load-test-failed" if problems else "load-test",
                "error" if problems else "info",
                **history.labels,
                tokensPerSecond=[round(each.output_throughput, 1) for each in results],
                missed=[text for each in results for text in each.missed_objectives],
                message="; ".join(problems),
            )

    def _measure(self, name: str, test: LoadTest) -> list[Result]:
        pool, endpoints = self._pool, self._pool.endpoints
        self._stop_if_disturbed(name)
        serving = [each for each in pool.replicas.values() if each.key.deployment == name and _serves(each)]
        if not (serving := [each for each in serving if each.key in endpoints]) or not pool.survey:
            raise _SkippedError("no replica is ready")
        if reason := why_too_busy([each.finding and each.finding.reading for each in serving], test):
            raise _SkippedError(reason)
        statuses = [each.status for each in serving if each.status]
        gpus = sum(status.gpus for status in statuses)
        subject = Subject(
            servers=[Server.of_replica(each.key.replica, endpoints[each.key]) for each in serving],
            gpus=gpus or None,
            power=partial(pool.survey.driver.power, statuses) if gpus else None,
        )

        def tick() -> None:
            self._stop_if_disturbed(name)
            now = (pool.replicas.get(each.key) for each in serving)
            readings = (each.finding.reading for each in now if each and each.finding)
            waiting = sum(reading.total("waiting") or 0 for reading in readings if reading)
            if waiting > max(level or math.inf for level in test.levels):
                raise _SkippedError(f"{waiting:g} requests are queued, more than the test has sent")

        return measure(test, subject, tick)

    def _stop_if_disturbed(self, name: str) -> None:
        """A rollout's gate and this test would spoil each other's figures."""
        pool = self._pool
        if not pool.may_act:
            raise _SkippedError("this controller is stepping down")
        if pool.is_acting or pool.is_rolling_out(name):
            raise _SkippedError("a rollout or a repair is under way")


def _serves(replica: Replica) -> bool:
    return replica.state == "ready" and replica.status is not None and replica.status.routed


def _next_slot(every: float, offset: float) -> float:
    return ((time.time() - offset) // every + 1) * every + offset
