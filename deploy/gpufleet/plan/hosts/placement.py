"""Gives each replica a slot: a host, a port and devices. A slot that still serves never moves."""

import heapq
import itertools
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from gpufleet.hardware.table import by_name
from gpufleet.model.hosts import Observation
from gpufleet.model.launch import Launch
from gpufleet.model.record import DeploymentRecord, DeviceRef, Record, Slot
from gpufleet.plan.goal import Goal, Wanted
from gpufleet.plan.hosts.room import Room, allows_gpu, allows_host
from gpufleet.plan.hosts.topology import choose, crosses_sockets_slowly
from gpufleet.spec.objects import Placement


@dataclass
class Placed:
    """One deployment's slots."""

    slots: list[Slot] = field(default_factory=list)
    launches: dict[str, Launch] = field(default_factory=dict)  # by hardware
    stranded: set[str] = field(default_factory=set)  # replicas that keep their name, and cannot run for now
    warnings: list[str] = field(default_factory=list)
    blockers: list[str] = field(default_factory=list)


def place(
    goal: Goal, observation: Observation, record: Record, room: Room, repartitioned: Collection[str]
) -> dict[str, Placed]:
    placers = [
        _Placer(wanted, record, observation, room, repartitioned)
        # Pinned deployments have the fewest choices, so they choose first.
        for wanted in sorted(
            goal.deployments, key=lambda each: (not each.deployment.placement.gpus, each.name)
        )
    ]
    for name in record.deployments.keys() - {each.name for each in goal.deployments} - goal.removed(record):
        for slot in record.deployments[name].slots:
            room.take(slot)
    fixed, filling = [p for p in placers if not p.fills], [p for p in placers if p.fills]
    yielding = {(slot.host, ref) for placer in filling for slot in placer.before for ref in slot.devices}
    for group, spared in ((fixed, yielding), (filling, set())):
        for placer in group:
            placer.keep()
        for placer in group:
            placer.move(spared)
        for placer in group:
            placer.add(spared)
    return {placer.wanted.name: placer.placed for placer in placers}


def usable_placement(wanted: Wanted, record: Record) -> Placement:
    placement = wanted.deployment.placement
    quarantined = (f"{host}/{pci}" for host, gpus in record.quarantined.items() for pci in gpus)
    return replace(placement, exclude_gpus=(*placement.exclude_gpus, *quarantined))


def slot_number(slot: Slot) -> int:
    return int(slot.name.rpartition("-")[2])


