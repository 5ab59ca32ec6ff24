"""Fits wanted settings to one host: drops what does not apply there, and adds what they imply."""

from __future__ import annotations

from ..errors import HostError
from ..files import Json
from .offers import compute_modes
from .settings import DETERMINISM, EVERY_GPU, GPU_SETTINGS, HOST_SETTINGS, Key, Values, flatten

BOTH_VENDORS = ("powerCapWatts", "persistenceMode")
# What a GPU without partitions amounts to.
WHOLE_GPU = {"computePartition": "spx", "memoryPartition": "nps1"}


def fit(wanted: Json, observed: Json) -> tuple[Values, list[str]]:
    """The values to hold the host at, and notes on what was left out."""
    readings = flatten(observed["settings"])
    values: Values = {}
    notes = []
    for key, value in _spread(flatten(wanted), observed).items():
        reason = _not_applicable(key, value, readings, observed)
        if reason is None:
            values[key] = value
        elif reason not in notes:
            notes.append(reason)
    _add_implied(values, readings, observed)
    return values, notes


def _add_implied(values: Values, readings: Values, observed: Json) -> None:
    found = flatten(observed["state"]["firstFound"])
    for pci, gpu in observed["gpus"].items():
        if gpu["vendor"] == "nvidia" and Key("powerCapWatts", pci) in values:
            persistence = Key("persistenceMode", pci)
            if persistence in readings:
                values[persistence] = True  # or the cap is lost when the last process exits
        if Key("determinismClockMhz", pci) in values:
            level = values.setdefault(Key("performanceLevel", pci), DETERMINISM)
            if level != DETERMINISM:
                raise HostError(f"{pci} cannot have both determinismClockMhz and performanceLevel {level}")
        memory, compute = values.get(Key("memoryPartition", pci)), Key("computePartition", pci)
        if memory and compute in readings and compute not in values:
            modes = compute_modes(gpu, memory)
            if found.get(compute, readings[compute]["value"]) not in modes:
                values[compute] = modes[0]


def _spread(values: Values, observed: Json) -> Values:
    spread: Values = {}
    for key in sorted(values, key=lambda key: key.gpu != EVERY_GPU):
        known = GPU_SETTINGS if key.gpu else HOST_SETTINGS
        if key.name not in known:
            raise HostError(f"{key} is not a setting; the settings here are {', '.join(known)}")
        if key.gpu not in (None, EVERY_GPU, *observed["gpus"]):
            raise HostError(f"there is no GPU at {key.gpu}; found: {', '.join(observed['gpus']) or 'none'}")
        for gpu in observed["gpus"] if key.gpu == EVERY_GPU else [key.gpu]:
            spread[Key(key.name, gpu)] = values[key]
    return {key: value for key, value in spread.items() if value is not None and value != []}


def _not_applicable(key: Key, value: object, readings: Values, observed: Json) -> str | None:
    if key in readings:
        return None
    vendors = {gpu["vendor"] for pci, gpu in observed["gpus"].items() if key.gpu in (None, pci)}
    if vendors == {"nvidia"} and (key.name == "resetMethod" or (key.gpu and key.name not in BOTH_VENDORS)):
        return f"{key.name} is left out on NVIDIA GPUs"
    if key.name == "numaBalancing" and not value:
        return "this kernel has no NUMA balancing to turn off"
    if WHOLE_GPU.get(key.name) == value:
        return f"{key.name} is left out on GPUs that have no partitions"
    if key.name == "powerCapWatts" and _is_second_die(key, readings, observed):
        return "powerCapWatts covers both dies of an MI250 module and is set on the first"
    return None


def _is_second_die(key: Key, readings: Values, observed: Json) -> bool:
    is_mi250 = observed["gpus"][key.gpu]["product"] == "AMD Instinct MI250"
    return is_mi250 and any(other.name == key.name for other in readings)
