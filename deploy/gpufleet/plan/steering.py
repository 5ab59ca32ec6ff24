"""Decides which revision each deployment is to run: that of the documents, or one from its history."""

import itertools
from dataclasses import dataclass, field

from msgspec.structs import replace

from gpufleet.hardware.table import all_hardware
from gpufleet.model.errors import InputError
from gpufleet.model.plan import Step
from gpufleet.model.record import DeploymentRecord, Pin, Record, Rollout
from gpufleet.plan.goal import ROLLBACK, Goal, Wanted
from gpufleet.spec.problems import suggest


@dataclass
class Steered:
    goal: Goal
    record: Record  # with the pins and image digests that go with the goal
    steps: list[Step] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def steer(goal: Goal, record: Record) -> Steered:
    """The first thing that a planner does. A deployment that must be left alone drops out of the goal."""
    steered, deployments, records = Steered(goal, record), [], dict(record.deployments)
    for wanted in goal.deployments:
        stored = records.get(wanted.name, DeploymentRecord())
        stored = _pinned(goal, wanted, stored, steered)
        chosen, rollout = _choose(goal, replace(wanted, skip_gates=goal.skip_gates), stored, steered)
        if chosen:
            deployments.append(_replaying(chosen, rollout) if rollout else chosen)
        if wanted.name in records:
            records[wanted.name] = replace(stored, pins=stored.pins | rollout.pins) if rollout else stored
    steered.goal = replace(goal, deployments=tuple(deployments))
    steered.record = replace(record, deployments=records)
    return steered


def rollback_target(name: str, record: DeploymentRecord, revision: str) -> Rollout:
    """With no revision: the last good one if a rollout was left half done, else the good one before it."""
    good = [each for each in reversed(record.history) if each.verdict == "good"]
    if revision:
        if found := next((each for each in good if revision in (each.revision, each.revision[3:])), None):
            return found
        if any(revision in (each.revision, each.revision[3:]) for each in record.history):
            raise InputError(
                f"{name}: {revision} was never good; to run it anyway, apply it with --skip-gates"
            )
        hint = suggest(revision, [each.revision for each in good]) or "; `history` lists those that it has"
        raise InputError(f'{name} has no revision "{revision}"{hint}')
    if record.latest and record.latest.waived == ROLLBACK and record.latest.is_unsettled:
        return record.latest
    if good and record.is_unsettled:
        return good[0]
    fled: set[str] = set()  # the revisions that a rollback has left, and that nobody has applied since
    for before, after in itertools.pairwise(reversed(good)):
        fled = (fled | {before.revision} if after.waived == ROLLBACK else fled) - {after.revision}
    for each in good[1:]:
        is_current = all(good[0].holds(launch, each.pins) for launch in each.launches.values())
        if not is_current and each.revision not in fled:
            return each
    raise InputError(
        f"{name} has no earlier good revision to go back to; name one of `history` with --revision"
    )


def _replaying(wanted: Wanted, rollout: Rollout) -> Wanted:
    """The documents' count was chosen for their own GPU count: 2 x TP8 must go back to 16 x TP1."""
    deployment = wanted.deployment
    kinds = (kind for kind in all_hardware() if kind.name in rollout.launches)
    is_resized = any(wanted.launch_on(kind).gpus != rollout.launches[kind.name].gpus for kind in kinds)
    if is_resized and rollout.replicas and not isinstance(deployment.replicas, str):
        counts = rollout.replicas if isinstance(deployment.replicas, dict) else sum(rollout.replicas.values())
        deployment = replace(deployment, replicas=counts)
    return replace(wanted, deployment=deployment, replay=rollout.launches)


def _pinned(goal: Goal, wanted: Wanted, stored: DeploymentRecord, steered: Steered) -> DeploymentRecord:
    pin, name = stored.pinned, wanted.name
    if goal.rollback is not None:
        target = rollback_target(name, stored, goal.rollback)
        sources = {
            wanted.revision_digest,
            stored.latest.source if stored.latest else None,
            *(pin.sources if pin else ()),
        }
        pin = Pin(revision=target.revision, sources=tuple(sorted(filter(None, sources))))
        stored, detail = replace(stored, pins=stored.pins | target.pins), f"is pinned to {pin.revision}"
    elif pin and not goal.drain and (goal.resume or wanted.revision_digest not in pin.sources):
        detail = f"is no longer pinned to {pin.revision}"
        pin = None
    if pin != stored.pinned:
        steered.steps.append(Step(action="record", subject=name, deployment=name, detail=detail))
    return replace(stored, pinned=pin)


def _choose(
    goal: Goal, wanted: Wanted, stored: DeploymentRecord, steered: Steered
) -> tuple[Wanted | None, Rollout | None]:
    name, latest, good = wanted.name, stored.latest, stored.last_good
    if pin := stored.pinned:
        alike = [each for each in reversed(stored.history) if each.revision == pin.revision]
        target = next((each for each in alike if not each.pins.contradict(stored.pins)), alike[0])
        if goal.rollback is None:
            steered.warnings.append(f"{name} is pinned to {pin.revision} by a rollback; `resume` ends that")
        gave_up = goal.unattended and latest and latest.waived == ROLLBACK and latest.is_rejected
        return None if gave_up else replace(wanted, rolls_back=True), target
    if goal.drain or name in goal.held:
        deployed = good or (latest if goal.drain else None)
        return wanted if deployed else None, deployed
    if latest and latest.is_rejected and latest.documents == wanted.digest and not goal.skip_gates:
        then = "it is not tried again until the documents change" if goal.unattended else "trying it again"
        steered.warnings.append(f"{name}: revision {latest.revision} was rejected ({latest.reason}); {then}")
        if goal.unattended:
            return wanted if good else None, good
    return wanted, None
