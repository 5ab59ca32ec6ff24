"""Chooses the node of each kind on which new settings are tried, and the deployments that judge them."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from gpufleet.host.files import Json
from gpufleet.model.facts import Facts
from gpufleet.model.launch import Launch
from gpufleet.model.plan import Step
from gpufleet.plan.cluster import names
from gpufleet.plan.cluster.canaries import baselines, may_hold_out
from gpufleet.plan.cluster.deployments import ObjectsPlan
from gpufleet.plan.cluster.maintenance import Maintenance, NodePlan
from gpufleet.plan.cluster.pods import node_of
from gpufleet.plan.cluster.snapshot import Snapshot
from gpufleet.plan.cluster.workload import Workload
from gpufleet.plan.goal import Goal, Wanted
from gpufleet.plan.settings_trials import kind_of, needs_trial, settings_revision, settings_waiver


@dataclass(frozen=True)
class Witness:
    """A deployment with a ready pod on the node."""

    wanted: Wanted
    pod: Json
    launch: Launch  # the pod's
    may_hold_out: bool
    canary: Workload  # stands in for the pod, where the change evicts that


@dataclass(frozen=True)
class Trial:
    node: NodePlan
    facts: Facts
    witnesses: list[Witness]
    step: Step


def plan_trials(
    goal: Goal, snapshot: Snapshot, maintenance: Maintenance, objects: ObjectsPlan
) -> list[Trial]:
    """A kind of node on which no gated deployment runs has nothing to be judged by."""
    by_kind = defaultdict(list)
    for node in (node for node in maintenance.nodes if not node.is_held):
        facts = snapshot.reports[node.name].facts if node.tuning else Facts()
        is_new = node.tuning and needs_trial(goal, snapshot.record, facts, node.tuning)
        if is_new and (witnesses := list(_witnesses(node, snapshot, objects))):
            by_kind[kind_of(facts)].append(Trial(node, facts, witnesses, _step(goal, node, witnesses)))
    return [max(trials, key=lambda trial: len(trial.witnesses)) for trials in by_kind.values()]


def interrupted_trial(goal: Goal, snapshot: Snapshot) -> Step | None:
    latest = snapshot.record.settings[-1] if snapshot.record.settings else None
    report = snapshot.reports.get(latest.host) if latest and latest.is_unsettled else None
    if report is None or report.error or goal.destroy is not None:
        return None
    detail = "first gets its earlier settings back, because their trial did not end"
    return Step(action="tune", subject=report.host, detail=detail)


def _witnesses(node: NodePlan, snapshot: Snapshot, objects: ObjectsPlan) -> Iterator[Witness]:
    for plan in objects.deployments:
        record, pods = snapshot.recorded(plan.name), snapshot.pods_of(plan.name)
        here = baselines([pod for pod in pods if node_of(pod) == node.name], record)
        if not (here and record.last_good and plan.wanted and plan.wanted.deployment.rollout.gates.names):
            continue
        hardware = names.label(here[0], names.HARDWARE)
        for share in (
            each for each in plan.shares if each.workload.launch.hardware == hardware and each.count
        ):
            launch, canary = (
                record.last_good.launches[str(hardware)],
                replace(share.workload, track=names.CANARY),
            )
            if not node.repartitions:  # so that a fault of a new revision is not laid on the settings
                canary = replace(canary, launch=launch, pins=record.last_good.pins)
            yield Witness(plan.wanted, here[0], launch, may_hold_out(here[0], pods, plan.wanted), canary)


def _step(goal: Goal, node: NodePlan, witnesses: list[Witness]) -> Step:
    judges = ", ".join(witness.wanted.name for witness in witnesses)
    waived = settings_waiver(goal)
    how = (
        f"with no gates ({waived})"
        if waived
        else f"and loses them again unless {judges} passes its gates there"
    )
    return Step(
        action="gate", subject=node.name, detail=f"gets the settings {settings_revision(goal)} first, {how}"
    )
