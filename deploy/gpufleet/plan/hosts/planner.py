"""Plans a pool of hosts."""

from collections import Counter
from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from gpufleet.hardware.table import Hardware
from gpufleet.model.base import Value
from gpufleet.model.hosts import CANARY_SUFFIX, Observation
from gpufleet.model.launch import Launch
from gpufleet.model.plan import Plan, Step
from gpufleet.model.record import DeploymentRecord, Record
from gpufleet.plan.goal import Goal
from gpufleet.plan.history import is_settled, needs_gates, unproven
from gpufleet.plan.hosts import maintenance
from gpufleet.plan.hosts.changes import Removal, Start, compare
from gpufleet.plan.hosts.conflicts import launch_conflicts, port_conflicts
from gpufleet.plan.hosts.placement import Placed, place
from gpufleet.plan.hosts.replicas import Assignment, assign
from gpufleet.plan.hosts.room import Room
from gpufleet.plan.hosts.routes import Routes, covering_canaries, frontend_hosts, plan_routes
from gpufleet.plan.hosts.schedule import Wave, schedule
from gpufleet.plan.hosts.settings import PoolSettings, plan_settings, tuning_step
from gpufleet.plan.hosts.trials import Trial, TrialPlanner
from gpufleet.plan.settings_trials import settings_waiver
from gpufleet.plan.steering import steer

_GOES_BACK = "first gets its earlier settings back, because its trial was cut short"


class HostsPlan(Value, frozen=True, kw_only=True):
    plan: Plan
    goal: Goal  # as steered by the record
    record: Record  # to be written before acting
    assignments: tuple[Assignment, ...]  # every replica that can run
    launches: dict[str, dict[str, Launch]]  # by deployment and hardware
    devices: dict[str, dict[str, Hardware]]  # likewise
    trials: tuple[Trial, ...]  # to be passed before the waves
    waived_trials: tuple[Trial, ...]  # of host settings, which only go on the record
    settings: PoolSettings
    routes: Routes
    waves: tuple[Wave, ...]


def plan_hosts(goal: Goal, observation: Observation, stored: Record) -> HostsPlan:
    steered = steer(goal, stored)
    record = maintenance.with_maintenance(goal, steered.record)
    goal = maintenance.as_deployed(steered.goal, record) if goal.drain else steered.goal
    settings = plan_settings(goal, observation, record)
    room = Room(goal.pool, observation, settings.facts)
    placed = place(goal, observation, record, room, settings.repartitioned)
    record = _with_slots(goal, observation, record, placed)
    assignments = tuple(_assignments(goal, record, placed, observation))
    launches = {each.name: _rolled_out(record, each.name, placed, assignments) for each in goal.deployments}
    gated = {w.name for w in goal.deployments if needs_gates(w, record.deployments[w.name], launches[w.name])}
    starts = list(_starts(goal, assignments, observation, settings))
    covers = covering_canaries(goal, observation, stored, assignments)
    covering = {each.key for each in covers}
    removals = [replace(r, covers=r.key in covering) for r in _removals(goal, observation, record, placed)]
    waves = _waves(goal, starts, removals, settings, placed)
    routes = plan_routes(goal, observation, stored, record, assignments, gated, covers)
    trying = TrialPlanner(goal, observation, record, settings, launches, assignments, starts, routes.routings)
    trials = trying.trials()
    canaries = [each.start for trial in trials for each in trial.canaries if each.start]
    slots = {name: deployment.slots for name, deployment in record.deployments.items()}
    steps = [
        *steered.steps,
        *(
            Step(action="tune", subject=each.host, detail=_GOES_BACK)
            for each in record.settings[-1:]
            if settings.must_go_back
        ),
        *routes.steps,
        *(step for trial in trials for step in trying.steps(trial)),
        *(step for wave in waves for step in _steps(wave)),
    ]
    blockers = [
        *maintenance.unknown_hosts(goal, observation, stored),
        *settings.blockers,
        *(blocker for each in placed.values() for blocker in each.blockers),
        *routes.blockers,
        *port_conflicts(starts, slots, observation),
        *launch_conflicts([*starts, *canaries], observation),
    ]
    warnings = [
        *steered.warnings,
        *goal.leftover_warnings(stored),
        *maintenance.host_warnings(observation, stored, record),
        *settings.warnings,
        *room.avoided(),
        *(warning for each in placed.values() for warning in each.warnings),
        *(outage for trial in trials for outage in trying.outages(trial)),
        *_outages(waves, assignments, _covered(trials, routes, removals)),
    ]
    plan = Plan(
        pool=goal.pool.name,
        steps=(
            *maintenance.steps(stored, record),
            *_record_steps(goal, observation, stored, record, launches, bool(steps)),
            *steps,
        ),
        warnings=tuple(dict.fromkeys(warnings)),
        blockers=tuple(dict.fromkeys(blockers)),
        decisions=tuple(settings.decisions),
        unreachable={
            host: why for host, why in observation.unreachable.items() if host not in record.drained
        },
    )
    return HostsPlan(
        plan=plan,
        goal=goal,
        record=record,
        assignments=assignments,
        launches=launches,
        devices={name: room.devices(each.slots) for name, each in placed.items()},
        trials=tuple(trials),
        waived_trials=tuple(trying.settings_trials() if settings_waiver(goal) else ()),
        settings=settings,
        routes=routes,
        waves=tuple(waves),
    )


