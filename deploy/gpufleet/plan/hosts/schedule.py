"""Sorts starts and removals into waves, each of which is ready before the next begins."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from gpufleet.model.base import Value
from gpufleet.model.record import DeviceRef
from gpufleet.model.tuning import HostTuning
from gpufleet.plan.hosts.changes import Removal, Start

Key = tuple[str, str]
Resource = tuple[str, int | DeviceRef]


class Wave(Value, frozen=True, kw_only=True):
    """In this order: remove, stop the replicas to be replaced, tune, start, wait."""

    removals: tuple[Removal, ...] = ()
    tunings: dict[str, HostTuning] = {}  # by host
    starts: tuple[Start, ...] = ()


def schedule(starts: Sequence[Start], removals: Sequence[Removal], budgets: Mapping[str, int]) -> list[Wave]:
    """`budgets` says how many ready replicas of each deployment may be out at once."""
    waves = []
    while starts or removals:
        wave = _next_wave(starts, removals, budgets)
        waves.append(wave)
        started, removed = {each.wanted.key for each in wave.starts}, {each.key for each in wave.removals}
        starts = [each for each in starts if each.wanted.key not in started]
        removals = [each for each in removals if each.key not in removed]
    return waves


def _next_wave(starts: Sequence[Start], removals: Sequence[Removal], budgets: Mapping[str, int]) -> Wave:
    holders: dict[Resource, Key] = {}
    for key, found in [*((s.wanted.key, s.found) for s in starts), *((r.key, r.found) for r in removals)]:
        if found:
            holders.update(dict.fromkeys(_resources(key[0], found.spec.port, found.spec.devices), key))

    def in_the_way(start: Start) -> set[Key]:
        slot = start.wanted.slot
        held = (holders.get(resource) for resource in _resources(slot.host, slot.port, slot.devices))
        return {key for key in held if key and key != start.wanted.key}

    # What costs no service goes first and alone, so that a bad revision takes no ready replica with it.
    harmless = [each for each in starts if not each.interrupts_service and not in_the_way(each)]
    proving = {each.wanted.deployment for each in harmless}
    removing = [r for r in removals if r.found.spec.deployment not in proving or r.found.state != "ready"]
    unfinished = {each.wanted.deployment for each in starts}
    removing = [r for r in removing if not (r.covers and r.found.spec.deployment in unfinished)]
    gone = {each.key for each in removing}
    possible = [each for each in starts if in_the_way(each) <= gone]
    chosen = [each for each in possible if not each.interrupts_service]
    proving = {each.wanted.deployment for each in chosen}
    replaced: Counter[str] = Counter()
    for start in (each for each in possible if each.interrupts_service):
        name = start.wanted.deployment
        if name not in proving and replaced[name] < budgets[name]:
            replaced[name] += 1
            chosen.append(start)
    if not chosen and not removing:
        # These replicas need each other's ports or devices, so they must stop together.
        by_key, together = {each.wanted.key: each for each in starts}, {starts[0].wanted.key}
        while more := {key for member in together for key in in_the_way(by_key[member])} - together:
            together |= more
        chosen = [each for each in starts if each.wanted.key in together]
    return Wave(removals=tuple(removing), starts=tuple(chosen))


def _resources(host: str, port: int, devices: Iterable[DeviceRef]) -> list[Resource]:
    return [(host, port), *((host, ref) for ref in devices)]
