"""The result of one run, merged from the workers' reports, and whether it can be trusted."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from itertools import accumulate, zip_longest
from typing import NamedTuple

from gpufleet.load.counters import ServerStats
from gpufleet.load.distribution import Distribution
from gpufleet.load.server import Server
from gpufleet.load.worker.failure import CLIENT_LIMIT
from gpufleet.load.worker.report import Report
from gpufleet.load.worker.run import LATE_SECONDS
from gpufleet.load.worker.sketch import Sketch
from gpufleet.spec.loadtest import LoadTest

# A run is client-bound when a worker was late, or busy, for more than this share of it.
_LATE_SHARE = 0.1
_BUSY_SHARE = 0.9
_EXCUSED_SECONDS = 0.5  # less than this is a hiccup, however short the run


class Sample(NamedTuple):
    """A request that succeeded. Times are in seconds, `start` from the start of the run."""

    start: float
    server: int
    queue_time: float
    ttft: float
    e2el: float
    input_len: int
    output_len: int

    @property
    def tpot(self) -> float:
        return (self.e2el - self.ttft) / (self.output_len - 1) if self.output_len > 1 else 0.0


class Objective(NamedTuple):
    name: str
    metric: str
    percentile: float
    limit_ms: float


def objectives(test: LoadTest) -> list[Objective]:
    parts = {name: re.split("P|Ms", name) for name in test.slo}
    return [Objective(name, metric, float(rank), test.slo[name]) for name, (metric, rank, _) in parts.items()]


@dataclass(frozen=True, kw_only=True)
class Result:
    test: LoadTest
    concurrency: int | None
    count: int | None
    seed: int
    servers: Sequence[Server]
    reports: Sequence[Report]
    server_stats: ServerStats
    gpus: int | None
    watts: float | None
    interrupted: bool
    finished: datetime
    notes: Sequence[str]

    @cached_property
    def samples(self) -> list[Sample]:
        rows = (row for report in self.reports for row in zip(*report.columns.values(), strict=True))
        return sorted(
            Sample(start, int(server), queued, ttft, e2el, int(tokens_in), int(tokens_out))
            for server, start, queued, ttft, e2el, tokens_in, tokens_out in rows
        )

    @cached_property
    def latencies(self) -> dict[str, Distribution]:
        """By vLLM's name for each."""
        samples, of, gaps = self.samples, Distribution.of_samples, Sketch()
        for report in self.reports:
            gaps.merge(report.itl)
        return {
            "ttft": of(one.ttft for one in samples),
            "tpot": of(one.tpot for one in samples if one.output_len > 1),
            "itl": Distribution.of_sketch(gaps),
            "e2el": of(one.e2el for one in samples),
            "client_queue_time": of(one.queue_time for one in samples),
            "e2el_including_client_queue": of(one.e2el + one.queue_time for one in samples),
        }

    @property
    def percentiles(self) -> list[float]:
        return sorted({*self.test.percentiles, *(one.percentile for one in objectives(self.test))})

    @property
    def duration(self) -> float:
        return max(report.duration for report in self.reports)

    @cached_property
    def input_tokens(self) -> int:
        return sum(one.input_len for one in self.samples)

    @cached_property
    def output_tokens(self) -> int:
        return sum(one.output_len for one in self.samples)

    @property
    def output_throughput(self) -> float:
        return self.output_tokens / self.duration

    @property
    def joules_per_token(self) -> float | None:
        return self.watts / self.output_throughput if self.watts is not None and self.output_tokens else None

    @property
    def goodput(self) -> float | None:
        limits = [(name.removesuffix("Ms"), limit / 1000) for name, limit in self.test.goodput.items()]
        good = sum(all(getattr(one, name) <= limit for name, limit in limits) for one in self.samples)
        return good / self.duration if limits else None

    @property
    def failures(self) -> Counter[str]:
        """How many requests failed, by cause."""
        found = (Counter({one.cause: one.count}) for report in self.reports for one in report.failures)
        return sum(found, Counter())

    @property
    def mean_concurrency(self) -> float:
        return sum(report.open_seconds for report in self.reports) / self.duration

    @property
    def peak_tokens_per_second(self) -> float:
        seconds = zip_longest(*(report.tokens_by_second for report in self.reports), fillvalue=0.0)
        return float(round(max(map(sum, seconds), default=0.0)))

    @property
    def peak_requests_in_a_second(self) -> int:
        """vLLM's peak concurrency. It counts each request that touches a second, so it can pass the limit."""
        origin = self.samples[0].start if self.samples else 0.0
        changes = Counter(int(one.start - origin) for one in self.samples)
        changes.subtract(int(one.start + one.e2el - origin) + 1 for one in self.samples)
        return max(accumulate(changes[second] for second in sorted(changes)), default=0)

    @property
    def max_lag(self) -> float:
        return max(max(report.max_lag, report.max_send_lag) for report in self.reports)

    @property
    def busy_ratio(self) -> float:
        """Of the busiest worker."""
        return max(report.busy_seconds for report in self.reports) / self.duration

    @property
    def invalid_reasons(self) -> list[str]:
        """Why the figures do not describe the server under the load that was asked for."""
        reasons = [self._client_bound(), *(self._gave_up(report) for report in self.reports)]
        if self.interrupted:
            reasons.append("interrupted: the result is partial, and leaves out the requests that were open")
        if self.failures[CLIENT_LIMIT]:
            reasons.append(
                "client-bound: out of sockets or ports; raise `ulimit -n` or lower the concurrency"
            )
        if not self.samples:
            reasons.append("no request succeeded")
        return list(dict.fromkeys(filter(None, reasons)))

    @property
    def missed_objectives(self) -> list[str]:
        missed, failed = [], self.failures.total()
        sent = failed + len(self.samples)
        for name, metric, percentile, limit in objectives(self.test):
            measured = self.latencies[metric].percentile(percentile) * 1000
            if not self.latencies[metric].count:
                missed.append(f"{name} was not measured")
            elif measured > limit:
                missed.append(f"{name} is {measured:.1f}, over its limit of {limit:g}")
            elif 100 * failed > (100 - percentile) * sent:  # a request that failed kept no limit
                missed.append(f"{name} cannot hold, because {failed} of {sent} requests failed")
        return missed

    @property
    def slo_met(self) -> bool | None:
        return not (self.missed_objectives or self.invalid_reasons) if self.test.slo else None

    @property
    def failure_examples(self) -> list[str]:
        counts: Counter[tuple[int, str]] = Counter()
        examples = {}
        for one in (one for report in self.reports for one in report.failures):
            counts[one.target, one.cause] += one.count
            examples[one.target, one.cause] = self.servers[one.target].redact(one.example)
        return [
            f"{count} at {self.servers[target].name}, {cause}: {examples[target, cause]}"
            for (target, cause), count in counts.most_common()
        ]

    def _gave_up(self, report: Report) -> str | None:
        return report.gave_up and f"stopped early: {self.servers[report.gave_up[0]].name} {report.gave_up[1]}"

    def _client_bound(self) -> str | None:
        late, busy = max(report.late_seconds for report in self.reports), self.busy_ratio
        send_lag = max(report.max_send_lag for report in self.reports)
        if late > max(_LATE_SHARE * self.duration, _EXCUSED_SECONDS):
            what = f"was over {LATE_SECONDS * 1000:g} ms behind for {late / self.duration:.0%} of the run"
        elif busy > _BUSY_SHARE and self.duration > 2 * _EXCUSED_SECONDS:
            what = f"was busy for {busy:.0%} of the run"
        elif send_lag > max(_LATE_SHARE * self.duration, _EXCUSED_SECONDS):
            what = f"sent a request {send_lag:.1f} s after it was due"
        else:
            return None
        return f"client-bound: a worker {what}; use more --workers, --itl-sample 16 or a quieter machine"
