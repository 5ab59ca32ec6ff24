"""Gives an engine its own GPUs and no others, through exactly one masking layer."""

from __future__ import annotations

import ctypes
import os
import platform
from pathlib import Path
from typing import NamedTuple

from ..errors import HostError
from ..files import Json
from ..gpus.holders import name_processes

MASKS = ("CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")

_SET_MEMPOLICY = {"x86_64": 238, "aarch64": 237}
_MPOL_BIND = 2


class Assigned(NamedTuple):
    gpu: Json
    device: Json


class Binding(NamedTuple):
    node: int
    cpus: frozenset[int]


def resolve_devices(references: list[Json], facts: Json) -> list[Assigned]:
    present = {
        (g["pci"], d["partition"]): Assigned(g, d) for g in facts["gpus"] for d in g.get("devices", [])
    }
    wanted = [(reference["pci"], reference.get("partition", 0)) for reference in references]
    if missing := [
        f"{pci} partition {partition}" for pci, partition in wanted if (pci, partition) not in present
    ]:
        raise HostError(f"its GPU is gone: {', '.join(missing)}; `gpufleet apply` places it elsewhere")
    return [present[key] for key in wanted]


def holders_of(assigned: list[Assigned]) -> str:
    return name_processes([holder for each in assigned for holder in each.device.get("holders", [])])


def mask_variables(assigned: list[Assigned]) -> dict[str, str]:
    if not assigned:
        return {}
    if assigned[0].gpu["vendor"] == "nvidia":
        return {"CUDA_VISIBLE_DEVICES": ",".join(each.gpu["uuid"] for each in assigned)}
    return {"HIP_VISIBLE_DEVICES": ",".join(str(each.device["index"]) for each in assigned)}


def device_arguments(runtime: str, assigned: list[Assigned], root: Path) -> list[str]:
    """A container sees only its own devices, numbered from 0, so it gets no mask."""
    if not assigned:
        return []
    if assigned[0].gpu["vendor"] == "nvidia":
        uuids = [each.gpu["uuid"] for each in assigned]
        if runtime == "docker":
            return [f'--gpus="device={",".join(uuids)}"']  # Docker reads this as CSV
        return [f"--device=nvidia.com/gpu={uuid}" for uuid in uuids]
    nodes = ["/dev/kfd", *(each.device["renderNode"] for each in assigned)]
    files = {node: root / node.lstrip("/") for node in nodes}
    # By number: a group's name would be looked up inside the image.
    groups = sorted({file.stat().st_gid for file in files.values()})
    return [
        *(f"--device={file}:{node}" for node, file in files.items()),
        *(f"--group-add={group}" for group in groups),
    ]


def numa_binding(assigned: list[Assigned]) -> Binding | None:
    """The node that all the GPUs share, with those of its CPUs that we may use."""
    nodes = {each.gpu.get("numaNode") for each in assigned}
    node = nodes.pop() if len(nodes) == 1 else None
    if node is None or not Path(f"/sys/devices/system/node/node{node}").is_dir():
        return None
    cpus = _cpu_set(assigned[0].gpu.get("cpus") or "") & os.sched_getaffinity(0)
    return Binding(node, frozenset(cpus)) if cpus else None


def binding_arguments(binding: Binding) -> list[str]:
    return [f"--cpuset-cpus={','.join(map(str, sorted(binding.cpus)))}", f"--cpuset-mems={binding.node}"]


def bind_this_process(binding: Binding) -> None:
    """Children inherit it. Where a sandbox refuses the memory policy, memory still follows the CPUs."""
    os.sched_setaffinity(0, binding.cpus)
    if call := _SET_MEMPOLICY.get(platform.machine()):
        mask = (ctypes.c_uint64 * 16)()
        mask[binding.node // 64] = 1 << binding.node % 64
        ctypes.CDLL(None).syscall(call, _MPOL_BIND, mask, ctypes.c_ulong(64 * len(mask)))


def _cpu_set(cpu_list: str) -> set[int]:
    ranges = (part.split("-") for part in cpu_list.split(",") if part)
    return {cpu for ends in ranges for cpu in range(int(ends[0]), int(ends[-1]) + 1)}
