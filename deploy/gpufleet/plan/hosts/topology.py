"""Chooses a replica's devices on one host, as close together as they can be."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

from gpufleet.hardware.table import Hardware, identify
from gpufleet.model.facts import Facts, Gpu
from gpufleet.model.record import DeviceRef


class Seat(NamedTuple):
    """A device that a replica can be given."""

    ref: DeviceRef
    gpu: Gpu
    hardware: Hardware
    holders: tuple[str, ...]

    @property
    def vram_bytes(self) -> int | None:
        own = next(each for each in self.gpu.devices if each.partition == self.ref.partition)
        return own.vram_bytes or (self.gpu.vram_bytes and self.gpu.vram_bytes // len(self.gpu.devices))


def seats_of(facts: Facts, only: Hardware | None) -> dict[DeviceRef, Seat]:
    seats = {}
    for gpu in facts.gpus:
        hardware = identify(gpu)
        for device in gpu.devices if only is None or hardware.name == only.name else ():
            ref = DeviceRef(pci=gpu.pci, partition=device.partition)
            holders = tuple(f"{each.command or 'a process'} (pid {each.pid})" for each in device.holders)
            seats[ref] = Seat(ref, gpu, hardware, holders)
    return seats


# From the closest to the widest. None means that a seat has no such neighbourhood.
_NEIGHBOURHOODS: tuple[Callable[[Gpu], Hashable | None], ...] = (
    lambda gpu: gpu.pci,
    lambda gpu: (gpu.hive, gpu.numa_node),
    lambda gpu: gpu.hive,
    lambda gpu: (gpu.numa_node,),
    lambda gpu: "anywhere",
)


def choose(free: Iterable[Seat], count: int, may_cross_sockets: bool) -> list[Seat] | None:
    """Takes from the fullest neighbourhood with room, which keeps the others whole for larger replicas."""
    seats = sorted(free, key=lambda seat: seat.ref)
    for neighbourhood in _NEIGHBOURHOODS if may_cross_sockets else _NEIGHBOURHOODS[:-1]:
        groups: dict[Hashable, list[Seat]] = defaultdict(list)
        for seat in seats:
            if (key := neighbourhood(seat.gpu)) is not None:
                # Ranks of one replica must be alike.
                groups[key, seat.hardware.name, seat.gpu.compute_partition].append(seat)
        if fitting := [group for group in groups.values() if len(group) >= count]:
            return min(fitting, key=len)[:count]
    return None


def crosses_sockets_slowly(seats: Sequence[Seat]) -> bool:
    """Only for AMD: discovery does not see NVLink, which does for NVIDIA what XGMI does."""
    hives = {seat.gpu.hive for seat in seats}
    nodes = {seat.gpu.numa_node for seat in seats} - {None}
    return len(nodes) > 1 and seats[0].gpu.vendor == "amd" and (len(hives) > 1 or None in hives)
