"""Whether a host offers a value. Pure: it judges an observation."""

from __future__ import annotations

from typing import Any

from ..files import Json
from ..gpus.products import device_count, product_of
from . import cmdline
from .settings import DETERMINISM, KERNEL_ARGS, RESET_METHODS, Key, Values, show

# The compute modes that amdgpu accepts in each memory mode. The first is its choice at load.
COMPUTE_MODES = {
    "nps1": ("spx", "dpx", "tpx", "qpx", "cpx"),
    "nps2": ("dpx", "qpx", "cpx"),
    "nps4": ("cpx", "qpx"),
}
WITH_DETERMINISM = ("gfx90a", "gfx942", "gfx950")
WITHOUT_FIXED_LEVELS = ("gfx942", "gfx950")
WITHOUT_MODE2 = ("gfx900", "gfx908")
# Most AMD GPUs give 0 as their lowest cap. A tenth of the highest is a slip, not a setting.
LOWEST_CAP_SHARE = 0.1


def compute_modes(gpu: Json, memory: str | None) -> tuple[str, ...]:
    modes = COMPUTE_MODES.get(memory or "nps1", ("cpx",))
    if memory == "nps2" and gpu["arch"] == "gfx942":
        return ("dpx",)
    return modes


def objection(key: Key, goals: Values, readings: Values, observed: Json) -> str | None:
    """Why the host cannot be brought to `goals[key]`, given the other goals."""
    value, reading = goals[key], readings.get(key)
    if key.name == "resetMethod":
        return _reset_method(value, goals, readings, observed)
    if key.name == "kernelArgs":
        return _kernel_args(value, readings[key]["value"], observed)
    if reading is None:
        if key.gpu:
            return "this GPU has no such setting; put it under an override for the GPU types that do"
        return "this host's kernel does not offer it; virtual machines often do not"
    if reading["value"] is None and key.name != "determinismClockMhz":
        return "its value cannot be read, as during a GPU reset; try again"
    if key.name == "computePartition":
        return _compute_partition(key, goals, readings, observed)
    if key.gpu and value != reading["value"]:
        return _gpu_setting(key, goals, reading, observed) or _outside(key, value, reading)
    return None if key.gpu else _outside(key, value, reading)


def _outside(key: Key, value: Any, reading: Json) -> str | None:
    choices = reading.get("choices")
    if choices and not isinstance(value, dict) and value not in choices:
        return f"the host offers {', '.join(choices)}"
    highest = reading.get("max")
    if highest:
        share = LOWEST_CAP_SHARE if key.name == "powerCapWatts" else 0
        lowest = max(reading["min"] or 0, round(highest * share))
        if not lowest <= value <= highest:
            return f"the range is {lowest:g} to {show(key.name, highest)}"
    return None


def _gpu_setting(key: Key, goals: Values, reading: Json, observed: Json) -> str | None:
    gpu, value = observed["gpus"][key.gpu], goals[key]
    if _is_virtual(gpu):
        return "this GPU is an SR-IOV virtual function; only the hypervisor can set it"
    if key.name == "memoryPartition":
        return _memory_partition(key, goals, reading, observed)
    if (value == DETERMINISM or key.name == "determinismClockMhz") and gpu["arch"] not in WITH_DETERMINISM:
        return f"{gpu['arch']} has no determinism mode"
    if key.name == "performanceLevel" and value in ("low", "high") and gpu["arch"] in WITHOUT_FIXED_LEVELS:
        return f"{gpu['arch']} takes only auto or manual; determinismClockMhz gives a steady clock"
    return None


def _is_virtual(gpu: Json) -> bool:
    product = product_of(gpu["deviceId"])
    return product is not None and gpu["deviceId"] in product.virtual_ids


def _memory_partition(key: Key, goals: Values, reading: Json, observed: Json) -> str | None:
    if not (reading["writable"] and reading.get("choices")):
        return "this amdgpu cannot switch memory modes; AMD's DKMS driver or a kernel newer than 6.12 can"
    hive = observed["gpus"][key.gpu]["hive"]
    for pci, gpu in observed["gpus"].items():
        if hive and gpu["hive"] == hive and goals.get(Key(key.name, pci)) != goals[key]:
            return f"a memory mode covers a whole XGMI hive, so {pci} must have it too"
    return None


def _compute_partition(key: Key, goals: Values, readings: Values, observed: Json) -> str | None:
    gpu, value, reading = observed["gpus"][key.gpu], goals[key], readings[key]
    memory_key = Key("memoryPartition", key.gpu)
    memory_now = readings.get(memory_key, {}).get("value")
    memory = goals.get(memory_key, memory_now)
    count = device_count(gpu["deviceId"], value)
    if value == reading["value"] and memory == memory_now:
        if count and 0 < gpu["devices"] < count:
            return f"it gives {gpu['devices']} of {count} devices; `gpufleet facts` says how to get the rest"
        return None
    if _is_virtual(gpu) or not reading["writable"]:
        return "this GPU cannot be partitioned from here; in an SR-IOV guest only the hypervisor can"
    if value not in compute_modes(gpu, memory):
        modes = ", ".join(compute_modes(gpu, memory))
        return f"memory mode {memory} allows {modes}; set a memoryPartition that goes with {value}"
    if memory == memory_now:
        return _outside(key, value, reading)
    # Newer drivers list only the modes of the present memory mode, so go by the product.
    product = product_of(gpu["deviceId"])
    if product and count and (product.dies % count or (count == product.dies and value != "cpx")):
        return f"{product.name} has no such mode"
    return None


def _reset_method(value: str, goals: Values, readings: Values, observed: Json) -> str | None:
    if value not in RESET_METHODS:
        return f"the methods are {', '.join(RESET_METHODS)}"
    if value == "mode2":
        for pci, gpu in observed["gpus"].items():
            if gpu["arch"] in WITHOUT_MODE2:
                return f"{gpu['arch']} ({pci}) has no mode2 reset; use mode1 or baco"
    number = str(RESET_METHODS[value])
    staying = [one for one in readings[KERNEL_ARGS]["value"] if one not in observed["state"]["addedArgs"]]
    argument = cmdline.last_with_key(staying + goals.get(KERNEL_ARGS, []), "amdgpu.reset_method")
    if argument and argument.partition("=")[2] != number:
        return f"{argument} on the kernel command line beats modprobe.d, so no reboot would help; remove it"
    rival = observed["rivalModuleOption"]
    if rival and rival["value"] != number:
        return f"{rival['file']} sets reset_method={rival['value']} and is read last; remove that option"
    return None


def _kernel_args(wanted: list[str], running: list[str], observed: Json) -> str | None:
    staying = [one for one in running if one in wanted or one not in observed["state"]["addedArgs"]]
    for argument in wanted:
        if not cmdline.SAFE_ARGUMENT.fullmatch(argument):
            return f"{argument!r} must be one word of letters, digits and _.,:=/+@-"
        if rival := cmdline.overridden_by(wanted, argument):
            return f"{argument} and {rival} contradict each other"
        rival = cmdline.overridden_by(staying, argument)
        if rival and cmdline.is_present(staying, argument) and rival not in wanted:
            return f"{rival} comes after {argument} on the kernel command line and wins; remove it"
        if not observed["bootloaderTool"] and not cmdline.in_effect(running, argument):
            return (
                f"neither update-grub nor grubby is installed; add {argument} with the host's own bootloader"
            )
    return None
