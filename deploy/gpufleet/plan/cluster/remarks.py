"""What a plan must say of a deployment besides its steps."""

from collections.abc import Iterator, Sequence

from gpufleet.host.files import Json
from gpufleet.plan.cluster import comparison, names
from gpufleet.plan.cluster.canaries import Canary
from gpufleet.plan.cluster.sizing import Share, Sizing


def not_ours(live: Json) -> str:
    pool, deployment = comparison.owner_of(live) or (None, None)
    managers = ", ".join(comparison.other_managers(live, "metadata") or comparison.other_managers(live))
    whose = (
        f"belongs to {deployment} in pool {pool}" if pool else f"was not made by gpufleet ({managers or '?'})"
    )
    return f"{names.key_of(live)} exists and {whose}; remove it, or give the deployment another name"


def shortages(sizing: Sizing) -> Iterator[tuple[str, bool]]:
    """Each lack of room, and whether this plan causes it or only finds it."""
    if sizing.fills and not sizing.total:
        yield "no replica fits on the pool's nodes", not any(share.live for share in sizing.shares)
    for share in sizing.shares:
        if share.limit is not None and share.count > share.limit:
            asks_more = share.restarts or share.count > share.live_count
            yield _shortage(share, sizing), asks_more and not (share.is_external and share.live)


def cautions(sizing: Sizing, canaries: Sequence[Canary]) -> Iterator[str]:
    for share in sizing.shares:
        key = share.workload.key
        if share.autoscaler and sizing.wanted.deployment.replicas != "external":
            yield f"{share.autoscaler} scales {key}, so its count is left alone; say `replicas: external`"
        if share.live and not comparison.template_has_drifted(share.live):
            managers = comparison.other_managers(share.live, "spec", "template", "spec")
            if by_hand := [manager for manager in managers if manager.startswith("kubectl")]:
                yield f"{', '.join(by_hand)} added fields to the pods of {key}; they are left alone"
    running = [share for share in sizing.shares if share.count and share.live_count]
    allowed = sizing.wanted.deployment.rollout.unavailable_of(sum(share.count for share in running))
    outage = "there will be an outage: nothing is spare, so it is down until a new replica has loaded"
    for canary in (canary for canary in canaries if canary.displaced):
        if len(running) == 1 and len(canary.displaced) >= canary.share.live_count:
            yield f"{outage} and passed its gates"
        elif len(canary.displaced) > allowed:
            yield f"its canary needs the GPUs of {len(canary.displaced)} replicas, more than maxUnavailable"
    stops_first = len(running) == 1 and running[0].restarts and not (running[0].spare or canaries)
    if stops_first and allowed >= min(running[0].count, running[0].live_count):
        yield outage


def _shortage(share: Share, sizing: Sizing) -> str:
    workload = share.workload
    needs = [f"{workload.launch.gpus} {workload.offer.resource}"] if workload.offer.resource else []
    needs += [
        f"{amount} {name}" for name in ("cpu", "memory") if (amount := getattr(workload.settings, name))
    ]
    wanted, room, where = share.count, share.limit, workload.launch.hardware
    if isinstance(workload.deployment.replicas, int):
        wanted, room = workload.deployment.replicas, sum(each.limit or 0 for each in sizing.shares)
        where = " and ".join(each.workload.launch.hardware for each in sizing.shares)
    what = "GPUs" if workload.offer.resource else "nodes"
    return (
        f"the {what} do not suffice: {wanted} replica(s) are wanted, "
        f"each with {' and '.join(needs) or 'a place'} on one node, "
        f"and the schedulable {where} nodes have room for {room}"
    )
