"""What a deployment's scheduled load tests have measured, as metrics."""

import time
from collections.abc import Sequence

from prometheus_client import Metric
from prometheus_client.utils import floatToGoString

from gpufleet.controller.catalogue import Page
from gpufleet.load.exposition import ResultCollector
from gpufleet.load.result import Result

_PER_TOKEN = (0.002, 0.004, 0.006, 0.008, 0.01, 0.015, 0.02, 0.03, 0.04, 0.05, 0.075, 0.1, 0.2, 0.5, 1, 5)
BUCKETS = {
    "ttft": (0.01, 0.025, 0.05, 0.1, 0.2, 0.35, 0.5, 0.75, 1, 1.5, 2, 3, 5, 10, 30, 120),
    "tpot": _PER_TOKEN,
    "itl": _PER_TOKEN,
    "e2el": (0.1, 0.25, 0.5, 1, 2, 3.5, 5, 7.5, 10, 15, 20, 30, 60, 120, 300, 900),
}
_FRESH_PERIODS = 3


class LoadHistory:
    """One thread writes it, and replaces each field whole."""

    def __init__(self, labels: dict[str, str], every: float) -> None:
        self.labels, self.every = labels, every
        self._runs = dict.fromkeys(("succeeded", "failed", "skipped"), 0)
        self._succeeded_at: float | None = None
        self._latest: tuple[float, list[Metric]] = (0, [])
        # By latency and concurrency: the count up to each bound, the count of all, and their sum.
        self._histograms: dict[tuple[str, str], list[float]] = {}

    def skipped(self) -> None:
        self._runs["skipped"] += 1

    def finished(self, results: Sequence[Result], succeeded: bool) -> None:
        self._latest = time.monotonic(), list(ResultCollector(results, self.labels).collect())
        histograms = dict(self._histograms)
        for result in (result for result in results if not result.invalid_reasons):
            for name, bounds in BUCKETS.items():
                key = name, str(result.concurrency or "unlimited")
                latency = result.latencies[name]
                new = [*map(latency.count_up_to, bounds), latency.count, latency.total]
                histograms[key] = list(map(sum, zip(new, histograms.get(key, [0] * len(new)), strict=True)))
        self._histograms = histograms
        self._succeeded_at = time.time() if succeeded else self._succeeded_at
        self._runs["succeeded" if succeeded else "failed"] += 1

    def write(self, page: Page) -> None:
        page.add("monitor_period_seconds", self.labels, self.every)
        page.add("monitor_last_success_timestamp_seconds", self.labels, self._succeeded_at)
        for outcome, runs in self._runs.items():
            page.add("monitor_runs_total", {**self.labels, "outcome": outcome}, runs)
        for (name, concurrency), (*counts, total) in self._histograms.items():
            family, labels = f"monitor_{name}_seconds", {**self.labels, "concurrency": concurrency}
            for bound, count in zip((*BUCKETS[name], float("inf")), counts, strict=True):
                page.add(family, {**labels, "le": floatToGoString(bound)}, count, "_bucket")  # type: ignore[no-untyped-call]
            page.add(family, labels, counts[-1], "_count")
            page.add(family, labels, total, "_sum")
        measured_at, families = self._latest
        if time.monotonic() < measured_at + _FRESH_PERIODS * self.every:
            page.merge(families)
