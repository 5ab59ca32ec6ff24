"""How many replicas each deployment gets on each GPU type, and whether the nodes can hold them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from gpufleet.host.files import Json
from gpufleet.model.launch import Launch
from gpufleet.plan.cluster import names
from gpufleet.plan.cluster.capacity import Capacity
from gpufleet.plan.cluster.comparison import template_has_drifted
from gpufleet.plan.cluster.counts import counts_by_type, full_count, spread
from gpufleet.plan.cluster.objects import batch_size
from gpufleet.plan.cluster.pods import gpus_in, holds_a_place, judge
from gpufleet.plan.cluster.scheduling import Demands, demands_of
from gpufleet.plan.cluster.template import pod_template
from gpufleet.plan.cluster.workload import Workload
from gpufleet.plan.goal import Wanted


@dataclass
class Share:
    """A deployment's part on one GPU type. Sizing fills in the numbers."""

    workload: Workload
    live: Json | None
    pods: list[Json]
    autoscaler: str | None = None
    count: int = 0
    limit: int | None = None  # how many fit, if the nodes are known
    spare: int = 0  # how many new pods can start beside the old ones
    lends: bool = False  # it shrinks for a while, to make room for its canary

    @property
    def live_count(self) -> int:
        return full_count(self.live)

    @property
    def growth(self) -> int:
        """The replicas that it gains once those that it has are replaced."""
        return max(0, self.count - self.live_count) if self.restarts and self.live_count else 0

    @property
    def gives_back(self) -> bool:
        return self.count * self.workload.launch.gpus < sum(map(gpus_in, self.pods))

    @property
    def is_external(self) -> bool:
        return self.workload.deployment.replicas == "external" or bool(self.autoscaler and self.live)

    @cached_property
    def restarts(self) -> bool:
        if self.live is None:
            return False
        inputs = names.annotation(self.live["spec"]["template"], names.INPUTS)
        return inputs != self.workload.inputs or template_has_drifted(self.live)

    @cached_property
    def demands(self) -> Demands:
        return demands_of(pod_template(self.workload))

    @cached_property
    def placed(self) -> list[Json]:
        """Ready ones first, because Kubernetes gives up the others first."""
        return sorted(filter(holds_a_place, self.pods), key=lambda pod: judge(pod).state != "ready")

    @cached_property
    def ready(self) -> list[Json]:
        return [pod for pod in self.pods if judge(pod).state == "ready"]


@dataclass
class Sizing:
    wanted: Wanted
    shares: list[Share] = field(default_factory=list)
    kept: dict[str, int] | None = None  # counts by type that hold in place of the document's

    @property
    def launches(self) -> dict[str, Launch]:
        return {share.workload.launch.hardware: share.workload.launch for share in self.shares}

    @property
    def total(self) -> int | None:
        """None where an autoscaler decides."""
        return None if any(share.is_external for share in self.shares) else sum(s.count for s in self.shares)

    @property
    def batch(self) -> int | str:
        return batch_size(self.wanted.deployment, self.total)

    @property
    def fills(self) -> bool:
        return self.wanted.deployment.replicas == "fill" and self.kept is None

    @property
    def shrinks(self) -> bool:
        replicas = self.wanted.deployment.replicas
        total = sum(replicas.values()) if isinstance(replicas, dict) else replicas
        return isinstance(total, int) and total < sum(share.live_count for share in self.shares)


def size_all(sizings: Sequence[Sizing], capacity: Capacity | None) -> None:
    """Those that give GPUs back go first and `fill` goes last. Only what is left over is spare."""
    if capacity is None:
        for sizing in sizings:
            _count(sizing)
        return
    capacity.release(pod for each in sizings if each.fills for share in each.shares for pod in share.placed)
    for sizing in sorted(sizings, key=lambda each: (each.fills, not each.shrinks)):
        for share in sizing.shares:
            if sizing.fills:
                share.placed = capacity.keep(share.placed)
            share.limit = _limit(share, capacity)
        _count(sizing)
        for share in sizing.shares:
            _reserve(share, capacity)
    for sizing in sizings:
        for share in sizing.shares:
            _take_spare(share, sizing.batch, capacity)


def _limit(share: Share, capacity: Capacity) -> int:
    if not share.restarts:
        return len(share.placed) + capacity.room(share.demands)
    capacity.release(share.placed)
    room = capacity.room(share.demands)
    capacity.occupy(share.placed)
    return room


def _count(sizing: Sizing) -> None:
    deployment = sizing.wanted.deployment
    shares = {share.workload.launch.hardware: share for share in sizing.shares}
    counts = counts_by_type(deployment) if sizing.kept is None else sizing.kept
    if counts is None and isinstance(deployment.replicas, int) and shares:
        limits = {name: share.limit or 0 for name, share in shares.items()}
        counts = spread(
            deployment.replicas, {name: share.live_count for name, share in shares.items()}, limits
        )
    # A type on which nothing fits gets no pod from an autoscaler either, unless there is no other.
    none_fits = not any(share.limit for share in sizing.shares)
    for name, share in shares.items():
        if share.is_external:
            share.count = share.live_count if share.live else int(bool(share.limit) or none_fits)
        else:
            share.count = (share.limit or 0) if counts is None else counts.get(name, 0)
        if sizing.wanted.replay and share.restarts and share.limit:
            share.count = min(share.count, share.limit)  # going back must not wait for more GPUs


def _reserve(share: Share, capacity: Capacity) -> None:
    kept = share.placed[: share.count]
    capacity.release(share.placed[share.count :])
    capacity.claim(share.demands, share.count - share.growth - len(kept))
    room = capacity.room(share.demands) if share.restarts else 0
    capacity.claim(share.demands, share.growth)
    if share.restarts:
        share.spare = 0 if share.demands.shuns_others else room
        capacity.release(kept)
        capacity.claim(share.demands, len(kept))


def _take_spare(share: Share, batch: int | str, capacity: Capacity) -> None:
    if share.spare:
        most = (
            batch if isinstance(batch, int) else share.workload.deployment.rollout.unavailable_of(share.count)
        )
        share.spare = min(share.spare, capacity.room(share.demands) + share.growth, most)
        capacity.claim(share.demands, share.spare - share.growth)
