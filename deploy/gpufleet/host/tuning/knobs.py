"""Where each setting is read and written on a running host."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from .. import machine
from ..files import Json
from ..gpus.amd import device_folders
from ..gpus.sensors import MILLION, clock_steps, hwmon_of
from ..machine import read
from .settings import DETERMINISM, RESET_METHODS, Key

NUMA_BALANCING = "proc/sys/kernel/numa_balancing"
HUGE_PAGES = "sys/kernel/mm/transparent_hugepage/enabled"
CPUS = "sys/devices/system/cpu"
RESET_METHOD = "sys/module/amdgpu/parameters/reset_method"
CLOCK_TABLE = "pp_od_clk_voltage"
AMD_FILES = {
    "memoryPartition": "current_memory_partition",
    "computePartition": "current_compute_partition",
    "performanceLevel": "power_dpm_force_performance_level",
}


def read_settings(root: Path, facts: Json) -> Json:
    """A set whose values are `{"value": ...}` and what the host offers. It omits what the host lacks."""
    folders = device_folders(root)
    gpus = {}
    for gpu in facts["gpus"]:
        folder = folders.get(gpu["pci"])
        gpus[gpu["pci"]] = {**_power(gpu, folder), **(_amd(gpu, folder) if folder else {})}
    return {"host": _host(root), "gpus": gpus}


def _host(root: Path) -> Json:
    found: Json = {"kernelArgs": {"value": (read(root / "proc/cmdline") or "").partition(" -- ")[0].split()}}
    balancing = machine.read_int(root / NUMA_BALANCING)
    if balancing is not None:
        found["numaBalancing"] = {"value": balancing}
    pages = read(root / HUGE_PAGES) or ""
    if active := re.search(r"\[(\w+)\]", pages):
        found["transparentHugePages"] = {"value": active[1], "choices": re.findall(r"\w+", pages)}
    if governors := _governors(root):
        offered = read(root / CPUS / next(iter(governors)) / "cpufreq/scaling_available_governors")
        distinct = set(governors.values())
        found["cpuGovernor"] = {
            "value": distinct.pop() if len(distinct) == 1 else governors,
            "choices": offered.split() if offered else None,
        }
    method = machine.read_int(root / RESET_METHOD)
    if method is not None:
        name = next((name for name, number in RESET_METHODS.items() if number == method), "auto")
        found["resetMethod"] = {"value": name, "writable": _writable(root / RESET_METHOD)}
    return found


def _governors(root: Path) -> dict[str, str]:
    cpus = (f"cpu{number}" for number in machine.numbered(root / CPUS, "cpu"))
    governors = {cpu: read(root / CPUS / cpu / "cpufreq/scaling_governor") for cpu in cpus}
    return {cpu: governor for cpu, governor in governors.items() if governor}


def _power(gpu: Json, folder: Path | None) -> Json:
    found: Json = {}
    if gpu.get("persistenceMode") is not None:
        found["persistenceMode"] = {"value": gpu["persistenceMode"]}
    cap = hwmon_of(folder) / "power1_cap" if folder else None
    unreadable = cap is not None and cap.exists() and read(cap) is None
    if gpu.get("powerCapWatts") or unreadable:
        found["powerCapWatts"] = {
            "value": gpu.get("powerCapWatts"),
            "min": gpu.get("powerCapMinWatts"),
            "max": gpu.get("powerCapMaxWatts"),
        }
    return found


def _amd(gpu: Json, folder: Path) -> Json:
    found: Json = {}
    for name, file in AMD_FILES.items():
        if (folder / file).exists():
            found[name] = {"value": gpu.get(name), "writable": _writable(folder / file)}
            offered = read(folder / file.replace("current_", "available_")) if "current_" in file else None
            if offered:
                found[name]["choices"] = re.findall(r"\w+", offered.lower())
    limit = re.search(r"^1: *(\d+)mhz", (read(folder / CLOCK_TABLE) or "").lower(), re.MULTILINE)
    if limit:
        found["determinismClockMhz"] = {
            "value": int(limit[1]) if gpu.get("performanceLevel") == DETERMINISM else None,
            "min": min(clock_steps(folder), default=None),
            "max": gpu.get("maxShaderClockMhz"),
        }
    return found


def _writable(path: Path) -> bool:
    # os.access always says yes to root, and sysfs then refuses.
    return bool(path.stat().st_mode & 0o200)


def write_setting(root: Path, key: Key, value: Any) -> None:
    """Asks for a value. Only reading it back shows whether that worked."""
    folder = device_folders(root).get(key.gpu) if key.gpu else None
    if key.gpu is None:
        _write_host(root, key.name, value)
    elif folder is None:
        flag = ("-pm", str(int(value))) if key.name == "persistenceMode" else ("-pl", f"{value:g}")
        machine.run(root, "nvidia-smi", "-i", key.gpu, *flag)
    elif key.name == "powerCapWatts":
        machine.write(hwmon_of(folder) / "power1_cap", str(round(value * MILLION)))
    elif key.name == "determinismClockMhz":
        machine.write(folder / CLOCK_TABLE, f"s 1 {value}")
        machine.write(folder / CLOCK_TABLE, "c")
    else:
        machine.write(
            folder / AMD_FILES[key.name], value if key.name == "performanceLevel" else value.upper()
        )


def _write_host(root: Path, name: str, value: Any) -> None:
    if name == "cpuGovernor":
        for cpu, current in _governors(root).items():
            governor = value.get(cpu, current) if isinstance(value, dict) else value
            machine.write(root / CPUS / cpu / "cpufreq/scaling_governor", governor)
    elif name == "numaBalancing":
        machine.write(root / NUMA_BALANCING, str(int(value)))
    elif name == "resetMethod":
        machine.write(root / RESET_METHOD, str(RESET_METHODS[value]))
    else:
        machine.write(root / HUGE_PAGES, value)
