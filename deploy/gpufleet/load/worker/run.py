"""One run: sends requests when they are due, records how they end, and watches its own lag."""

import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from .connection import Address
from .failure import STALLED, RequestError
from .gather import gather_seconds
from .report import Report
from .requests import Requests
from .schedule import schedule, slots
from .stream import Stream
from .task import Task
from .traffic import Traffic

LATE_SECONDS = 0.05  # a turn of the loop that takes longer has kept replies or requests waiting
_MAX_WAIT_SECONDS = 0.025  # short, so that a pause of the whole process shows as lag
_TIMER_SLACK_SECONDS = 0.001
_REVIEW_SECONDS = 0.25
_OPENS_PER_TURN = 16  # so that a burst of new requests cannot keep tokens waiting
_FAILURES_IN_A_ROW = 100


@dataclass
class _TargetState:
    open: int = 0
    last_used: float = 0.0
    failures_in_a_row: int = 0
    tokens_seen: int = 0  # in the open streams, at the last review
    progressed_at: float = 0.0


class Run:
    def __init__(self, task: Task) -> None:
        self._task = task
        self._requests = Requests(task)
        self._traffic = Traffic([Address(target) for target in task.targets])
        self._schedule = schedule(task)
        self._next = next(self._schedule, None)
        share = slots(task)
        self._limit = math.inf if share is None else len(share)
        # Workers start at different targets, so that the odd requests do not all go to the first.
        first, count = share.start if share else task.worker, len(task.targets)
        self._targets = [_TargetState(last_used=(n - first) % count - count) for n in range(count)]
        self._report = Report()
        self._sent = self._failed = 0
        self._slot_freed_at = self._gather = 0.0

    def run(self, stop: threading.Event, progress: Callable[[int, int], None]) -> Report:
        traffic, report = self._traffic, self._report
        traffic.origin = time.monotonic()
        review_at, turn_start, woke_at = _REVIEW_SECONDS, 0.0, 0.0
        while not stop.is_set() and not report.gave_up:
            wait = self._send_due()
            if not (self._next or traffic.streams or traffic.ended):
                break
            before = traffic.now()
            wait = 0.0 if traffic.ended else wait
            # A request that is still going out cannot wait: the pause would count towards its TTFT.
            gathering = self._gather and not traffic.sending
            if gathering:
                wait = max(0.0, min(wait, self._gather - (before - woke_at)))
                time.sleep(wait)
            ready = traffic.wait(0.0 if gathering else wait)
            woke_at = traffic.now()
            waited = min(woke_at - before, wait + _TIMER_SLACK_SECONDS)
            traffic.read(ready)
            if before >= review_at:
                review_at = before + _REVIEW_SECONDS
                self._review()
                shortest = min(report.columns["latency"][-32:], default=0.0)
                self._gather = (
                    gather_seconds(traffic.streams.values(), before, shortest) * traffic.kernel_stamps
                )
                progress(len(report.columns["start"]), self._failed)
            self._record_ended()
            now = traffic.now()
            self._record_lag(now - turn_start - waited)
            turn_start = now
        report.duration = traffic.now()
        report.open_seconds += sum(report.duration - stream.start for stream in traffic.streams.values())
        traffic.close()
        return report

    def _send_due(self) -> float:
        """Send what is due and has a slot. Returns how long to wait for replies before coming back."""
        traffic, duration = self._traffic, self._task.duration or math.inf
        for _ in range(_OPENS_PER_TURN):
            now = traffic.now()
            if self._next and (
                self._next[1] > duration or now > duration + LATE_SECONDS * bool(self._task.rate)
            ):
                self._next = None
            if not self._next or len(traffic.streams) >= self._limit:
                return _MAX_WAIT_SECONDS
            number, due = self._next
            if due > now:
                return min(due - now, _MAX_WAIT_SECONDS)
            self._send(number, due)
            self._next = next(self._schedule, None)
        return 0.0

    def _send(self, number: int, due: float) -> None:
        targets, traffic, report = self._targets, self._traffic, self._report
        index = min(range(len(targets)), key=lambda n: (targets[n].open, targets[n].last_used))
        target = targets[index]
        # Turns are counted per round of the targets, or one target could get all the timed streams.
        timed = self._sent // len(targets) % self._task.itl_sample == 0
        stream = Stream(self._task, number, index, self._requests.build(number, index, timed), timed)
        stream.start = target.last_used = traffic.now()
        stream.queue_time = stream.start - due
        if self._task.rate:
            report.max_send_lag = max(report.max_send_lag, stream.start - max(due, self._slot_freed_at))
        if not target.open:
            target.progressed_at = stream.start
        target.open += 1
        self._sent += 1
        traffic.open(stream, reuse=timed)
        report.peak_open = max(report.peak_open, len(traffic.streams))

    def _record_ended(self) -> None:
        traffic, report = self._traffic, self._report
        now = traffic.now()
        if traffic.ended and len(traffic.streams) + len(traffic.ended) >= self._limit:
            self._slot_freed_at = now
        for stream, error in traffic.ended:
            target = self._targets[stream.target]
            target.open -= 1
            target.progressed_at = now
            report.open_seconds += now - stream.start
            if error is None:
                target.failures_in_a_row = 0
                report.add_success(stream)
                continue
            self._failed += 1
            report.add_failure(stream, error)
            target.failures_in_a_row += 1
            if target.failures_in_a_row >= _FAILURES_IN_A_ROW + report.peak_open:
                self._give_up(stream.target, f"failed {target.failures_in_a_row} requests in a row")
        traffic.ended.clear()

    def _record_lag(self, lag: float) -> None:
        report = self._report
        report.busy_seconds += lag
        report.max_lag = max(report.max_lag, lag)
        if lag > LATE_SECONDS:
            report.late_seconds += lag

    def _review(self) -> None:
        """End the streams that never would.

        A request may wait long in a busy server's queue, so silence is judged by server, not by request.
        """
        traffic, timeout = self._traffic, self._task.stall_timeout
        now = traffic.now()
        quiet = {
            n for n, one in enumerate(self._targets) if one.open and now - one.progressed_at > timeout / 2
        }
        # Streams that are not timed leave their tokens in the kernel; look there before judging.
        traffic.read([(fd, 0) for fd, stream in traffic.streams.items() if stream.target in quiet])
        seen = [0] * len(self._targets)
        for stream in list(traffic.streams.values()):
            seen[stream.target] += len(stream.stamps)
            try:
                stream.check_length()
            except RequestError as error:
                traffic.end(stream, error)
        for index, target in enumerate(self._targets):
            if seen[index] != target.tokens_seen:
                target.tokens_seen, target.progressed_at = seen[index], now
            elif target.open and now - target.progressed_at > timeout:
                for stream in [one for one in traffic.streams.values() if one.target == index]:
                    traffic.end(stream, RequestError(STALLED, f"no token for {timeout:g} s"))
                    self._give_up(index, f"sent no token for {timeout:g} s with requests open")

    def _give_up(self, target: int, reason: str) -> None:
        self._report.gave_up = self._report.gave_up or (target, reason)
