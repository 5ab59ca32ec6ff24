"""Finds and ends a replica's own processes. vLLM's workers outlive their server and keep the GPU."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ..files import Json
from ..machine import boot_id, numbered, read

_PR_SET_CHILD_SUBREAPER = 36
_PATIENCE_SECONDS = 10


class _Process(NamedTuple):
    pid: int
    parent: int
    group: int
    session: int


def adopt_orphans() -> None:
    """Makes orphans children of this process, so that none escapes by starting its own session."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def own_identity() -> Json:
    return {"bootId": boot_id(Path("/")), "group": os.getpgid(0), "session": os.getsid(0)}


def kill_descendants() -> None:
    _kill_until_gone(lambda processes: _with_descendants({os.getpid()}, processes) - {os.getpid()})


def kill_leftovers(identity: Json) -> None:
    """Ends what a launcher that was itself killed left behind."""
    place = (identity["group"], identity["session"])

    def leftovers(processes: list[_Process]) -> set[int]:
        members = {process.pid for process in processes if (process.group, process.session) == place}
        return _with_descendants(members, processes)

    if identity["bootId"] == boot_id(Path("/")) and identity["group"] != os.getpgid(0):
        _kill_until_gone(leftovers)


def _kill_until_gone(select: Callable[[list[_Process]], set[int]]) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while (pids := select(_living())) and time.monotonic() < deadline:
        for pid in pids:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.05)


def _with_descendants(pids: set[int], processes: list[_Process]) -> set[int]:
    while children := {process.pid for process in processes if process.parent in pids} - pids:
        pids = pids | children
    return pids


def _living() -> list[_Process]:
    processes = []
    for pid in numbered(Path("/proc")):
        fields = (read(Path(f"/proc/{pid}/stat")) or "").rpartition(")")[2].split()
        if fields and fields[0] != "Z":
            processes.append(_Process(pid, *map(int, fields[1:4])))
    return processes
