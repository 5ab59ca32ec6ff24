"""What a worker measured. Times are seconds from the start of the run."""

import bisect
import operator
from array import array
from dataclasses import dataclass, field
from typing import Any

from .failure import RequestError
from .sketch import Sketch
from .stream import Stream

COLUMNS = ("target", "start", "queue_time", "ttft", "latency", "input_len", "output_len")


@dataclass
class Failures:
    target: int
    cause: str
    example: str
    count: int = 0


@dataclass
class Report:
    # One value in each column for every request that succeeded. The worker holds them as arrays.
    columns: dict[str, Any] = field(default_factory=lambda: {name: array("d") for name in COLUMNS})
    itl: Sketch = field(default_factory=Sketch)
    tokens_by_second: list[float] = field(default_factory=list)
    failures: list[Failures] = field(default_factory=list)
    details: list[dict[str, Any]] = field(default_factory=list)
    without_usage: int = 0
    other_input_len: int = 0
    duration: float = 0.0
    open_seconds: float = 0.0  # summed over requests, failed ones too
    peak_open: int = 0
    busy_seconds: float = 0.0
    late_seconds: float = 0.0
    max_lag: float = 0.0
    max_send_lag: float = 0.0
    gave_up: tuple[int, str] | None = None  # on which target, and why

    def add_success(self, stream: Stream) -> None:
        # Sorted, because the kernel's stamps are on the wall clock, which can be set back.
        events, stamps = stream.events, sorted(stream.stamps) if stream.timed else stream.stamps
        input_len = events.input_tokens or stream.request.input_len
        output_len = events.output_tokens or len(stamps)
        ttft, latency = max(0.0, stamps[0] - stream.start), max(0.0, stamps[-1] - stream.start)
        row = (stream.target, stream.start, stream.queue_time, ttft, latency, input_len, output_len)
        for column, value in zip(self.columns.values(), row, strict=True):
            column.append(value)
        self.without_usage += not events.output_tokens
        self.other_input_len += input_len != stream.request.input_len
        gaps = list(map(operator.sub, stamps[1:], stamps)) if stream.timed else []
        self.itl.add(gaps)
        self._count_by_second(stream, output_len)
        if events.texts is not None:
            self._add_detail(stream, (input_len, output_len, ttft, gaps, latency), "")

    def add_failure(self, stream: Stream, error: RequestError) -> None:
        same = [one for one in self.failures if (one.target, one.cause) == (stream.target, error.cause)]
        if not same:
            same.append(Failures(stream.target, error.cause, str(error)))
            self.failures += same
        same[0].count += 1
        if stream.events.texts is not None:
            self._add_detail(stream, (stream.request.input_len, 0, 0.0, [], 0.0), f"{error.cause}: {error}")

    def _add_detail(self, stream: Stream, measured: tuple[Any, ...], error: str) -> None:
        detail = dict(zip(("input_lens", "output_lens", "ttfts", "itls", "latencies"), measured, strict=True))
        detail.update(start_times=stream.start, queue_times=stream.queue_time, number=stream.number)
        detail.update(generated_texts="".join(stream.events.texts or []), target=stream.target, errors=error)
        self.details.append(detail)

    def _count_by_second(self, stream: Stream, tokens: int) -> None:
        """Tokens are shared evenly among a stream's events, or over its time where events have no times."""
        stamps, counts = stream.stamps, self.tokens_by_second
        first, last = max(0.0, stamps[0]), max(0.0, stamps[-1])
        counts += [0.0] * (int(last) + 1 - len(counts))
        counted = 0.0
        for second in range(int(first), int(last)):
            if stream.timed:
                share = bisect.bisect_left(stamps, second + 1) / len(stamps)
            else:
                share = (second + 1 - first) / (last - first)
            counts[second] += share * tokens - counted
            counted = share * tokens
        counts[int(last)] += tokens - counted
