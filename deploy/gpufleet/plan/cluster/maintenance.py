"""Plans what happens to nodes: their settings, draining, and the way back into service."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from msgspec import structs

from gpufleet.host.files import Json
from gpufleet.model.facts import Facts
from gpufleet.model.plan import Step
from gpufleet.model.status import HostReport
from gpufleet.model.tuning import HostTuning, Settings
from gpufleet.plan.cluster import nodes
from gpufleet.plan.cluster.names import dig, name_of
from gpufleet.plan.cluster.offers import gpus_of
from gpufleet.plan.cluster.patch import patched
from gpufleet.plan.cluster.pods import node_of
from gpufleet.plan.cluster.snapshot import Snapshot
from gpufleet.plan.goal import Goal
from gpufleet.plan.hosts.maintenance import DRAINED_BY_HAND
from gpufleet.plan.hosts.settings import TUNING_FAILED, is_disruptive, tuning_step
from gpufleet.plan.settings_trials import held_settings, rejected_settings
from gpufleet.plan.tuning import facts_after, plan_settings, resolve_settings
from gpufleet.spec.problems import suggest

_PARTITIONS = ("computePartition", "memoryPartition")
_CORDON_TAINT = "node.kubernetes.io/unschedulable"


@dataclass
class NodePlan:
    node: Json
    tuning: HostTuning | None = None  # to apply
    facts: Facts | None = None  # as they will be, if the device plugin must be brought to agree with them
    evicted: list[Json] = field(default_factory=list)
    cordons: bool = False
    uncordons: bool = False
    is_held: bool = False  # at its last good settings, in place of the profile's

    @property
    def name(self) -> str:
        return name_of(self.node)

    @property
    def is_live(self) -> bool:
        return not (self.cordons or self.uncordons or self.facts)

    @property
    def repartitions(self) -> bool:
        return self.tuning is not None and any(each.setting in _PARTITIONS for each in self.tuning.changes)


@dataclass
class Maintenance:
    drained: dict[str, str]  # for the record
    tuned: set[str]  # the nodes that hold settings of this pool's, before or after
    released: set[str] = field(default_factory=set)  # those of them that hold none afterwards
    nodes: list[NodePlan] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    blockers: list[str] = field(default_factory=list)
    decisions: list[str] = field(default_factory=list)
    unreachable: dict[str, str] = field(default_factory=dict)


def nodes_to_read(goal: Goal, snapshot: Snapshot) -> list[Json]:
    """Those whose settings this run may change."""
    record = snapshot.record
    if goal.drain or goal.rollback is not None:
        return []
    if goal.destroy is not None and record.deployments.keys() - goal.removed(record):
        return []
    tunes = goal.host_profile is not None and goal.destroy is None
    return [
        node
        for node in (*(snapshot.nodes or ()), *snapshot.former_nodes)
        if (
            name_of(node) in record.tuned
            or (tunes and node not in snapshot.former_nodes and nodes.serves(goal.pool, node))
        )
        and (name_of(node) not in record.drained or name_of(node) == goal.undrain)
    ]


def plan_maintenance(goal: Goal, snapshot: Snapshot) -> Maintenance:
    record, pool = snapshot.record, goal.pool.name
    known = {name_of(node): node for node in (*(snapshot.nodes or ()), *snapshot.former_nodes)}
    drained = {name: why for name, why in record.drained.items() if name != goal.undrain}
    drained = _quarantined(goal, snapshot) | drained
    result = Maintenance(({goal.drain: DRAINED_BY_HAND} if goal.drain else {}) | drained, set(record.tuned))
    if snapshot.nodes is None or snapshot.all_pods is None:
        if goal.rollback is None and (goal.host_profile or record.tuned or goal.drain or goal.undrain):
            result.blockers.append(
                "work on nodes needs the right to `list` `nodes` and `pods` in the cluster"
            )
        return result
    result.tuned &= known.keys()
    if rejected := rejected_settings(goal, record):
        then = (
            "they are not tried again until the documents change" if goal.unattended else "trying them again"
        )
        result.warnings.append(f"the settings {rejected.revision} were rejected ({rejected.reason}); {then}")
    for name in {goal.drain, goal.undrain} - known.keys() - record.drained.keys():
        result.blockers += [f'the pool has no node "{name}"{suggest(name, known)}'] if name else []
    for name in sorted(result.drained.keys() ^ record.drained.keys()):
        detail = "goes out of service" if name in result.drained else "returns to service"
        result.steps.append(Step(action="record", subject=name, detail=detail))
    for name, node in sorted(known.items()):
        plan = NodePlan(node)
        (_keep_drained if name in result.drained else _keep_in_service)(result, plan, goal, snapshot)
        if plan.tuning or not plan.is_live:
            result.nodes.append(plan)
    if result.tuned - result.released != set(record.tuned) and not result.steps:
        result.steps.append(
            Step(action="record", subject=pool, detail="brings the list of tuned nodes up to date")
        )
    return result


def forecast(snapshot: Snapshot, maintenance: Maintenance) -> Snapshot:
    """The snapshot as it will be once the nodes are done, to place replicas on."""
    if snapshot.nodes is None or snapshot.all_pods is None:
        return snapshot
    plans = {plan.name: plan for plan in maintenance.nodes}
    gone = {pod["metadata"]["uid"] for plan in maintenance.nodes for pod in plan.evicted}
    return replace(
        snapshot,
        nodes=tuple(
            _after(plans[name_of(node)]) if name_of(node) in plans else node for node in snapshot.nodes
        ),
        pods=tuple(pod for pod in snapshot.pods if pod["metadata"]["uid"] not in gone),
        all_pods=tuple(pod for pod in snapshot.all_pods if pod["metadata"]["uid"] not in gone),
    )


def _quarantined(goal: Goal, snapshot: Snapshot) -> dict[str, str]:
    """The device plugin picks a pod's GPUs, so a wedged one takes its whole node out of placement."""
    return {
        node: f"quarantined: {name_of(pod)} did not recover there after a restart"
        for pod in snapshot.pods
        if name_of(pod) in goal.quarantine and (node := node_of(pod))
    }


