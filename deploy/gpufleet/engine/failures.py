"""Finds the cause of a failed start in vLLM's log."""

import re
from collections.abc import Sequence

_TAIL = 12
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_CAUSE = re.compile(r"\b[\w.]*(?:Error|Exception): .*|\berror: .*|^gpufleet: .*")
# The API server ends with one of these, long after a worker has printed what really went wrong.
_ECHO = re.compile(r"See root cause above|initialization failed due to an exception|See stack trace")
_NOT_FATAL = re.compile(r"\b(?:WARNING|INFO|DEBUG)\b")
# Ranks also print this while one of them compiles, so it is a cause only where the log ends with it.
_LOCK_WAIT = re.compile(r"waiting for baton release at (\S+)")


def root_cause(log: Sequence[str]) -> str | None:
    for line in reversed(log):
        found = _CAUSE.search(_COLOUR.sub("", line))
        if found and not _ECHO.search(line) and not _NOT_FATAL.search(line[: found.start()]):
            return found[0].removeprefix("gpufleet: ").strip()
    return None


def _awaited_lock(log: Sequence[str]) -> str | None:
    for line in reversed(last_lines(log)):
        if found := _LOCK_WAIT.search(line):
            return (
                f"it waits for the compile lock {found[1]}; if nothing compiles, the lock is stale: remove it"
            )
        if root_cause([line]):
            break
    return None


def last_lines(log: Sequence[str]) -> tuple[str, ...]:
    """They begin with the cause, where later tracebacks have buried it."""
    lines = [_COLOUR.sub("", line) for line in log if line.strip()]
    cause = root_cause(lines) if any(map(_ECHO.search, lines[-_TAIL:])) else None
    if cause and not root_cause(lines[-_TAIL:]):
        return next(line for line in reversed(lines) if cause in line), "...", *lines[2 - _TAIL :]
    return tuple(lines[-_TAIL:])


def explain_exit(what_happened: str, log: Sequence[str]) -> str:
    cause = _awaited_lock(log) or root_cause(log)
    return f"{what_happened}: {cause}" if cause else what_happened
