"""The workers of a load test, and the conversation with them."""

import contextlib
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from importlib import resources
from typing import Protocol

import msgspec

from gpufleet.load.worker.report import Report
from gpufleet.load.worker.task import Task
from gpufleet.model.errors import FleetError

_SILENCE_SECONDS = 60  # a running worker speaks four times a second


class Channel(Protocol):
    """The standard input and output of a worker, wherever it runs."""

    def write(self, data: bytes, /) -> None: ...

    def readline(self) -> bytes:
        """Once the worker has gone, it gives nothing or raises OSError."""


class _Message(msgspec.Struct):
    ready: bool = False
    progress: tuple[int, int] | None = None
    report: Report | None = None
    error: str | None = None


class _Process:
    def __init__(self) -> None:
        # In a group of its own, so that Ctrl-C reaches only us and the worker can still report. Not in
        # a session of its own, where Linux would schedule it apart and ignore `nice`.
        command = [sys.executable, "-P", "-m", "gpufleet.load.worker"]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, process_group=0
        )
        assert self._process.stdin
        assert self._process.stdout
        self._input, self._output = self._process.stdin, self._process.stdout

    def write(self, data: bytes) -> None:
        self._input.write(data)
        self._input.flush()

    def readline(self) -> bytes:
        return self._output.readline()

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        for pipe in (self._input, self._output):
            with contextlib.suppress(OSError):
                pipe.close()


@contextlib.contextmanager
def local_workers(count: int) -> Iterator[Sequence[Channel]]:
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(contextlib.closing(_Process())) for _ in range(count)]


def worker_sources() -> dict[str, str]:
    """The worker's files by name. In a folder called `worker`, `python3 -m worker` runs them."""
    files = resources.files("gpufleet.load.worker").iterdir()
    return {file.name: file.read_text(encoding="utf-8") for file in files if file.name.endswith(".py")}


class _Member:
    """Sends one order, and follows the worker in a thread until it has answered."""

    def __init__(self, channel: Channel, order: dict[str, object]) -> None:
        self.progress = (0, 0)
        self.answer: _Message | None = None
        self.answered = threading.Event()
        self.heard_at = time.monotonic()
        self._channel = channel
        self.tell(order)
        threading.Thread(target=self._listen, daemon=True).start()

    def tell(self, order: dict[str, object]) -> None:
        with contextlib.suppress(OSError):  # the listener finds out that the worker has gone
            self._channel.write(msgspec.json.encode(order) + b"\n")

    def _listen(self) -> None:
        try:
            while (message := msgspec.json.decode(self._channel.readline(), type=_Message)).progress:
                self.progress, self.heard_at = message.progress, time.monotonic()
        except OSError as error:
            message = _Message(error=str(error))
        except ValueError:
            message = _Message(error="it ended without a result")
        self.answer = message
        self.answered.set()


class Team:
    def __init__(self, channels: Sequence[Channel]) -> None:
        self._channels = channels
        self._busy: Sequence[Channel] = ()
        self.interrupted = False

    def prepare(self, task: Task) -> None:
        """Give each worker its share, and wait until all can start at once."""
        size = min(limit for limit in (len(self._channels), task.concurrency, task.count) if limit)
        self._busy = self._channels[:size]
        shares = (replace(task, worker=number, workers=size) for number in range(size))
        _wait([_Member(channel, {"task": share}) for channel, share in zip(self._busy, shares, strict=True)])

    def run(self, progress: Callable[[int, int], None]) -> list[Report]:
        """After Ctrl-C, the reports hold what was measured until then, and `interrupted` is set."""
        members = [_Member(channel, {"go": True}) for channel in self._busy]
        try:
            _wait(members, progress)
        except KeyboardInterrupt:
            self.interrupted = True
            _stop(members)
            _wait(members)
        return [member.answer.report for member in members if member.answer and member.answer.report]


def _wait(members: list[_Member], progress: Callable[[int, int], None] | None = None) -> None:
    while True:
        waiting = [member for member in members if not member.answered.is_set()]
        for number, member in enumerate(members, 1):
            answer = member.answer
            if answer and answer.error:
                raise FleetError(f"load worker {number}: {answer.error}")
            if not answer and time.monotonic() - member.heard_at > _SILENCE_SECONDS:
                raise FleetError(f"load worker {number} has said nothing for {_SILENCE_SECONDS} s")
            if answer and answer.report and answer.report.gave_up:
                _stop(waiting)
        if not waiting:
            return
        if progress:
            progress(sum(one.progress[0] for one in members), sum(one.progress[1] for one in members))
        waiting[0].answered.wait(0.25)


def _stop(members: list[_Member]) -> None:
    for member in members:
        member.tell({"stop": True})
