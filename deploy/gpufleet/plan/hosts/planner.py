"""Plans a pool of hosts."""

from collections import Counter
from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from gpufleet.model.base import Value
from gpufleet.model.hosts import Observation
from gpufleet.model.launch import Launch
from gpufleet.model.plan import Plan, Step
from gpufleet.model.record import DeploymentRecord, Record
from gpufleet.plan.goal import Goal
from gpufleet.plan.history import is_settled
from gpufleet.plan.hosts.changes import Removal, Start, compare
from gpufleet.plan.hosts.conflicts import launch_conflicts, port_conflicts
from gpufleet.plan.hosts.placement import Placed, place
from gpufleet.plan.hosts.replicas import Assignment, assign
from gpufleet.plan.hosts.room import Room
from gpufleet.plan.hosts.schedule import Wave, schedule
from gpufleet.plan.hosts.settings import PoolSettings, plan_settings, tuning_step
from gpufleet.spec.problems import suggest

DRAINED_BY_HAND = "drained for maintenance"


class HostsPlan(Value, frozen=True, kw_only=True):
    plan: Plan
    record: Record  # to be written before acting
    assignments: tuple[Assignment, ...]  # every replica that can run
    launches: dict[str, dict[str, Launch]]  # by deployment and hardware
    waves: tuple[Wave, ...]


def plan_hosts(goal: Goal, observation: Observation, stored: Record) -> HostsPlan:
    record = _with_maintenance(goal, stored)
    goal = _as_deployed(goal, record) if goal.drain else goal
    settings = plan_settings(goal, observation, record)
    room = Room(goal.pool, observation, settings.facts)
    placed = place(goal, observation, record, room, settings.repartitioned)
    record = _with_slots(goal, record, placed)
    assignments = tuple(_assignments(goal, record, placed, observation))
    starts = list(_starts(assignments, observation, settings))
    removals = list(_removals(goal, observation, record, placed))
    waves = _waves(goal, starts, removals, settings, placed)
    launches = {name: each.launches for name, each in placed.items()}
    slots = {name: deployment.slots for name, deployment in record.deployments.items()}
    steps = [step for wave in waves for step in _steps(wave)]
    blockers = [
        *_unknown_hosts(goal, observation, stored),
        *settings.blockers,
        *(blocker for each in placed.values() for blocker in each.blockers),
        *port_conflicts(starts, slots, observation),
        *launch_conflicts(starts, observation),
    ]
    warnings = [
        *goal.leftover_warnings(stored),
        *_host_warnings(observation, stored, record),
        *settings.warnings,
        *room.avoided(),
        *(warning for each in placed.values() for warning in each.warnings),
        *_outages(waves, assignments),
    ]
    plan = Plan(
        pool=goal.pool.name,
        steps=(*_record_steps(goal, observation, stored, record, launches, bool(steps)), *steps),
        warnings=tuple(warnings),
        blockers=tuple(dict.fromkeys(blockers)),
        decisions=tuple(settings.decisions),
        unreachable={
            host: why for host, why in observation.unreachable.items() if host not in record.drained
        },
    )
    return HostsPlan(plan=plan, record=record, assignments=assignments, launches=launches, waves=tuple(waves))


def _with_maintenance(goal: Goal, record: Record) -> Record:
    drained = {host: reason for host, reason in record.drained.items() if host != goal.undrain}
    return replace(record, drained=({goal.drain: DRAINED_BY_HAND} if goal.drain else {}) | drained)


def _as_deployed(goal: Goal, record: Record) -> Goal:
    """Draining a host must not also roll out whatever has been edited since the last apply."""
    deployed = []
    for wanted in goal.deployments:
        if stored := record.deployments.get(wanted.name):
            rollout = stored.last_good or next(reversed(stored.history), None)
            replicas = "fill" if wanted.deployment.replicas == "fill" else len(stored.slots)
            deployment = replace(
                wanted.deployment, replicas=replicas, port=stored.port or wanted.deployment.port
            )
            deployed.append(
                replace(wanted, deployment=deployment, replay=rollout.launches if rollout else {})
            )
    return replace(goal, deployments=tuple(deployed))


def _with_slots(goal: Goal, record: Record, placed: Mapping[str, Placed]) -> Record:
    removed = goal.removed(record)
    deployments = {name: each for name, each in record.deployments.items() if name not in removed}
    for wanted in goal.deployments:
        deployments[wanted.name] = replace(
            deployments.get(wanted.name, DeploymentRecord()),
            slots=tuple(placed[wanted.name].slots),
            port=wanted.deployment.port,
        )
    return replace(record, deployments=deployments)


def _assignments(
    goal: Goal, record: Record, placed: Mapping[str, Placed], observation: Observation
) -> Iterator[Assignment]:
    for wanted in goal.deployments:
        each, pins = placed[wanted.name], record.deployments[wanted.name].pins
        for slot in each.slots:
            if slot.host in observation.hosts and slot.name not in each.stranded:
                yield assign(goal.pool, wanted.deployment, slot, each.launches[slot.hardware], pins)


