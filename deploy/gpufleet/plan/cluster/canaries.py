"""Plans the canaries: where each finds its GPUs, what it is compared with, and what a dead run left."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace

from gpufleet.host.files import Json
from gpufleet.model.plan import Step
from gpufleet.model.record import DeploymentRecord
from gpufleet.plan.cluster import names, objects
from gpufleet.plan.cluster.capacity import Capacity
from gpufleet.plan.cluster.names import key_of, label, name_of
from gpufleet.plan.cluster.pods import gpus_in, judge, node_of
from gpufleet.plan.cluster.sizing import Share, Sizing
from gpufleet.plan.cluster.snapshot import Snapshot
from gpufleet.plan.cluster.workload import Workload
from gpufleet.plan.goal import Wanted
from gpufleet.plan.history import needs_gates

_INTERRUPTED = "a rollout was interrupted"


@dataclass
class Canary:
    share: Share
    baseline: Json | None = None  # a ready pod of the last good revision
    may_hold_out: bool = False  # the baseline
    displaced: list[Json] = field(default_factory=list)  # the old pods whose GPUs it takes

    @property
    def workload(self) -> Workload:
        return replace(self.share.workload, track=names.CANARY)

    @property
    def staying(self) -> int:
        """How many old pods serve beside it. Kubernetes gives up those that are not ready first."""
        return sum(pod not in self.displaced for pod in self.share.ready)

    @property
    def step(self) -> Step:
        workload = self.workload
        gates = " and ".join(workload.deployment.rollout.gates.names)
        detail = f"revision {workload.launch.revision} gets no traffic until it passes: {gates}"
        if self.displaced:
            measured = f"measures {name_of(self.baseline)}, then " if self.baseline else ""
            detail += f"; nothing is spare, so it {measured}replaces {len(self.displaced)} replica(s)"
        if not self.baseline:
            detail += "; nothing runs to compare it with"
        return Step(action="gate", subject=workload.key, deployment=workload.deployment.name, detail=detail)


@dataclass
class Leftovers:
    """What only a rollout in progress should have."""

    canaries: list[Json]
    held_out: list[Json]
    lenders: list[Json]  # Deployments that have shrunk to make room for a canary

    def __bool__(self) -> bool:
        return bool(self.canaries or self.held_out or self.lenders)

    def steps(self, deployment: str) -> Iterator[Step]:
        for item in self.canaries:
            yield Step(action="remove", subject=key_of(item), deployment=deployment, detail=_INTERRUPTED)
        for pod in self.held_out:
            yield Step(action="route", subject=key_of(pod), deployment=deployment, detail=_INTERRUPTED)
        for item in self.lenders:
            detail = f"back to {names.annotation(item, names.FULL_COUNT)} replica(s); {_INTERRUPTED}"
            yield Step(action="update", subject=key_of(item), deployment=deployment, detail=detail)


def leftovers_of(snapshot: Snapshot, deployment: str) -> Leftovers:
    recorded = snapshot.recorded(deployment).objects
    workloads = [item for item in snapshot.own_workloads(deployment) if key_of(item) in recorded]
    return Leftovers(
        [item for item in workloads if label(item, names.TRACK) == names.CANARY],
        [pod for pod in snapshot.pods_of(deployment) if label(pod, names.TRAFFIC) == names.HELD_OUT],
        [item for item in workloads if names.annotation(item, names.FULL_COUNT)],
    )


def without_canaries(snapshot: Snapshot, deployments: Collection[str]) -> Snapshot:
    """The snapshot with the GPUs of these deployments' canaries free again."""

    def stays(pod: Json) -> bool:
        whose = (pod["metadata"]["namespace"], label(pod, names.POOL), label(pod, names.TRACK))
        ours = whose == (snapshot.namespace, snapshot.pool, names.CANARY)
        return not (ours and label(pod, names.DEPLOYMENT) in deployments)

    if not (deployments and snapshot.all_pods):
        return snapshot
    return replace(snapshot, all_pods=tuple(filter(stays, snapshot.all_pods)))


