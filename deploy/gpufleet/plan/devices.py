"""The memory that an engine will find on one device, which may be a partition of a GPU."""

import re
from collections.abc import Iterable

from msgspec.structs import replace

from gpufleet.hardware.table import MIB, Hardware
from gpufleet.host.gpus.products import device_count
from gpufleet.model.facts import Facts, Gpu
from gpufleet.plan.tuning import resolve_settings
from gpufleet.spec.hostprofile import HostProfile
from gpufleet.spec.objects import Pool


def as_declared(hardware: Hardware, pool: Pool, host_profile: HostProfile | None) -> Hardware:
    """As far as the documents tell."""
    resource = pool.kubernetes.gpu_resource if pool.kubernetes else None
    return (
        partitioned(hardware, wanted_mode(hardware, host_profile))
        or by_resource(hardware, resource)
        or hardware
    )


def smallest_of(hardware: Hardware, sizes: Iterable[int | None]) -> Hardware:
    """Of the devices on hosts that a deployment's replicas are given."""
    smallest = min(filter(None, sizes), default=None)
    return replace(hardware, vram_mib=smallest // MIB) if smallest else hardware


def wanted_mode(hardware: Hardware, host_profile: HostProfile | None) -> str | None:
    if host_profile is None or hardware.vendor != "amd" or not hardware.device_ids:
        return None
    gpu = Gpu(pci="any", vendor=hardware.vendor, device_id=hardware.device_ids[0], arch=hardware.arch)
    return resolve_settings(host_profile, Facts(gpus=(gpu,))).gpus.get(gpu.pci, {}).get("computePartition")


def partitioned(hardware: Hardware, mode: str | None) -> Hardware | None:
    count = device_count(next(iter(hardware.device_ids), None), mode) if mode else None
    return replace(hardware, vram_mib=hardware.vram_mib // count) if count and hardware.vram_mib else None


def by_resource(hardware: Hardware, resource: str | None) -> Hardware | None:
    if found := re.fullmatch(rf"{hardware.vendor}\.com/(?:(\wpx)_nps\d|mig-.*\.(\d+)gb.*)", resource or ""):
        return (
            partitioned(hardware, found[1]) if found[1] else replace(hardware, vram_mib=1024 * int(found[2]))
        )
    return None
