"""Plans a Kubernetes pool: first its nodes, then its deployments on the nodes as they will be."""

from dataclasses import dataclass, replace

from gpufleet.model.plan import Plan
from gpufleet.model.record import Record
from gpufleet.plan.cluster import names
from gpufleet.plan.cluster.canaries import Leftovers, leftovers_of, without_canaries
from gpufleet.plan.cluster.deployments import DeploymentPlan, ObjectsPlan, SecretValues, plan_objects
from gpufleet.plan.cluster.maintenance import Maintenance, forecast, plan_maintenance
from gpufleet.plan.cluster.snapshot import Snapshot
from gpufleet.plan.cluster.trials import Trial, interrupted_trial, plan_trials
from gpufleet.plan.goal import Goal, Wanted
from gpufleet.plan.steering import steer


@dataclass(frozen=True)
class ClusterPlan:
    plan: Plan
    record: Record  # with the revisions that this run pins or frees
    leftovers: dict[str, Leftovers]  # by deployment
    maintenance: Maintenance
    trials: list[Trial]
    objects: ObjectsPlan
    evicted: set[str]  # the deployments that lose pods to the work on nodes
    moving: list[DeploymentPlan]  # those of them that are unchanged, and whose replicas must come back

    @property
    def gated(self) -> list[Wanted]:
        """The deployments whose gates will run."""
        witnesses = {witness.wanted.name for trial in self.trials for witness in trial.witnesses}
        plans = self.objects.deployments
        return [plan.wanted for plan in plans if plan.wanted and (plan.canaries or plan.name in witnesses)]


def plan_cluster(goal: Goal, snapshot: Snapshot, secrets: SecretValues) -> ClusterPlan:
    staying = sorted({wanted.name for wanted in goal.deployments} - goal.removed(snapshot.record))
    leftovers = {name: found for name in staying if (found := leftovers_of(snapshot, name))}
    steered = steer(goal, snapshot.record)
    goal, snapshot = steered.goal, without_canaries(replace(snapshot, record=steered.record), leftovers)
    maintenance = plan_maintenance(goal, snapshot)
    objects = plan_objects(goal, forecast(snapshot, maintenance), secrets)
    trials = plan_trials(goal, snapshot, maintenance, objects)
    pods = (pod for node in maintenance.nodes for pod in node.evicted)
    evicted = {name for pod in pods if (name := names.label(pod, names.DEPLOYMENT))}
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
    steps = (
        *steered.steps,
        *(step for name, each in leftovers.items() for step in each.steps(name)),
        *filter(None, [interrupted_trial(goal, snapshot)]),
        *(step for each in objects.removals for step in each.steps),
        *(trial.step for trial in trials),
        *maintenance.steps,
        *(step for each in objects.changing for step in each.steps),
    )
    plan = Plan(
        pool=goal.pool.name,
        steps=steps,
        warnings=(*steered.warnings, *maintenance.warnings, *objects.warnings),
        blockers=(*maintenance.blockers, *objects.blockers),
        decisions=tuple(maintenance.decisions),
        unreachable=maintenance.unreachable,
    )
    moving = [each for each in moving if each not in stranded]
    return ClusterPlan(plan, steered.record, leftovers, maintenance, trials, objects, evicted, moving)