class _Placer:
    def __init__(
        self,
        wanted: Wanted,
        record: Record,
        observation: Observation,
        room: Room,
        repartitioned: Collection[str],
    ) -> None:
        self.wanted, self.placed = wanted, Placed()
        self._room, self._repartitioned = room, repartitioned
        self._observation, self._drained = observation, record.drained
        self._placement, self._port = usable_placement(wanted, record), wanted.deployment.port
        self._quarantined = record.quarantined
        self.fills = wanted.deployment.replicas == "fill"
        stored = record.deployments.get(wanted.name, DeploymentRecord())
        shift = self._port - (stored.port or self._port)
        self.before = [
            replace(slot, port=slot.port + shift) for slot in sorted(stored.slots, key=slot_number)
        ]
        known = filter(None, map(room.hardware, {*room.present, *(slot.hardware for slot in self.before)}))
        self._launches = {each.name: wanted.launch_on(each) for each in known if not wanted.why_not_on(each)}
        self._moving: list[Slot] = []
        replicas = wanted.deployment.replicas
        # How many more replicas are wanted, of one hardware or (None) of any.
        self._quota: Counter[str | None] = Counter()
        if isinstance(replicas, dict):
            self._quota.update({by_name(name).name: count for name, count in replicas.items()})
        else:
            self._quota[None] = replicas if isinstance(replicas, int) else sum(map(len, room.seats.values()))

    def keep(self) -> None:
        """Keeps the lowest-numbered slots, up to the count. Those that no longer serve are set to move."""
        for slot in sorted(self.before, key=lambda slot: slot.host in self._drained):
            kind = self._kind(slot)
            is_away = slot.host in self._observation.unreachable and slot.host not in self._drained
            if self.fills and is_away:
                self._add(slot)
            elif self._quota[kind] > 0 and self._room.is_free(slot):
                self._quota[kind] -= 1
                if is_away or self._still_serves(slot):
                    self._add(slot)
                else:
                    self._moving.append(slot)
                    self._room.take(slot)  # its replica runs on until its own turn comes

    def move(self, spared: set[tuple[str, DeviceRef]]) -> None:
        for slot in self._moving:
            self._room.release(slot)
            self._move(slot, spared)

    def add(self, spared: set[tuple[str, DeviceRef]]) -> None:
        taken = {slot.name for slot in self.placed.slots}
        names = (name for n in itertools.count() if (name := f"{self.wanted.name}-{n}") not in taken)
        for kind, count in self._quota.items():
            added = list(map(self._add, itertools.islice(self._new_slots(kind, names, spared), count)))
            if len(added) < count and not self.fills:
                self._report_shortage(kind, count - len(added))
        if self.fills and not self.placed.slots:
            self._report_shortage(None, 1)
        self.placed.slots.sort(key=slot_number)
        used = {slot.hardware for slot in self.placed.slots}
        self.placed.launches = {name: self._launches[name] for name in sorted(used & self._launches.keys())}

    def _kind(self, slot: Slot) -> str | None:
        return slot.hardware if isinstance(self.wanted.deployment.replicas, dict) else None

    def _still_serves(self, slot: Slot) -> bool:
        seats, launch = self._room.seats.get(slot.host), self._launches.get(slot.hardware)
        return (
            seats is not None
            and launch is not None
            and slot.hardware in self._room.present
            and slot.host not in self._repartitioned
            and allows_host(self._placement, slot.host)
            and len(slot.devices) == launch.gpus
            and all(ref in seats and seats[ref].hardware.name == slot.hardware for ref in slot.devices)
            and all(allows_gpu(self._placement, slot.host, ref.pci) for ref in slot.devices)
            and not self._room.strangers_on(slot.host, slot.devices)
        )

    def _move(self, slot: Slot, spared: set[tuple[str, DeviceRef]]) -> None:
        names = itertools.repeat(slot.name)
        moved = next(self._new_slots(self._kind(slot), names, spared, home=slot), None)
        if moved:
            self._add(moved)
        elif self.fills:
            return
        elif trouble := self._trouble_at(slot):
            self._add(slot)
            self.placed.stranded.add(slot.name)
            self.placed.warnings.append(f"{slot.name} cannot run: {trouble}, and there is no room elsewhere")
        else:
            self._report_shortage(self._kind(slot), 1)

    def _trouble_at(self, slot: Slot) -> str | None:
        """What took a slot away, where the documents did not."""
        if slot.host in self._drained:
            return f"{slot.host} is drained"
        if {ref.pci for ref in slot.devices} & {*self._quarantined.get(slot.host, ())}:
            return f"its GPUs on {slot.host} are out of service"
        if slot.host not in self._room.seats or slot.host in self._repartitioned:
            return None
        present = {gpu.pci for gpu in self._observation.hosts[slot.host].facts.gpus if gpu.devices}
        if gone := sorted({ref.pci for ref in slot.devices} - present):
            return f"GPU {', '.join(gone)} has vanished from {slot.host}"
        if strangers := self._room.strangers_on(slot.host, slot.devices):
            return f"its GPUs on {slot.host} are held by {', '.join(sorted(strangers))}"
        return None

    def _new_slots(
        self,
        kind: str | None,
        names: Iterator[str],
        spared: set[tuple[str, DeviceRef]],
        home: Slot | None = None,
    ) -> Iterator[Slot]:
        """Spreads over the hosts. Each slot must be added before the next is asked for."""
        for avoid, may_cross in ((spared, False), (set(), False), (set(), True)):
            load = Counter(slot.host for slot in self.placed.slots)
            hosts = [host for host in self._room.seats if allows_host(self._placement, host)]
            queue = sorted((home is None or host != home.host, load[host], host) for host in hosts)
            while queue:
                away, count, host = heapq.heappop(queue)
                if found := self._devices_on(host, kind, avoid, may_cross):
                    port = home.port if home and not away else self._free_port(host)
                    yield Slot(name=next(names), host=host, port=port, hardware=found[0], devices=found[1])
                    heapq.heappush(queue, (away, count + 1, host))

    def _devices_on(
        self, host: str, kind: str | None, avoid: set[tuple[str, DeviceRef]], may_cross: bool
    ) -> tuple[str, tuple[DeviceRef, ...]] | None:
        free = [
            seat for seat in self._room.free_seats(host, self._placement) if (host, seat.ref) not in avoid
        ]
        for name, launch in sorted(self._launches.items()):
            if kind in (None, name) and name in self._room.present:
                if not launch.gpus:
                    return name, ()
                if seats := choose(
                    (seat for seat in free if seat.hardware.name == name), launch.gpus, may_cross
                ):
                    return name, tuple(seat.ref for seat in seats)
        return None

    def _free_port(self, host: str) -> int:
        used = {slot.port for slot in (*self.placed.slots, *self._moving) if slot.host == host}
        return next(port for port in itertools.count(self._port) if port not in used)

    def _add(self, slot: Slot) -> None:
        self._room.take(slot)
        self.placed.slots.append(slot)
        seats = [seat for ref in slot.devices if (seat := self._room.seats.get(slot.host, {}).get(ref))]
        if crosses_sockets_slowly(seats):
            self.placed.warnings.append(
                f"{slot.name} on {slot.host} crosses sockets without XGMI, which can be many times slower"
            )
        for pci in sorted({seat.gpu.pci for seat in seats if seat.gpu.uncorrectable_errors}):
            self.placed.warnings.append(
                f"{slot.name} on {slot.host} uses GPU {pci}, which has uncorrectable errors; "
                "placement.excludeGpus moves it"
            )

    def _report_shortage(self, kind: str | None, missing: int) -> None:
        message = f"{self.wanted.name}: no room for {missing} replica(s): {self._why_no_room(kind)}"
        hosts_are_away = self._observation.unreachable or self._drained or self._quarantined
        is_new = len(self.placed.slots) >= len(self.before)
        # Going back to an earlier revision must not wait for room for every replica.
        can_wait = (hosts_are_away and is_new) or (self.wanted.replay and self.placed.slots)
        (self.placed.warnings if can_wait else self.placed.blockers).append(message)

    def _why_no_room(self, kind: str | None) -> str:
        present = [each for name, each in sorted(self._room.present.items()) if kind in (None, name)]
        hosts = [host for host in self._room.seats if allows_host(self._placement, host)]
        if not hosts:
            return "no host that it may use is in service"
        if not present:
            return (
                f"no {kind or 'usable'} GPU was found; to serve on the CPU, set `hardware: cpu` in the Pool"
            )
        reasons = []
        for hardware in present:
            free = (self._room.free_seats(host, self._placement) for host in hosts)
            most = max(sum(seat.hardware.name == hardware.name for seat in seats) for seats in free)
            reasons.append(
                self.wanted.why_not_on(hardware)
                or f"each needs {self._launches[hardware.name].gpus} x {hardware.name} on one host, "
                f"and no host has more than {most} free"
            )
        return "; ".join(reasons)
