"""Which processes have AMD GPUs open."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from ..files import Json
from ..machine import names, numbered, read, read_int
from .kfd import Node

KFD_PROCESSES = "sys/class/kfd/kfd/proc"
# Opening a render node costs a few page tables. A monitoring daemon stays far below this.
IDLE_VRAM_KIB = 16 * 1024


def describe_process(root: Path, pid: int) -> Json:
    groups = [line.split(":", 2) for line in (read(root / f"proc/{pid}/cgroup") or "").splitlines()]
    paths = {group[1]: group[-1] for group in groups if len(group) == 3}
    return {
        "pid": pid,
        "command": read(root / f"proc/{pid}/comm"),
        "cgroup": paths.get("name=systemd") or paths.get(""),
    }


def name_processes(processes: list[Json]) -> str:
    unique = {process["pid"]: process.get("command") or "a process" for process in processes}
    return ", ".join(f"{command} (pid {pid})" for pid, command in sorted(unique.items()))


def read_holders(root: Path, nodes: list[Node]) -> tuple[dict[int, list[Json]], list[Json]]:
    """The processes that use each device, by its position, and all that have the driver open."""
    compute = set(numbered(root / KFD_PROCESSES))
    users = set(compute)
    using: dict[int, set[int]] = defaultdict(set)
    by_gpu_id = {node.gpu_id(): node.position for node in nodes} if compute else {}
    for pid in compute:
        for gpu_id in _gpus_in_use(root / KFD_PROCESSES / str(pid)) & by_gpu_id.keys():
            using[by_gpu_id[gpu_id]].add(pid)
    # ROCm opens every render node that it can, so for its processes an open one means nothing.
    by_render_node = {node.render_node: node.position for node in nodes}
    for pid in numbered(root / "proc") if nodes else ():
        for descriptor, target in () if pid in compute else _open_files(root, pid):
            if target in by_render_node:
                users.add(pid)
                if not _is_idle(root / f"proc/{pid}/fdinfo/{descriptor}"):
                    using[by_render_node[target]].add(pid)
    described = {pid: describe_process(root, pid) for pid in sorted(users)}
    holders = {position: [described[pid] for pid in sorted(pids)] for position, pids in using.items()}
    return holders, list(described.values())


def _gpus_in_use(process: Path) -> set[int | None]:
    with_memory = {gpu_id for gpu_id in numbered(process, "vram_") if read_int(process / f"vram_{gpu_id}")}
    return {read_int(process / "queues" / queue / "gpuid") for queue in names(process / "queues")}.union(
        with_memory
    ) - {None}


def _open_files(root: Path, pid: int) -> Iterator[tuple[str, str]]:
    folder = root / f"proc/{pid}/fd"
    for descriptor in names(folder):
        try:
            yield descriptor, os.readlink(f"{folder}/{descriptor}")  # noqa: PTH115 (thousands of calls)
        except OSError:
            continue  # closed since the listing


def _is_idle(fdinfo: Path) -> bool:
    found = re.search(r"^drm-memory-vram:\s*(\d+) KiB", read(fdinfo) or "", re.MULTILINE)
    return found is not None and int(found[1]) < IDLE_VRAM_KIB
