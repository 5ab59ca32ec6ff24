"""From a goal and a snapshot to the objects that must be written or deleted."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

from gpufleet.hardware.table import by_name
from gpufleet.host.files import Json
from gpufleet.model.launch import Launch, combined_revision
from gpufleet.model.plan import Action, Step
from gpufleet.plan.cluster import names, objects, remarks, writes
from gpufleet.plan.cluster.canaries import Canary, plan_canaries
from gpufleet.plan.cluster.capacity import Capacity
from gpufleet.plan.cluster.counts import counts_by_type, objection, running_counts
from gpufleet.plan.cluster.names import key_of, name_of
from gpufleet.plan.cluster.offers import Offer, catalogue_offer, find_offers, gpus_of, hardware_of
from gpufleet.plan.cluster.patch import patched
from gpufleet.plan.cluster.readiness import is_complete
from gpufleet.plan.cluster.repairs import pods_to_replace
from gpufleet.plan.cluster.secrets import (
    earlier_secrets,
    missing_secrets,
    own_data,
    secrets_stamp,
    with_replayed_secrets,
)
from gpufleet.plan.cluster.sizing import Share, Sizing, size_all
from gpufleet.plan.cluster.snapshot import Snapshot
from gpufleet.plan.cluster.workload import Workload
from gpufleet.plan.cluster.writes import Write
from gpufleet.plan.goal import Goal, Wanted
from gpufleet.plan.history import is_settled

SecretValues = Mapping[str, Mapping[str, str]]  # by deployment and variable
Counts = Mapping[str, dict[str, int]]  # by deployment and GPU type


@dataclass
class DeploymentPlan:
    name: str
    wanted: Wanted | None = None
    launches: dict[str, Launch] = field(default_factory=dict)
    shares: list[Share] = field(default_factory=list)  # those that have a Deployment, or get one
    keys: list[str] = field(default_factory=list)  # of every object that it is to have
    running: dict[str, int] = field(default_factory=dict)  # its replicas by GPU type, before the plan
    secret: Write | None = None
    canaries: list[Canary] = field(default_factory=list)
    writes: list[Write] = field(default_factory=list)
    failed_pods: list[Json] = field(default_factory=list)  # to delete, so that they are tried again now
    stale: list[Json] = field(default_factory=list)  # to delete once the rest serves
    steps: list[Step] = field(default_factory=list)

    @property
    def counts(self) -> dict[str, int]:
        return {share.workload.launch.hardware: share.count for share in self.shares}

    def add(self, action: Action, subject: str, detail: str = "") -> None:
        self.steps.append(Step(action=action, subject=subject, deployment=self.name, detail=detail))


@dataclass
class ObjectsPlan:
    removals: list[DeploymentPlan] = field(default_factory=list)
    deployments: list[DeploymentPlan] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    blockers: list[str] = field(default_factory=list)

    @property
    def changing(self) -> list[DeploymentPlan]:
        return [plan for plan in self.deployments if plan.steps]


def plan_objects(
    goal: Goal, snapshot: Snapshot, secrets: SecretValues, counts: Counts | None = None
) -> ObjectsPlan:
    """The goal is a steered one. `counts` hold in place of the documents' own."""
    return _Planner(goal, snapshot, secrets, counts or {}).plan()