def _rolled_out(
    record: Record, name: str, placed: Mapping[str, Placed], assignments: tuple[Assignment, ...]
) -> dict[str, Launch]:
    """A GPU type whose hosts are all away gets a new revision later, with a canary of its own."""
    launches = placed[name].launches
    present = {each.slot.hardware for each in assignments if each.deployment == name}
    later = set(unproven(record.deployments[name], launches)) - present
    return {hardware: launch for hardware, launch in launches.items() if hardware not in later}


def _with_slots(goal: Goal, observation: Observation, record: Record, placed: Mapping[str, Placed]) -> Record:
    removed = goal.removed(record)
    deployments = {name: each for name, each in record.deployments.items() if name not in removed}
    for wanted in goal.deployments:
        stored = deployments.get(wanted.name, DeploymentRecord())
        away = observation.unreachable.keys() & stored.frontends
        deployments[wanted.name] = replace(
            stored,
            frontends=tuple(sorted({*frontend_hosts(wanted.deployment), *away})),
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
    goal: Goal, assignments: tuple[Assignment, ...], observation: Observation, settings: PoolSettings
) -> Iterator[Start]:
    running = observation.own_replicas()
    secrets = {each.name: each.deployment.secrets for each in goal.deployments}
    for wanted in assignments:
        found = running.get(wanted.key)
        # A recorded launch can refer to another secret than the documents do under the same name.
        refs = wanted.intent.launch.secrets
        fingerprints = observation.fingerprints[wanted.deployment].items()
        declared = secrets[wanted.deployment]
        start = compare(wanted, found, {k: v for k, v in fingerprints if refs.get(k) == declared.get(k)})
        may_restart = goal.restartable is None or wanted.slot.name in goal.restartable
        if (
            start
            and start.action == "restart"
            and found
            and found.state in ("hung", "failed", "unknown")
            and not may_restart
        ):
            start = None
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
        elif name.endswith(CANARY_SUFFIX):
            yield Removal(host=host, found=found, reason="its trial is over")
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
    return [*live, *rest, *host_by_host] if goal.destroy is None else [*rest, *host_by_host, *live]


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


def _covered(trials: list[Trial], routes: Routes, removals: list[Removal]) -> set[str]:
    """The deployments whose canary will serve while their replicas restart."""
    on_spares = (c for t in trials if not t.displaced for c in t.canaries if c.start and c.baseline)
    coming = {each.wanted.name for each in on_spares} & routes.routings.keys()
    return coming | {each.found.spec.deployment for each in removals if each.covers}


def _outages(waves: list[Wave], assignments: tuple[Assignment, ...], covered: set[str]) -> Iterator[str]:
    sizes = Counter(each.deployment for each in assignments)
    for wave in waves:
        stopped = Counter(each.wanted.deployment for each in wave.starts if each.interrupts_service)
        for name in (name for name, count in stopped.items() if count == sizes[name] and name not in covered):
            yield f"{name} serves nothing while it restarts"
