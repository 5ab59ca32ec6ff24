"""The HostProfile document as a typed object."""

from typing import Any, Literal

import msgspec
from msgspec import UNSET, UnsetType

from gpufleet.model.base import Value
from gpufleet.spec.objects import HardwareMatch


class HostSettings(Value, frozen=True, kw_only=True):
    """A setting can be left out, or be null, which in an override takes back an earlier value."""

    numa_balancing: bool | UnsetType | None = UNSET
    transparent_huge_pages: str | UnsetType | None = UNSET
    cpu_governor: str | UnsetType | None = UNSET
    kernel_args: tuple[str, ...] | UnsetType | None = UNSET
    reset_method: str | UnsetType | None = UNSET
    power_cap_watts: int | UnsetType | None = UNSET
    performance_level: str | UnsetType | None = UNSET
    determinism_clock_mhz: int | UnsetType | None = UNSET
    compute_partition: str | UnsetType | None = UNSET
    memory_partition: str | UnsetType | None = UNSET

    def given(self) -> dict[str, Any]:
        """The settings that are not left out, spelled as in the document."""
        values = {
            field.encode_name: getattr(self, field.name) for field in msgspec.structs.fields(HostSettings)
        }
        given = {name: value for name, value in values.items() if value is not UNSET}
        for name in ("computePartition", "memoryPartition", "resetMethod"):
            if given.get(name):
                given[name] = given[name].lower()  # AMD's tools and guides write these in capitals
        if given.get("kernelArgs") is not None:
            given["kernelArgs"] = list(given["kernelArgs"])
        return given


class HostOverride(HostSettings, frozen=True, kw_only=True):
    when: HardwareMatch


class HostProfile(HostSettings, frozen=True, kw_only=True):
    name: str
    reboot: Literal["never", "ifNeeded"] | None = "never"
    overrides: tuple[HostOverride, ...] = ()