def _after(plan: NodePlan) -> Json:
    change: Json = {}
    if plan.uncordons:
        taints = [taint for taint in dig(plan.node, "spec", "taints") or () if taint["key"] != _CORDON_TAINT]
        change["spec"] = {"unschedulable": None, "taints": taints}
    elif plan.cordons:
        change["spec"] = {"unschedulable": True}
    if plan.facts and (expected := nodes.expected_gpus(plan.node, plan.facts)):
        counts = dict.fromkeys(gpus_of(plan.node)) | {name: str(count) for name, count in expected.items()}
        change["status"] = {"allocatable": counts}
    return dict(patched(plan.node, change))


def _keep_drained(result: Maintenance, plan: NodePlan, goal: Goal, snapshot: Snapshot) -> None:
    if plan.name != goal.drain:
        result.warnings.append(f"{plan.name} is left alone until `undrain`: {result.drained[plan.name]}")
    else:
        plan.evicted = nodes.engines_on(goal.pool.name, snapshot.namespace, plan.name, snapshot.pods)
    plan.cordons = bool(plan.evicted) or not nodes.is_cordoned(plan.node)
    if not nodes.is_cordoned(plan.node):
        result.steps.append(Step(action="update", subject=f"Node/{plan.name}", detail="cordon"))
    result.steps += _evictions(plan)


def _keep_in_service(result: Maintenance, plan: NodePlan, goal: Goal, snapshot: Snapshot) -> None:
    is_read = plan.name in snapshot.reports
    if is_read:
        _tune(result, plan, goal, snapshot)
    # A node that a crashed run left cordoned returns too, but only once its settings have been read.
    if plan.name in result.unreachable or (plan.name in snapshot.record.tuned and not is_read):
        return
    ours = nodes.is_cordoned_by(goal.pool.name, plan.node)
    plan.uncordons = ours or (plan.cordons and not nodes.is_cordoned(plan.node))
    if ours:
        result.steps.append(Step(action="update", subject=f"Node/{plan.name}", detail="uncordon"))
    elif nodes.is_cordoned(plan.node) and (plan.name == goal.undrain or plan.cordons):
        result.warnings.append(f"{plan.name} stays cordoned, because someone else cordoned it")