def _starts(
    assignments: tuple[Assignment, ...], observation: Observation, settings: PoolSettings
) -> Iterator[Start]:
    running = observation.own_replicas()
    for wanted in assignments:
        found = running.get(wanted.key)
        start = compare(wanted, found, observation.fingerprints[wanted.deployment])
        if wanted.slot.host in settings.disruptive and (start is None or start.action == "wait"):
            start = Start(action="restart", wanted=wanted, found=found, reason="its host is tuned")
        if start:
            yield start


def _removals(
    goal: Goal, observation: Observation, record: Record, placed: Mapping[str, Placed]
) -> Iterator[Removal]:
    hosts = {slot.name: slot.host for each in record.deployments.values() for slot in each.slots}
    stranded = {name for each in placed.values() for name in each.stranded}
    for (host, name), found in sorted(observation.own_replicas().items()):
        deployment = found.spec.deployment
        if found.spec.intent is None or (
            host in record.drained and host != goal.drain and goal.destroy is None
        ):
            continue
        if deployment not in record.deployments:
            yield Removal(host=host, found=found, reason="its deployment is removed")
        elif deployment in placed and hosts.get(name) != host:
            yield Removal(
                host=host, found=found, reason=f"moves to {hosts[name]}" if name in hosts else "surplus"
            )
        elif name in stranded:
            yield Removal(host=host, found=found, reason="it cannot run here for now")


def _waves(
    goal: Goal,
    starts: list[Start],
    removals: list[Removal],
    settings: PoolSettings,
    placed: Mapping[str, Placed],
) -> list[Wave]:
    host_by_host = [
        Wave(
            removals=tuple(each for each in removals if each.host == host),
            tunings={host: tuning},
            starts=tuple(each for each in starts if each.wanted.slot.host == host),
        )
        for host, tuning in settings.disruptive.items()
    ]
    rest = schedule(
        [each for each in starts if each.wanted.slot.host not in settings.disruptive],
        [each for each in removals if each.host not in settings.disruptive],
        {
            each.name: each.deployment.rollout.unavailable_of(len(placed[each.name].slots))
            for each in goal.deployments
        },
    )
    live = [Wave(tunings=settings.live)] if settings.live else []
    return [*live, *host_by_host, *rest] if goal.destroy is None else [*rest, *host_by_host, *live]


def _steps(wave: Wave) -> list[Step]:
    return [
        *(each.step() for each in wave.removals),
        *(tuning_step(host, tuning) for host, tuning in wave.tunings.items()),
        *(each.step() for each in wave.starts),
    ]


def _record_steps(
    goal: Goal,
    observation: Observation,
    stored: Record,
    record: Record,
    launches: Mapping[str, Mapping[str, Launch]],
    has_other_steps: bool,
) -> Iterator[Step]:
    """What only the record needs. Any other step writes it anyway."""
    for host in sorted(record.drained.keys() ^ stored.drained.keys()):
        detail = "goes out of service" if host in record.drained else "returns to service"
        yield Step(action="record", subject=host, detail=detail)
    for name in launches if goal.refresh else ():
        detail = "looks up its image and model anew, and restarts its replicas if either has moved"
        yield Step(action="record", subject=name, deployment=name, detail=detail)
    if has_other_steps:
        return
    for name in sorted(stored.deployments.keys() | record.deployments.keys()):
        before, after = stored.deployments.get(name), record.deployments.get(name)
        if before != after or (after and not is_settled(after, launches.get(name, {}))):
            yield Step(action="record", subject=name, deployment=name, detail="brings its record up to date")
    for host, found in observation.hosts.items():
        behind = (found.record or Record()).number < stored.number and host not in record.drained
        if behind or (goal.destroy is not None and found.record and not stored.deployments):
            yield Step(action="record", subject=host, detail="catches up with the pool's record")


def _unknown_hosts(goal: Goal, observation: Observation, stored: Record) -> Iterator[str]:
    known = {*observation.hosts, *observation.unreachable}
    for wanted in goal.deployments:
        for host in sorted(set(wanted.deployment.placement.hosts) - known):
            yield f'{wanted.name}: placement.hosts: the pool has no host "{host}"{suggest(host, known)}'
    if (named := goal.drain or goal.undrain) and named not in known | stored.drained.keys():
        yield f'the pool has no host "{named}"{suggest(named, known)}'


def _host_warnings(observation: Observation, stored: Record, record: Record) -> Iterator[str]:
    for host, found in observation.hosts.items():
        yield from (f"{host}: {problem}" for problem in found.facts.problems)
    for host in sorted(record.drained.keys() & stored.drained.keys()):
        yield f"{host} is left alone until `undrain`: {record.drained[host]}"
    used = {slot.host for each in stored.deployments.values() for slot in each.slots}
    for host in sorted(used - observation.hosts.keys() - observation.unreachable.keys()):
        yield f"{host} has left the inventory with replicas on it; put it back and drain it first"


def _outages(waves: list[Wave], assignments: tuple[Assignment, ...]) -> Iterator[str]:
    sizes = Counter(each.deployment for each in assignments)
    for wave in waves:
        stopped = Counter(each.wanted.deployment for each in wave.starts if each.interrupts_service)
        for name in (name for name, count in stopped.items() if count == sizes[name]):
            yield f"{name} serves nothing while it restarts"
