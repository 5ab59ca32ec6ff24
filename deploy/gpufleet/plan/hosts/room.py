"""The ledger of which devices are free while replicas are being placed."""

from collections.abc import Iterable, Iterator, Mapping

from gpufleet.hardware.table import Hardware, all_hardware, by_name
from gpufleet.model.facts import Facts
from gpufleet.model.hosts import Observation
from gpufleet.model.record import DeviceRef, Slot
from gpufleet.plan.devices import smallest_of
from gpufleet.plan.hosts.topology import Seat, seats_of
from gpufleet.spec.objects import Placement, Pool


class Room:
    def __init__(self, pool: Pool, observation: Observation, facts: Mapping[str, Facts]) -> None:
        """`facts` are those of the hosts in service, as they will be once tuned."""
        named = by_name(pool.hardware) if pool.hardware else None
        self.cpu = named if named and named.vendor == "cpu" else None
        self.seats = {host: {} if self.cpu else seats_of(found, named) for host, found in facts.items()}
        found = {
            seat.hardware.name: seat.hardware for seats in self.seats.values() for seat in seats.values()
        }
        self.present = {self.cpu.name: self.cpu} if self.cpu else found
        self._taken: dict[str, set[DeviceRef]] = {host: set() for host in facts}
        self._held_by_us: set[tuple[str, DeviceRef]] = set()
        for host in facts:
            for replica in observation.hosts[host].replicas:
                if replica.spec.pool != pool.name:
                    self._taken[host].update(replica.spec.devices)
                elif replica.state != "down":
                    self._held_by_us.update((host, ref) for ref in replica.spec.devices)

    def hardware(self, name: str) -> Hardware | None:
        return self.present.get(name) or next((each for each in all_hardware() if each.name == name), None)

    def devices(self, slots: Iterable[Slot]) -> dict[str, Hardware]:
        """By name, each type of GPU in these slots, with the memory of the smallest device."""
        seats = [self.seats.get(slot.host, {}).get(ref) for slot in slots for ref in slot.devices]
        return {
            name: smallest_of(
                kind, (seat.vram_bytes for seat in seats if seat and seat.hardware.name == name)
            )
            for name, kind in self.present.items()
        }

    def take(self, slot: Slot) -> None:
        self._taken.get(slot.host, set()).update(slot.devices)

    def release(self, slot: Slot) -> None:
        self._taken.get(slot.host, set()).difference_update(slot.devices)

    def is_free(self, slot: Slot) -> bool:
        return self._taken.get(slot.host, set()).isdisjoint(slot.devices)

    def strangers_on(self, host: str, refs: Iterable[DeviceRef]) -> set[str]:
        """Other people's processes on these devices."""
        seats = self.seats[host]
        theirs = (ref for ref in refs if ref in seats and (host, ref) not in self._held_by_us)
        return {holder for ref in theirs for holder in seats[ref].holders}

    def free_seats(self, host: str, placement: Placement) -> Iterator[Seat]:
        for ref, seat in self.seats[host].items():
            usable = not seat.gpu.uncorrectable_errors and not self.strangers_on(host, [ref])
            if usable and ref not in self._taken[host] and allows_gpu(placement, host, ref.pci):
                yield seat

    def avoided(self) -> Iterator[str]:
        """Each GPU that nothing of ours uses and that is not offered, with the reason."""
        for host, seats in self.seats.items():
            reasons = {}
            for ref in seats.keys() - self._taken[host]:
                if strangers := self.strangers_on(host, [ref]):
                    reasons[ref.pci] = f"is held by {', '.join(sorted(strangers))}"
                elif seats[ref].gpu.uncorrectable_errors:
                    reasons[ref.pci] = "has uncorrectable errors"
            yield from (
                f"{host}: GPU {pci} {reason}, and is avoided" for pci, reason in sorted(reasons.items())
            )


def allows_host(placement: Placement, host: str) -> bool:
    return not placement.hosts or host in placement.hosts


def allows_gpu(placement: Placement, host: str, pci: str) -> bool:
    def listed(addresses: tuple[str, ...]) -> bool:
        parts = (address.rpartition("/") for address in addresses)
        return any(on in ("", host) and address.lower() == pci for on, _, address in parts)

    return (not placement.gpus or listed(placement.gpus)) and not listed(placement.exclude_gpus)