def _tune(result: Maintenance, plan: NodePlan, goal: Goal, snapshot: Snapshot) -> None:
    name, report = plan.name, snapshot.reports[plan.name]
    if report.error:
        result.unreachable[name] = report.error
        return
    tuning = _host_tuning(result, plan, goal, snapshot)
    (result.tuned if tuning.wanted != Settings() else result.released).add(name)
    result.warnings += (f"{name}: {note}" for note in (*report.facts.problems, *tuning.notes))
    result.blockers += (f"{name}: {refusal}" for refusal in tuning.refusals)
    failed = sorted(other for other, why in result.drained.items() if why.startswith(TUNING_FAILED))
    if failed and is_disruptive(tuning):
        result.decisions.append(
            f"{name} is not tuned while {failed[0]} is drained; mend that, then undrain it"
        )
        result.released.discard(name)
        return
    if tuning.needs_reboot and not tuning.may_reboot:
        waiting = structs.replace(
            tuning, changes=tuple(each for each in tuning.changes if each.cost == "reboot")
        )
        result.decisions.append(
            f"{name} needs a reboot for {'; '.join(waiting.describe())}; reboot it, or set `reboot: ifNeeded`"
        )
    step = tuning_step(name, tuning)
    if is_disruptive(tuning):
        plan.tuning, plan.cordons, plan.facts = tuning, True, facts_after(report.facts, tuning)
        plan.evicted = pods_in_the_way(goal.pool.name, snapshot.namespace, name, snapshot.all_pods or ())
        result.blockers += _bystanders(plan, tuning)
        detail = "cordons it and evicts its GPU pods" + (
            ", and reboots it" if tuning.needs_reboot and tuning.may_reboot else ""
        )
        result.steps += [*_evictions(plan), structs.replace(step, detail=detail)]
        return
    if tuning.needs_apply or tuning.on_trial:
        plan.tuning = tuning
        result.steps.append(step)
    _check_offer(result, plan, tuning, report)


def _host_tuning(result: Maintenance, plan: NodePlan, goal: Goal, snapshot: Snapshot) -> HostTuning:
    report, profile = snapshot.reports[plan.name], goal.host_profile
    stays = goal.destroy is None and plan.node not in snapshot.former_nodes
    wanted = resolve_settings(profile, report.facts) if profile and stays else Settings()
    is_managed = nodes.has_partition_manager(plan.node, snapshot.all_pods or ())
    if is_managed and _has_partitions(wanted):
        result.warnings.append(
            f"{plan.name}: partitions are left to AMD's device-config-manager, which runs there"
        )
        rest = {
            pci: {name: values[name] for name in values if name not in _PARTITIONS}
            for pci, values in wanted.gpus.items()
        }
        wanted = structs.replace(wanted, gpus={pci: values for pci, values in rest.items() if values})
    tuning = plan_settings(wanted, goal.pool.name, report.facts, report.tuning or {})
    plan.is_held = stays and (
        goal.holds_settings or bool(goal.unattended and rejected_settings(goal, snapshot.record))
    )
    if plan.is_held:
        held = held_settings(snapshot.record, plan.name, tuning)
        tuning = plan_settings(held, goal.pool.name, report.facts, report.tuning or {})
    if is_managed and any(change.setting in _PARTITIONS for change in tuning.changes):
        result.blockers.append(
            f"{plan.name}: the partitions that gpufleet set cannot be given back while device-config-manager "
            "runs there; take it off the node for one apply"
        )
    return structs.replace(tuning, may_reboot=profile is not None and profile.reboot == "ifNeeded")


def _check_offer(result: Maintenance, plan: NodePlan, tuning: HostTuning, report: HostReport) -> None:
    """Partitions that Kubernetes does not offer are not done, whatever the driver says."""
    if (_has_partitions(tuning.wanted) or nodes.is_cordoned(plan.node)) and (
        wrong := nodes.wrong_offer(plan.node, report.facts)
    ):
        plan.facts = report.facts
        detail = f"restarts its device plugin and labeller: {wrong}"
        result.steps.append(Step(action="tune", subject=plan.name, detail=detail))


def pods_in_the_way(pool: str, namespace: str, node: str, pods: tuple[Json, ...] | list[Json]) -> list[Json]:
    both = (*nodes.engines_on(pool, namespace, node, pods), *nodes.gpu_pods_on(node, pods))
    return list({nodes.full_name(pod): pod for pod in both}.values())


def _has_partitions(settings: Settings) -> bool:
    return any(name in values for values in settings.gpus.values() for name in _PARTITIONS)


def _evictions(plan: NodePlan) -> list[Step]:
    detail = f"evict from {plan.name}, as disruption budgets allow"
    return [
        Step(action="restart", subject=f"Pod/{nodes.full_name(pod)}", detail=detail) for pod in plan.evicted
    ]


def _bystanders(plan: NodePlan, tuning: HostTuning) -> Iterator[str]:
    for pod in plan.evicted:
        if nodes.controller_of(pod) is None:
            yield f"{plan.name}: Pod/{nodes.full_name(pod)} has GPUs and no controller; delete it first"
    for holder in tuning.blockers:
        if not any(nodes.belongs_to(holder, pod) for pod in plan.evicted):
            yield (
                f"{plan.name}: {holder.command or 'a process'} (pid {holder.pid}) uses the GPUs, "
                "and gpufleet ends no process of others; stop it first"
            )
