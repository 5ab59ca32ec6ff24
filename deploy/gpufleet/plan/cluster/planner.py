"""Plans a Kubernetes pool: first its nodes, then its deployments on the nodes as they will be."""

from dataclasses import dataclass

from gpufleet.model.plan import Plan
from gpufleet.plan.cluster import names
from gpufleet.plan.cluster.deployments import DeploymentPlan, ObjectsPlan, SecretValues, plan_objects
from gpufleet.plan.cluster.maintenance import Maintenance, forecast, plan_maintenance
from gpufleet.plan.cluster.snapshot import Snapshot
from gpufleet.plan.goal import Goal


@dataclass(frozen=True)
class ClusterPlan:
    plan: Plan
    maintenance: Maintenance
    objects: ObjectsPlan
    moving: list[DeploymentPlan]  # unchanged deployments whose evicted replicas must come back


def plan_cluster(goal: Goal, snapshot: Snapshot, secrets: SecretValues) -> ClusterPlan:
    maintenance = plan_maintenance(goal, snapshot)
    objects = plan_objects(goal, forecast(snapshot, maintenance), secrets)
    evicted = {names.label(pod, names.DEPLOYMENT) for node in maintenance.nodes for pod in node.evicted}
    moving = [
        DeploymentPlan(each.name, shares=[share for share in each.shares if share.live])
        for each in objects.deployments
        if each.name in evicted and (goal.drain or not each.steps)
    ]
    stranded = [
        each for each in moving if any(share.live_count > (share.limit or 0) for share in each.shares)
    ]
    if goal.drain:
        # Draining a node must not also roll out whatever has been edited since the last apply.
        lacking = [
            f"{each.name}: the other nodes of its GPU type lack room for all its replicas"
            for each in stranded
        ]
        objects = ObjectsPlan(warnings=lacking)
    removals = [step for each in objects.removals for step in each.steps]
    plan = Plan(
        pool=goal.pool.name,
        steps=(*removals, *maintenance.steps, *(step for each in objects.changing for step in each.steps)),
        warnings=(*maintenance.warnings, *objects.warnings),
        blockers=(*maintenance.blockers, *objects.blockers),
        decisions=tuple(maintenance.decisions),
        unreachable=maintenance.unreachable,
    )
    return ClusterPlan(plan, maintenance, objects, [each for each in moving if each not in stranded])
