"""NVIDIA GPUs, as the driver's own tool reports them."""

from __future__ import annotations

import re
from collections import defaultdict
from pathlib import Path

from .. import machine
from ..errors import HostError
from ..files import Json
from .holders import describe_process

MIB = 2**20
TIMEOUT_SECONDS = 30
DECIMALS = {
    "power.draw": "powerWatts",
    "power.limit": "powerCapWatts",
    "power.min_limit": "powerCapMinWatts",
    "power.max_limit": "powerCapMaxWatts",
    "power.default_limit": "powerCapDefaultWatts",
    "temperature.gpu": "temperatureCelsius",
    "temperature.memory": "memoryTemperatureCelsius",
}
INTEGERS = {
    "utilization.gpu": "busyPercent",
    "clocks.current.sm": "shaderClockMhz",
    "clocks.max.sm": "maxShaderClockMhz",
    "clocks.current.memory": "memoryClockMhz",
    "ecc.errors.corrected.volatile.total": "correctableErrors",
    "ecc.errors.uncorrected.volatile.total": "uncorrectableErrors",
}
# The name is last because it alone might hold a comma.
FIELDS = (
    *("pci.bus_id", "pci.device_id", "index", "uuid", "compute_cap", "memory.total", "memory.used"),
    *("persistence_mode", "mig.mode.current", "driver_version", "vbios_version"),
    *DECIMALS,
    *INTEGERS,
    "name",
)
CLOCK_EVENTS = "clocks_event_reasons.active"
# Its bits: the power cap; the software and hardware heat limits; a hardware slowdown or power brake.
THROTTLES = {"power": 0x04, "thermal": 0x20 | 0x40, "other": 0x08 | 0x80}
SWITCH = {"Enabled": True, "Disabled": False}


def read_nvidia(root: Path) -> tuple[list[Json], list[str]]:
    """The GPUs, and what is wrong."""
    if machine.find_program(root, "nvidia-smi") is None:
        loaded = (root / "sys/module/nvidia").exists()
        return [], ["the NVIDIA driver is loaded but nvidia-smi is not installed"] if loaded else []
    problems: list[str] = []
    rows = [row for row in _query(root, "gpu", FIELDS, problems) if _address(row["pci.bus_id"])]
    holders = defaultdict(list)
    for process in _query(root, "compute-apps", ("gpu_uuid", "pid"), problems) if rows else ():
        if process["pid"].isdecimal():
            holders[process["gpu_uuid"]].append(describe_process(root, int(process["pid"])))
    gpus = [_gpu(root, row, holders[row["uuid"]]) for row in rows]
    # Asked apart, because a driver that lacks one field refuses the whole query.
    events = (
        {row["uuid"]: row[CLOCK_EVENTS] for row in _query(root, "gpu", ("uuid", CLOCK_EVENTS), [])}
        if rows
        else {}
    )
    for gpu in gpus:
        gpu["throttling"] = _throttling(events.get(gpu["uuid"], ""))
    problems += [
        f"{gpu['pci']} is in MIG mode, which gpufleet does not place replicas on"
        for gpu in gpus
        if gpu["mig"]
    ]
    return gpus, problems


def _query(root: Path, subject: str, fields: tuple[str, ...], problems: list[str]) -> list[dict[str, str]]:
    arguments = (f"--query-{subject}={','.join(fields)}", "--format=csv,noheader,nounits")
    try:
        output = machine.run(root, "nvidia-smi", *arguments, timeout=TIMEOUT_SECONDS)
    except HostError as error:
        problems.append(str(error))
        # With one GPU off the bus the tool fails, but may still list the others.
        output = error.output if isinstance(error, machine.ProgramError) else ""
    rows = ([cell.strip() for cell in line.split(",", len(fields) - 1)] for line in output.splitlines())
    return [dict(zip(fields, row)) for row in rows if len(row) == len(fields)]


def _gpu(root: Path, row: dict[str, str], holders: list[Json]) -> Json:
    pci = _address(row["pci.bus_id"])
    folder = root / f"sys/bus/pci/devices/{pci}"
    numa_node = machine.read_int(folder / "numa_node")
    vram, used = (_integer(row[field]) for field in ("memory.total", "memory.used"))
    vram_bytes = vram * MIB if vram else None
    mig = SWITCH.get(row["mig.mode.current"])
    vbios = _text(row["vbios_version"])
    device = {"partition": 0, "index": _integer(row["index"]), "vramBytes": vram_bytes, "holders": holders}
    return {
        "pci": pci,
        "vendor": "nvidia",
        "deviceId": row["pci.device_id"][2:6].lower() if row["pci.device_id"].startswith("0x") else None,
        "product": _text(row["name"]),
        "arch": "sm_" + row["compute_cap"].replace(".", "") if _decimal(row["compute_cap"]) else None,
        "uuid": _text(row["uuid"]),
        "numaNode": None if numa_node == -1 else numa_node,
        "cpus": machine.read(folder / "local_cpulist"),
        "vramBytes": vram_bytes,
        "vramUsedBytes": None if used is None else used * MIB,
        "mig": mig,
        "persistenceMode": SWITCH.get(row["persistence_mode"]),
        "driverVersion": _text(row["driver_version"]),
        "firmware": {"vbios": vbios} if vbios else None,
        **{key: _decimal(row[field]) for field, key in DECIMALS.items()},
        **{key: _integer(row[field]) for field, key in INTEGERS.items()},
        "devices": [] if mig else [device],
    }


def _throttling(cell: str) -> list[str] | None:
    if not re.fullmatch("0x[0-9a-fA-F]+", cell):
        return None
    return [cause for cause, bits in THROTTLES.items() if int(cell, 16) & bits]


def _address(bus_id: str) -> str | None:
    """The tool prints eight digits of domain in upper case; sysfs has four, in lower case."""
    found = re.fullmatch(r"([0-9a-f]+):([0-9a-f]{2}:[0-9a-f]{2}\.[0-7])", bus_id.lower())
    return f"{int(found[1], 16):04x}:{found[2]}" if found else None


def _text(cell: str) -> str | None:
    return None if cell in ("", "N/A") or cell.startswith("[") else cell


def _decimal(cell: str) -> float | None:
    return float(cell) if re.fullmatch(r"\d+(\.\d+)?", cell) else None


def _integer(cell: str) -> int | None:
    return int(cell) if cell.isdecimal() else None