def canary_object(workload: Workload, node: str | None = None) -> Json:
    """With a node, its pod goes there past the scheduler, and so onto a cordoned node too."""
    item = objects.deployment_object(workload, 1, {"type": "Recreate"})
    item["spec"]["template"]["spec"] |= {"nodeName": node} if node else {}
    return item


def plan_canaries(
    sizings: Sequence[Sizing], snapshot: Snapshot, capacity: Capacity | None
) -> dict[str, list[Canary]]:
    """The capacity is as it is now, because nothing shrinks before its canary has passed."""
    found: dict[str, list[Canary]] = defaultdict(list)
    growing = {
        share.workload.key: _claim_growth(share, capacity) for each in sizings for share in each.shares
    }
    for sizing in sizings:
        record = snapshot.recorded(sizing.wanted.name)
        gated = needs_gates(sizing.wanted, record, sizing.launches)
        for share in sizing.shares:
            if share.workload.launch.hardware in gated and share.count and (share.restarts or not share.live):
                share.lends = bool(share.live_count) and not (
                    growing[share.workload.key] or _claim_spare(share, capacity)
                )
                displaced = _displaced(share, record, capacity) if share.lends else []
                baseline = next(iter(baselines(displaced, record) or baselines(share.ready, record)), None)
                pods = snapshot.pods_of(sizing.wanted.name)
                spared = baseline is not None and may_hold_out(baseline, pods, sizing.wanted)
                found[sizing.wanted.name].append(Canary(share, baseline, spared, displaced))
    return found


def baselines(pods: Sequence[Json], record: DeploymentRecord) -> list[Json]:
    launches = record.last_good.launches if record.last_good else {}
    good = {(hardware, launch.revision) for hardware, launch in launches.items()}
    return [
        pod
        for pod in pods
        if (label(pod, names.HARDWARE), label(pod, names.REVISION)) in good and judge(pod).state == "ready"
    ]


def may_hold_out(pod: Json, pods: Sequence[Json], wanted: Wanted) -> bool:
    """Whether users can do without one of a deployment's pods for as long as it is measured."""
    others = sum(each is not pod and judge(each).state == "ready" for each in pods)
    return others >= max(1, len(pods) - wanted.deployment.rollout.unavailable_of(len(pods)))


def _claim_growth(share: Share, capacity: Capacity | None) -> bool:
    """Whether the room of a replica that it is to gain can take its canary first."""
    if capacity is None:
        return share.count > share.live_count
    room = 0 if share.demands.shuns_others and share.placed else capacity.room(share.demands)
    capacity.claim(share.demands, share.count - len(share.placed))
    return share.count > share.live_count and room > 0


def _claim_spare(share: Share, capacity: Capacity | None) -> bool:
    if capacity is None or share.demands.shuns_others or not capacity.room(share.demands):
        return False
    capacity.claim(share.demands, 1)
    return True


def _displaced(share: Share, record: DeploymentRecord, capacity: Capacity | None) -> list[Json]:
    """The fewest pods of one node that make room. If none would do, the room must come from elsewhere."""
    by_node = defaultdict(list)
    good = baselines(share.placed, record)
    for pod in sorted(share.placed, key=lambda pod: (pod in share.ready, pod not in good)):
        by_node[node_of(pod)].append(pod)
    options = (
        next(
            (pods[:count] for count in range(1, len(pods) + 1) if _suffice(pods[:count], share, capacity)), []
        )
        for pods in by_node.values()
    )
    return min(filter(None, options), key=lambda pods: sum(pod in share.ready for pod in pods), default=[])


def _suffice(pods: list[Json], share: Share, capacity: Capacity | None) -> bool:
    if capacity is None:
        return sum(map(gpus_in, pods)) >= share.workload.launch.gpus
    capacity.release(pods)
    fits = capacity.room_on(str(node_of(pods[0])), share.demands) > 0
    capacity.occupy(pods)
    return fits
