"""Results go to standard output, and everything else to standard error."""

import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import msgspec
from rich.console import Console, Group
from rich.live import Live
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

# Markup is off so that users' text stays text.
out = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
err = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)

_QUIET_SECONDS = 20  # between reports of a long wait, where there is no terminal to redraw


def print_json(value: object) -> None:
    sys.stdout.write(msgspec.json.format(msgspec.json.encode(value)).decode() + "\n")


def print_table(headings: Sequence[str], rows: Sequence[Sequence[str | Text]]) -> None:
    table = Table(*headings, box=None, pad_edge=False, header_style="bold")
    for row in rows:
        table.add_row(*row)
    # Never cut or wrapped: names and URLs get copied.
    Console(markup=False, emoji=False, highlight=False, width=10_000).print(table)


def notice(label: str, text: str, style: str, console: Console = err) -> None:
    console.print(Text.assemble((f"{label}: ", f"bold {style}"), text))


def error(text: str) -> None:
    notice("error", text, "red")


class ConsoleProgress:
    def __init__(self) -> None:
        self._waits: dict[str, tuple[float, Spinner, str]] = {}
        self._reported: dict[str, float] = {}

    def event(self, text: str) -> None:
        err.print(text)

    def waiting(self, subject: str, text: str | None) -> None:
        now = time.monotonic()
        if text is None:
            self._waits.pop(subject, None)
            self._reported.pop(subject, None)
            return
        since, spinner, _ = self._waits.get(subject) or (now, Spinner("dots"), "")
        self._waits[subject] = (since, spinner, text)
        if not err.is_terminal and now >= self._reported.get(subject, now):
            self._reported[subject] = now + _QUIET_SECONDS
            err.print(f"{subject}: {text[:200]}")

    def __rich__(self) -> Group:
        lines = []
        for subject, (since, spinner, text) in list(self._waits.items()):
            line = Text.assemble(subject, (f" {time.monotonic() - since:.0f} s  {text}", "dim"))
            line.truncate(err.width - 3, overflow="ellipsis")
            spinner.update(text=line)
            lines.append(spinner)
        return Group(*lines)


@contextmanager
def live_progress() -> Iterator[ConsoleProgress]:
    progress = ConsoleProgress()
    if not err.is_terminal:
        yield progress
        return
    with Live(progress, console=err, transient=True, redirect_stdout=False):
        yield progress
