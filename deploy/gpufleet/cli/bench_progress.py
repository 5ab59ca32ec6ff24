"""Progress of a load test on standard error: a bar on a terminal, else a line now and then."""

import time

from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from gpufleet.cli.console import err
from gpufleet.load.runner import Step

_LINE_SECONDS = 10


class BenchProgress:
    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._bar: Progress | None = None
        self._step: Step | None = None
        self._started = self._printed = 0.0

    def __call__(self, step: Step, completed: int, failed: int) -> None:
        if not self._enabled:
            return
        now = time.monotonic()
        if step is not self._step:
            self.clear()
            self._step, self._started, self._printed = step, now, now
            self._bar = _start_bar(step.title) if err.is_terminal else None
        done = completed + failed
        counts = f"{done}{f'/{step.count}' if step.count else ''} requests" + f", {failed} failed" * bool(
            failed
        )
        if self._bar:
            by_time = (now - self._started) / step.duration if step.duration else 0.0
            share = max(done / step.count if step.count else 0.0, by_time)
            self._bar.update(self._bar.task_ids[0], completed=min(share, 0.999), counts=counts, refresh=True)
        elif now - self._printed >= _LINE_SECONDS:
            self._printed = now
            err.print(f"{step.title}: {counts}")

    def clear(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None


def _start_bar(title: str) -> Progress:
    columns = (TextColumn(title), BarColumn(), TextColumn("{task.fields[counts]}"), TimeElapsedColumn())
    bar = Progress(*columns, console=err, auto_refresh=False, transient=True)
    bar.add_task(title, total=1, counts="")
    bar.start()
    return bar
