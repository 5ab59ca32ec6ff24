"""Plans one host's settings. The host repeats the same comparison before it writes."""

from typing import Any

import msgspec
from msgspec.structs import replace

from gpufleet.hardware.table import Hardware, by_name, identify
from gpufleet.host.files import Json
from gpufleet.host.gpus.products import device_count
from gpufleet.host.tuning.comparison import compare
from gpufleet.host.tuning.settings import GPU_SETTINGS, HOST_SETTINGS, nest
from gpufleet.model.facts import Device, Facts, Gpu, Holder
from gpufleet.model.tuning import HostTuning, SettingChange, Settings
from gpufleet.spec.hostprofile import HostProfile

# Two ways to steer one clock: the later one replaces the earlier.
RIVALS = {"performanceLevel": "determinismClockMhz", "determinismClockMhz": "performanceLevel"}
# The driver accepts more pairs than AMD has validated.
VALIDATED = {
    "mi300x": {("spx", "nps1"), ("dpx", "nps2"), ("cpx", "nps4")},
    "mi325x": {("spx", "nps1")},
    "mi350x": {("spx", "nps1"), ("dpx", "nps2"), ("qpx", "nps2"), ("cpx", "nps2")},
    "mi355x": {("spx", "nps1"), ("dpx", "nps2"), ("qpx", "nps2"), ("cpx", "nps2")},
}


def plan_host(profile: HostProfile | None, pool: str, facts: Facts, observed: Json) -> HostTuning:
    """With no profile, the plan gives back whatever this pool has set."""
    wanted = resolve_settings(profile, facts) if profile else Settings()
    tuning = plan_settings(wanted, pool, facts, observed)
    return replace(tuning, may_reboot=profile is not None and profile.reboot == "ifNeeded")


def plan_settings(wanted: Settings, pool: str, facts: Facts, observed: Json) -> HostTuning:
    """The plan for resolved settings, such as a host's last good ones."""
    result = compare(pool, msgspec.to_builtins(wanted), observed)
    state = observed["state"]
    ours = pool in state["pools"]
    tuning = HostTuning(
        wanted=msgspec.convert(nest(result.wanted), Settings),
        changes=msgspec.convert(result.changes, tuple[SettingChange, ...]),
        refusals=tuple(result.reasons()),
        blockers=msgspec.convert(result.blockers(observed), tuple[Holder, ...]),
        needs_record=result.needs_record,
        on_trial=ours and state["onTrial"] is not None,
        last_good=msgspec.convert(state["lastGood"], Settings) if ours and state["lastGood"] else None,
        failure=state["failure"] if ours else None,
    )
    return replace(tuning, notes=(*result.notes, *_unvalidated(facts, tuning)))


def resolve_settings(profile: HostProfile, facts: Facts) -> Settings:
    """Applies the overrides. One for a setting of the whole host counts if any of its GPUs matches."""
    hardware = {gpu.pci: identify(gpu) for gpu in facts.gpus}
    gpus = {pci: _layered(profile, [kind], GPU_SETTINGS) for pci, kind in hardware.items()}
    return Settings(
        host=_layered(profile, list(hardware.values()) or [by_name("cpu")], HOST_SETTINGS),
        gpus={pci: values for pci, values in gpus.items() if values},
    )


def facts_after(facts: Facts, tuning: HostTuning) -> Facts:
    """The facts to place replicas on. Indexes and render nodes of new devices are not known yet."""
    return replace(facts, gpus=tuple(_gpu_after(gpu, tuning) for gpu in facts.gpus))


def _layered(profile: HostProfile, hardware: list[Hardware], names: tuple[str, ...]) -> dict[str, Any]:
    values = profile.given()
    for override in profile.overrides:
        if any(override.when.matches(arch=one.arch, vendor=one.vendor, gpu=one.name) for one in hardware):
            given = override.given()
            replaced = {RIVALS[name]: None for name in RIVALS if given.get(name) is not None}
            values = {**values, **replaced, **given}
    return {name: values[name] for name in names if values.get(name) is not None}


def _gpu_after(gpu: Gpu, tuning: HostTuning) -> Gpu:
    new = {change.setting: change.wanted for change in tuning.changes if change.gpu == gpu.pci}
    gpu = replace(
        gpu,
        compute_partition=new.get("computePartition", gpu.compute_partition),
        memory_partition=new.get("memoryPartition", gpu.memory_partition),
        power_cap_watts=new.get("powerCapWatts", gpu.power_cap_watts),
    )
    if "computePartition" not in new:
        return gpu
    # An unknown product's count in CPX shows only afterwards; one device is certain.
    count = device_count(gpu.device_id, gpu.compute_partition) or 1
    vram = gpu.vram_bytes // count if gpu.vram_bytes else None
    return replace(gpu, devices=tuple(Device(partition=index, vram_bytes=vram) for index in range(count)))


def _unvalidated(facts: Facts, tuning: HostTuning) -> list[str]:
    changing = {change.gpu for change in tuning.changes if change.cost != "live" and not change.restore}
    pairs = {
        (identify(gpu).name, gpu.compute_partition, gpu.memory_partition)
        for gpu in facts_after(facts, tuning).gpus
        if gpu.pci in changing and gpu.memory_partition
    }
    return sorted(
        f"AMD has not validated {compute} with {memory} on {name}, though the driver accepts it"
        for name, compute, memory in pairs
        if name in VALIDATED and (compute, memory) not in VALIDATED[name]
    )
