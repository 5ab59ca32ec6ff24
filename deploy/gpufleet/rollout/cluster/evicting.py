"""Empties a cordoned node, as fast as disruption budgets allow."""

import time
from collections.abc import Callable

from gpufleet.host.files import Json
from gpufleet.model.errors import FleetError
from gpufleet.plan.cluster import names
from gpufleet.plan.cluster.names import label
from gpufleet.plan.cluster.nodes import full_name, is_ready
from gpufleet.plan.cluster.pods import is_leaving, judge
from gpufleet.rollout.cluster.waiting import PATIENCE_SECONDS
from gpufleet.rollout.driver import Progress
from gpufleet.spec.cluster import KubernetesCluster
from gpufleet.spec.objects import Pool
from gpufleet.spec.units import seconds
from gpufleet.targets.cluster.client import Client
from gpufleet.targets.cluster.nodes import current_node
from gpufleet.targets.cluster.observe import engine_pods, pods_on
from gpufleet.targets.cluster.session import Session

_POLL_SECONDS = 1


def evict(
    session: Session, pool: Pool, node: str, choose: Callable[[list[Json]], list[Json]], progress: Progress
) -> None:
    """Returns once the chosen pods are gone. On a dead node, which never confirms that: evicted."""
    client, cluster = session.client, pool.kubernetes or KubernetesCluster()
    is_alive = is_ready(current_node(client, node))
    advanced, remaining = time.monotonic(), None
    while pods := [pod for pod in choose(pods_on(client, node)) if is_alive or not is_leaving(pod)]:
        if len(pods) != remaining:
            advanced, remaining = time.monotonic(), len(pods)
        refused = [(pod, why) for pod in pods if not is_leaving(pod) and (why := session.writer.evict(pod))]
        state = (
            f"Pod/{full_name(refused[0][0])} may not go: {refused[0][1]}"
            if refused
            else f"{len(pods)} pod(s) are stopping"
        )
        progress.waiting(node, state)
        waited = time.monotonic() - advanced
        if waited > seconds(cluster.eviction_timeout):
            raise FleetError(f"after the evictionTimeout of {cluster.eviction_timeout}, {state}")
        if waited > PATIENCE_SECONDS and len(refused) == len(pods) and not cluster.nodes_on_demand:
            _require_room(client, pool, [pod for pod, _ in refused])
        time.sleep(_POLL_SECONDS)


def _require_room(client: Client, pool: Pool, held: list[Json]) -> None:
    """A budget that waits for a replica with nowhere to go would wait for ever."""
    names_held = {label(pod, names.DEPLOYMENT) for pod in held if label(pod, names.POOL) == pool.name}
    for pod in engine_pods(client, pool.name):
        if (name := label(pod, names.DEPLOYMENT)) in names_held and judge(pod).fault == "unschedulable":
            raise FleetError(
                f"the disruption budget of {name} lets no more of its replicas go, because an evicted one "
                "has no other node; make room, or raise its rollout.maxUnavailable to the number on one node"
            )
