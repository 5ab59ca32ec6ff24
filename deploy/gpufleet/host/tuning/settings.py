"""The settings, and the shape in which a set of them travels.

As JSON a set is `{"host": {name: value}, "gpus": {pci: {name: value}}}`.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from ..files import Json

# In the order of writing: a memory mode resets the compute mode, NVIDIA keeps a cap only in
# persistence mode, and a determinism clock needs its performance level.
GPU_SETTINGS = (
    "memoryPartition",
    "computePartition",
    "persistenceMode",
    "powerCapWatts",
    "performanceLevel",
    "determinismClockMhz",
)
HOST_SETTINGS = ("resetMethod", "numaBalancing", "transparentHugePages", "cpuGovernor", "kernelArgs")
ORDER = GPU_SETTINGS + HOST_SETTINGS
RESET_METHODS = {"auto": -1, "legacy": 0, "mode0": 1, "mode1": 2, "mode2": 3, "baco": 4}
DETERMINISM = "perf_determinism"
EVERY_GPU = "*"


class Key(NamedTuple):
    name: str
    gpu: str | None = None

    def __str__(self) -> str:
        return f"{self.name} of {self.gpu}" if self.gpu else self.name


Values = dict[Key, Any]
KERNEL_ARGS = Key("kernelArgs")
RESET_METHOD = Key("resetMethod")


def flatten(settings: Json | None) -> Values:
    scopes = {None: (settings or {}).get("host", {}), **(settings or {}).get("gpus", {})}
    return {Key(name, gpu): value for gpu, values in scopes.items() for name, value in values.items()}


def nest(values: Values) -> Json:
    settings: Json = {"host": {}, "gpus": {}}
    for key, value in values.items():
        scope = settings["gpus"].setdefault(key.gpu, {}) if key.gpu else settings["host"]
        scope[key.name] = value
    return settings


def in_order(values: Values) -> list[Key]:
    return sorted(values, key=lambda key: (ORDER.index(key.name), key.gpu or ""))


def satisfies(key: Key, current: Any, wanted: Any) -> bool:
    if current is None:
        return wanted is None
    if key.name == "numaBalancing" and isinstance(wanted, bool):
        return bool(current) == wanted  # a bit mask, in which anything but 0 is on
    if key.name == "powerCapWatts":
        return bool(abs(current - wanted) < 1)  # amdgpu keeps whole watts
    return bool(current == wanted)


def show(name: str, value: Any) -> str:
    """A value as a person would say it."""
    if value is None:
        return "off" if name == "determinismClockMhz" else "unknown"
    if name in ("numaBalancing", "persistenceMode"):
        return f"on ({value})" if value > 1 else "on" if value else "off"
    if name == "powerCapWatts":
        return f"{value:g} W"
    if name == "determinismClockMhz":
        return f"{value} MHz"
    if isinstance(value, dict):
        return " and ".join(sorted(set(value.values())))
    if isinstance(value, list):
        return " ".join(value) or "none"
    return str(value)
