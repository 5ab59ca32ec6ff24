"""Finds a place for each canary, and the replica that it is measured against.

A canary is a replica of its own, on spare GPUs and a port that no user knows. With no
spare GPU it borrows a replica's. It takes a replica's own place only where that is safe from users too:
behind a frontend, or in a deployment that has never served.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from gpufleet.model.base import Value
from gpufleet.model.hosts import CANARY_SUFFIX, Observation, Running
from gpufleet.model.launch import Launch, combined_revision
from gpufleet.model.plan import Step
from gpufleet.model.record import DeploymentRecord, Record, Slot
from gpufleet.model.tuning import HostTuning
from gpufleet.plan.goal import Goal, Wanted
from gpufleet.plan.history import needs_gates, unproven
from gpufleet.plan.hosts.changes import Start
from gpufleet.plan.hosts.placement import usable_placement
from gpufleet.plan.hosts.replicas import Assignment, as_it_runs
from gpufleet.plan.hosts.room import Room, allows_host
from gpufleet.plan.hosts.routes import Routing
from gpufleet.plan.hosts.settings import PoolSettings, is_disruptive
from gpufleet.plan.hosts.topology import choose
from gpufleet.plan.settings_trials import kind_of, needs_trial, settings_revision, settings_waiver

_PORT_OFFSET = 1000  # from the deployment's own ports, where no load balancer will look


class Canary(Value, frozen=True, kw_only=True):
    wanted: Wanted
    assignment: Assignment
    start: Start | None  # None where it runs already
    baseline: Running | None
    proves_revision: bool


class Trial(Value, frozen=True, kw_only=True):
    canaries: tuple[Canary, ...]
    displaced: tuple[Running, ...] = ()  # stopped to make way
    tunings: dict[str, HostTuning] = {}  # one host's, where it is a HostProfile that is on trial


class TrialPlanner:
    def __init__(
        self,
        goal: Goal,
        observation: Observation,
        record: Record,
        settings: PoolSettings,
        launches: Mapping[str, Mapping[str, Launch]],
        assignments: Sequence[Assignment],
        starts: Sequence[Start],
        routings: Mapping[str, Routing],
    ) -> None:
        self._goal, self._observation, self._record, self._settings = goal, observation, record, settings
        self._launches, self._assignments, self._routings = launches, assignments, routings
        self._starts = {each.wanted.key: each for each in starts}

    def trials(self) -> list[Trial]:
        """Those of the HostProfile come first. One that restarts a host tries new revisions with it."""
        trials = [] if settings_waiver(self._goal) else self.settings_trials()
        covered = {
            (each.wanted.name, each.assignment.slot.hardware)
            for trial in trials
            for each in trial.canaries
            if each.proves_revision
        }
        for wanted in self._goal.deployments:
            for hardware in self._unproven(wanted):
                slots = self._slots(wanted, hardware)
                if slots and (wanted.name, hardware) not in covered:
                    trials.append(self._of_revision(wanted, slots))
        return trials

    def settings_trials(self) -> list[Trial]:
        """One for each kind of host, on the first that has something to gate with."""
        by_kind: dict[str, Trial] = {}
        for host, tuning in sorted((self._settings.live | self._settings.disruptive).items()):
            facts = self._observation.hosts[host].facts
            if kind_of(facts) in by_kind or not needs_trial(self._goal, self._record, facts, tuning):
                continue
            if not self._settings.is_held and (canaries := tuple(self._witnesses(host, tuning))):
                on_host = [each for each in self._observation.running() if each.host == host]
                by_kind[kind_of(facts)] = Trial(
                    canaries=canaries,
                    displaced=tuple(on_host) if is_disruptive(tuning) else (),
                    tunings={host: tuning},
                )
        return list(by_kind.values())

    def steps(self, trial: Trial) -> Iterator[Step]:
        for canary in trial.canaries:
            slot, name = canary.assignment.slot, canary.wanted.name
            subjects = [f"host settings {settings_revision(self._goal)}"] * bool(trial.tunings)
            subjects += [combined_revision(self._launches[name].values())] * canary.proves_revision
            gates = " and ".join(canary.wanted.deployment.rollout.gates.names)
            against = f"against {canary.baseline.name}" if canary.baseline else "with no baseline"
            stopped = [each.name for each in trial.displaced if each.replica.state == "ready"]
            room = f"; stops {', '.join(stopped)} for it" if stopped else ""
            detail = f"{gates} of {' with '.join(subjects)} on {slot.hardware}, {against}{room}"
            yield Step(action="gate", subject=slot.name, deployment=name, host=slot.host, detail=detail)

    def outages(self, trial: Trial) -> Iterator[str]:
        stopped = {each.key for each in trial.displaced}
        for name in sorted({each.replica.spec.deployment for each in trial.displaced}):
            ready = {each.key for each in self._ready(name)}
            if ready and ready <= stopped:
                why = "its host is tried" if trial.tunings else "a canary is tried: there is no spare GPU"
                yield f"{name} serves nothing while {why}"

    def _of_revision(self, wanted: Wanted, slots: list[Assignment]) -> Trial:
        if not self._stored(wanted).last_good:
            first = min(slots, key=lambda each: each.key in self._starts)
            in_the_way = tuple(each for each in self._holders(first.slot) if each.key != first.key)
            return Trial(canaries=(self._canary(wanted, first, None),), displaced=in_the_way)
        baselines = self._baselines(wanted, slots[0].slot.hardware)
        if spare := self._spare(wanted, slots, baselines):
            baseline = min(baselines, key=lambda each: each.host != spare.slot.host, default=None)
            return Trial(canaries=(self._canary(wanted, self._private(wanted, spare), baseline),))
        borrowed = min(slots, key=lambda s: sum(h.replica.state == "ready" for h in self._holders(s.slot)))
        displaced = self._holders(borrowed.slot)
        baseline = min(baselines, key=lambda each: each not in displaced, default=None)
        routing = self._routings.get(wanted.name)
        keeps_place = [(each.key, each.replica.spec.port) for each in displaced] == [
            (borrowed.key, borrowed.slot.port)
        ]
        place = (
            borrowed if keeps_place and routing and routing.is_complete else self._private(wanted, borrowed)
        )
        return Trial(canaries=(self._canary(wanted, place, baseline),), displaced=tuple(displaced))

    def _witnesses(self, host: str, tuning: HostTuning) -> Iterator[Canary]:
        ports: set[int] = set()
        for wanted in (each for each in self._goal.deployments if each.deployment.rollout.gates.names):
            baseline = next((each for each in self._ready(wanted.name) if each.host == host), None)
            slot = next(
                (a for a in self._assignments if (a.deployment, a.slot.host) == (wanted.name, host)), None
            )
            if baseline and not is_disruptive(tuning):
                yield Canary(
                    wanted=wanted,
                    assignment=as_it_runs(baseline),
                    start=None,
                    baseline=baseline,
                    proves_revision=False,
                )
            elif baseline and slot:
                is_new = slot.slot.hardware in unproven(self._stored(wanted), self._launches[wanted.name])
                # A revision that is let through without gates would be judged here after all.
                if not is_new or self._unproven(wanted):
                    place = self._private(wanted, slot, ports)
                    ports.add(place.slot.port)
                    yield replace(self._canary(wanted, place, baseline), proves_revision=is_new)

    def _canary(self, wanted: Wanted, place: Assignment, baseline: Running | None) -> Canary:
        is_private = place.slot.name.endswith(CANARY_SUFFIX)
        start = Start(action="create", wanted=place) if is_private else self._starts.get(place.key)
        return Canary(wanted=wanted, assignment=place, start=start, baseline=baseline, proves_revision=True)

    def _private(self, wanted: Wanted, like: Assignment, reserved: set[int] | None = None) -> Assignment:
        host = self._observation.hosts[like.slot.host]
        slots = (slot for each in self._record.deployments.values() for slot in each.slots)
        taken = {*host.ports, *(each.spec.port for each in host.replicas), *(reserved or ())}
        taken |= {slot.port for slot in slots if slot.host == host.name}
        ports = itertools.chain(range(wanted.deployment.port + _PORT_OFFSET, 2**16), range(1024, 2**16))
        slot = replace(
            like.slot, name=wanted.name + CANARY_SUFFIX, port=next(p for p in ports if p not in taken)
        )
        # Once it has passed, a frontend can send it the requests of the replicas that are being replaced.
        listen = like.intent.listen if wanted.name in self._routings else "127.0.0.1"
        return replace(like, slot=slot, intent=replace(like.intent, listen=listen))

    def _spare(self, wanted: Wanted, slots: list[Assignment], baselines: list[Running]) -> Assignment | None:
        room, like = Room(self._goal.pool, self._observation, self._settings.facts), slots[0]
        others = (each for name, each in self._record.deployments.items() if name != wanted.name)
        for slot in (slot for each in others for slot in each.slots):
            room.take(slot)
        for each in self._observation.running():
            room.take(as_it_runs(each).slot)
        placement = usable_placement(wanted, self._record)
        # Hosts that are getting this revision anyway have its image and its weights.
        preferred, nearby = {each.slot.host for each in slots}, {each.host for each in baselines}
        for host in sorted(room.seats, key=lambda host: (host not in preferred, host not in nearby, host)):
            free = (s for s in room.free_seats(host, placement) if s.hardware.name == like.slot.hardware)
            seats = choose(free, like.intent.launch.gpus, False) if like.intent.launch.gpus else []
            if allows_host(placement, host) and (seats or not like.intent.launch.gpus):
                devices = tuple(seat.ref for seat in seats or ())
                return replace(like, slot=replace(like.slot, host=host, devices=devices))
        return None

    def _baselines(self, wanted: Wanted, hardware: str) -> list[Running]:
        return [each for each in self._ready(wanted.name) if each.launch.hardware == hardware]

    def _holders(self, slot: Slot) -> list[Running]:
        return [
            each
            for each in self._observation.running()
            if each.host == slot.host
            and (each.name == slot.name or {*each.replica.spec.devices} & {*slot.devices})
        ]

    def _ready(self, deployment: str) -> list[Running]:
        found = (each for each in self._observation.running(deployment) if not each.is_canary)
        return [each for each in found if each.replica.state == "ready" and each.host in self._settings.facts]

    def _slots(self, wanted: Wanted, hardware: str) -> list[Assignment]:
        return [a for a in self._assignments if (a.deployment, a.slot.hardware) == (wanted.name, hardware)]

    def _unproven(self, wanted: Wanted) -> list[str]:
        return needs_gates(wanted, self._stored(wanted), self._launches[wanted.name])

    def _stored(self, wanted: Wanted) -> DeploymentRecord:
        return self._record.deployments[wanted.name]