class _Planner:
    def __init__(self, goal: Goal, snapshot: Snapshot, secrets: SecretValues, counts: Counts) -> None:
        self._goal, self._snapshot, self._values, self._counts = goal, snapshot, secrets, counts
        self._canaries: dict[str, list[Canary]] = {}
        self._result = ObjectsPlan()

    def plan(self) -> ObjectsPlan:
        goal, snapshot, result = self._goal, self._snapshot, self._result
        removed = sorted(goal.removed(snapshot.record) & snapshot.record.deployments.keys())
        result.removals = [self._removal(name) for name in removed]
        if goal.destroy is None:
            result.warnings += goal.leftover_warnings(snapshot.record)
        if goal.purge:
            result.warnings.append(
                "the weight cache stays: on Kubernetes, its claim or folder is yours to delete"
            )
        staying = (wanted for wanted in goal.deployments if wanted.name not in removed)
        sizings = [self._sizing(with_replayed_secrets(wanted)) for wanted in staying]
        size_all(sizings, self._capacity(removed))
        if any(share.restarts or not share.live for sizing in sizings for share in sizing.shares):
            self._canaries = plan_canaries(sizings, snapshot, self._capacity(removed))
        for sizing in sizings:
            self._remark(sizing)
        result.deployments = [self._deployment(sizing) for sizing in sizings if sizing.shares]
        if result.changing or result.blockers:
            result.warnings += self._blind_spots()
        return result

    def _capacity(self, removed: list[str]) -> Capacity | None:
        snapshot = self._snapshot
        if snapshot.nodes is None or snapshot.all_pods is None:
            return None
        capacity = Capacity(snapshot.nodes, snapshot.all_pods)
        capacity.release(pod for name in removed for pod in snapshot.pods_of(name))
        return capacity

    def _blind_spots(self) -> Iterator[str]:
        nodes, pool = self._snapshot.nodes, self._goal.pool
        if nodes is None or self._snapshot.all_pods is None:
            yield "spare GPUs are unknown without the right to list nodes and all pods"
        if unnamed := [
            name_of(node) for node in nodes or () if gpus_of(node) and not hardware_of(pool, node)
        ]:
            yield (
                f"no label tells the GPU type of {', '.join(unnamed)}; "
                "run the vendor's node labeller, or set hardware in the Pool"
            )

    def _removal(self, name: str) -> DeploymentPlan:
        plan = DeploymentPlan(name)
        self._add_stale(plan)
        if not plan.steps:
            plan.add("record", name, "forget it; its objects are gone")
        return plan

    def _add_stale(self, plan: DeploymentPlan) -> None:
        for key in self._snapshot.recorded(plan.name).objects:
            live = self._snapshot.own(key, plan.name)
            is_leftover = live and plan.wanted and names.label(live, names.TRACK) == names.CANARY
            if live and key not in plan.keys and not is_leftover:
                plan.stale.append(live)
                plan.add("remove", key)

    def _sizing(self, wanted: Wanted) -> Sizing:
        snapshot, deployment = self._snapshot, wanted.deployment
        offers = find_offers(self._goal.pool, snapshot.nodes or (), snapshot.own_workloads(wanted.name))
        sizing, pins = Sizing(wanted, kept=self._kept(wanted)), snapshot.recorded(wanted.name).pins
        launches = [(offer, wanted.launch_on(offer.hardware)) for offer in self._usable(sizing, offers)]
        secrets = snapshot.secrets
        if secret := self._secret(wanted, [launch for _, launch in launches]):
            secrets = secrets | {name_of(secret): patched(secrets.get(name_of(secret)), secret)}
        self._block(wanted, *missing_secrets(deployment, secrets))
        for offer, launch in launches:
            workload = Workload(
                self._goal.pool, deployment, launch, offer, pins, secrets_stamp(deployment, secrets)
            )
            live, pods = (
                snapshot.own(workload.key, wanted.name),
                snapshot.pods_of(wanted.name, launch.hardware),
            )
            sizing.shares.append(Share(workload, live, pods, snapshot.autoscalers.get(workload.key)))
        return sizing

    def _kept(self, wanted: Wanted) -> dict[str, int] | None:
        """A map that names a type on which a replayed revision never ran was written for another one."""
        kept, given = self._counts.get(wanted.name), counts_by_type(wanted.deployment) or {}
        if kept is None and given.keys() - wanted.replay.keys():
            kept = running_counts(self._snapshot.own_workloads(wanted.name))
        return kept if kept and any(name in kept for name in wanted.replay) else None

    def _secret(self, wanted: Wanted, launches: Collection[Launch]) -> Json | None:
        secrets = {
            **earlier_secrets(self._snapshot.recorded(wanted.name), launches),
            **wanted.deployment.secrets,
        }
        live = self._snapshot.own(f"Secret/{names.secret_name(wanted.name)}", wanted.name)
        data = own_data(secrets, self._values.get(wanted.name, {}), live)
        return objects.secret_object(self._goal.pool, wanted.deployment, data) if data else None

    def _usable(self, sizing: Sizing, offers: dict[str, Offer]) -> list[Offer]:
        wanted, pool, nodes = sizing.wanted, self._goal.pool, self._snapshot.nodes
        if given := None if sizing.kept else counts_by_type(wanted.deployment):
            if pool.hardware and given.keys() - offers.keys():
                self._block(wanted, f"`replicas` names other hardware than the pool's {pool.hardware}")
            offers = {
                name: offers.get(name) or catalogue_offer(pool, by_name(name)) for name in sorted(given)
            }
        objections = {name: objection(wanted, offer.hardware) for name, offer in offers.items()}
        usable = [offer for name, offer in offers.items() if not objections[name]]
        if not offers:
            cause = "nodes may not be listed" if nodes is None else "no node's labels name a GPU type"
            self._block(wanted, f"the pool's hardware is unknown, because {cause}; set hardware in the Pool")
        elif given or not usable:
            self._block(wanted, *filter(None, objections.values()))
        return usable

    def _remark(self, sizing: Sizing) -> None:
        wanted, cluster = sizing.wanted, self._goal.pool.kubernetes
        warnings = list(remarks.cautions(sizing, self._canaries.get(wanted.name, ())))
        if sizing.fills and any(share.limit is None for share in sizing.shares):
            self._block(
                wanted, "`replicas: fill` needs the right to list nodes and the pods of all namespaces"
            )
            return
        for shortage, is_new in remarks.shortages(sizing) if sizing.shares else ():
            if is_new and not wanted.replay and not (cluster and cluster.nodes_on_demand):
                self._block(wanted, shortage)
            else:
                warnings.append(shortage)
        self._result.warnings += [f"{wanted.name}: {warning}" for warning in dict.fromkeys(warnings)]

    def _deployment(self, sizing: Sizing) -> DeploymentPlan:
        wanted, pool, snapshot = sizing.wanted, self._goal.pool, self._snapshot
        record = snapshot.recorded(wanted.name)
        plan = DeploymentPlan(
            wanted.name, wanted, sizing.launches, canaries=self._canaries.get(wanted.name, [])
        )
        plan.running = running_counts(snapshot.own_workloads(wanted.name))
        plan.shares = [share for share in sizing.shares if share.count or share.live] or sizing.shares[:1]
        if secret := self._secret(wanted, plan.launches.values()):
            plan.secret = writes.secret_write(secret, self._claim(plan, key_of(secret)))
        found = [
            writes.plain_write(item, self._claim(plan, key_of(item)), record)
            for item in (
                objects.service_object(pool, wanted.deployment),
                objects.budget_object(pool, wanted.deployment, sizing.total),
            )
        ]
        plan.steps += [write.step for write in filter(None, [plan.secret, *found])]
        for canary in plan.canaries:
            self._require_ours(plan, canary.workload.key)
            plan.steps.append(canary.step)
        for share in plan.shares:
            self._claim(plan, share.workload.key)
            if write := writes.workload_write(share, sizing.batch, record):
                found.append(write)
                plan.steps.append(write.step)
        plan.writes = list(filter(None, found))
        self._add_waits(plan)
        self._add_stale(plan)
        if self._goal.refresh and not wanted.replay:
            plan.add(
                "record", plan.name, "look up its image and model anew, and roll out whichever has moved"
            )
        elif not plan.steps and not (
            is_settled(record, plan.launches) and set(record.objects) == set(plan.keys)
        ):
            plan.add(
                "record",
                plan.name,
                f"confirm that revision {combined_revision(plan.launches.values())} serves",
            )
        return plan

    def _claim(self, plan: DeploymentPlan, key: str) -> Json | None:
        plan.keys.append(key)
        return self._require_ours(plan, key)

    def _require_ours(self, plan: DeploymentPlan, key: str) -> Json | None:
        live = self._snapshot.own(key, plan.name)
        if live is None and key in self._snapshot.objects:
            self._result.blockers.append(f"{plan.name}: {remarks.not_ours(self._snapshot.objects[key])}")
        return live

    def _add_waits(self, plan: DeploymentPlan) -> None:
        written = {step.subject for step in plan.steps}
        # A controller sees for itself when pods come up, and must not hold the lock until then.
        waits = not self._goal.unattended
        for share in plan.shares:
            if share.live is None or share.restarts:
                continue
            for pod, reason in pods_to_replace(self._goal, self._snapshot, share):
                plan.failed_pods.append(pod)
                plan.add("restart", key_of(pod), reason)
            if waits and share.workload.key not in written and not is_complete(share.live):
                ready = f"{len(share.ready)} of {share.count} ready"
                plan.add("wait", share.workload.key, f"{ready}, or still rolling out")

    def _block(self, wanted: Wanted, *reasons: str) -> None:
        self._result.blockers += [
            text for reason in reasons if (text := f"{wanted.name}: {reason}") not in self._result.blockers
        ]
