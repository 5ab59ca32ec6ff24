"""Everything a host tells about its GPUs, in the shape of `gpufleet.model.facts.Facts`."""

from __future__ import annotations

import re
from pathlib import Path

from ..files import Json
from ..machine import boot_id, numbered, read
from .amd import read_amd
from .nvidia import read_nvidia

NUMA_NODES = "sys/devices/system/node"


def read_facts(root: Path) -> Json:
    """Only reads, and never fails: what cannot be read is null or absent, or listed in `problems`."""
    amd, driver_users, amd_problems = read_amd(root)
    nvidia, nvidia_problems = read_nvidia(root)
    return {
        "version": 1,
        "bootId": boot_id(root),
        "kernelVersion": read(root / "proc/sys/kernel/osrelease"),
        "rocmVersion": read(root / "opt/rocm/.info/version"),
        "numaNodes": [_numa_node(root, number) for number in numbered(root / NUMA_NODES, "node")],
        "gpus": sorted(amd + nvidia, key=lambda gpu: gpu["pci"]),
        "driverUsers": driver_users,
        "problems": amd_problems + nvidia_problems,
    }


def _numa_node(root: Path, number: int) -> Json:
    folder = root / NUMA_NODES / f"node{number}"
    memory = re.search(r"MemTotal: *(\d+) kB", read(folder / "meminfo") or "")
    return {
        "id": number,
        "cpus": read(folder / "cpulist"),
        "memoryBytes": int(memory[1]) * 1024 if memory else None,
    }
