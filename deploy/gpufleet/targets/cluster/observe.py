"""Takes a snapshot of a pool, with one list call for each kind however many deployments there are."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from gpufleet.host.files import Json
from gpufleet.model.record import Record
from gpufleet.plan.cluster import names
from gpufleet.plan.cluster.names import key_of, name_of
from gpufleet.plan.cluster.secrets import secret_sources, with_replayed_secrets
from gpufleet.plan.cluster.snapshot import Snapshot
from gpufleet.plan.goal import Goal
from gpufleet.plan.steering import steer
from gpufleet.spec.objects import Pool
from gpufleet.targets.cluster.client import ALL_NAMESPACES, Client, NotAllowedError
from gpufleet.targets.cluster.record import read_record

UNFINISHED = "status.phase!=Succeeded,status.phase!=Failed"


def observe(client: Client, goal: Goal) -> Snapshot:
    pool = goal.pool
    record = read_record(client, pool.name)
    with ThreadPoolExecutor(8) as threads:
        # Unfiltered, so that an object of someone else's is seen before its name is used.
        listings = [
            threads.submit(client.list, kind) for kind in ("Deployment", "Service", "PodDisruptionBudget")
        ]
        listings.append(threads.submit(read_secrets, client, goal, record))
        autoscalers = threads.submit(client.list, "HorizontalPodAutoscaler")
        pods = threads.submit(engine_pods, client, pool.name)
        nodes = threads.submit(_nodes_if_allowed, client, pool)
        all_pods = threads.submit(_all_pods_if_allowed, client)
    selected = nodes.result()
    touched = {*record.tuned, *record.drained} - set(map(name_of, selected)) if selected is not None else ()
    return Snapshot(
        pool=pool.name,
        namespace=client.namespace,
        record=record,
        objects={key_of(item): item for listing in listings for item in listing.result()},
        autoscalers=_by_target(autoscalers.result()),
        pods=tuple(pods.result()),
        nodes=selected,
        former_nodes=tuple(filter(None, (client.get("Node", name) for name in sorted(touched)))),
        all_pods=all_pods.result(),
    )


def engine_pods(client: Client, pool: str) -> list[Json]:
    return [pod for pod in client.list("Pod", {names.POOL: pool}) if names.label(pod, names.TRACK)]


def pods_on(client: Client, node: str) -> list[Json]:
    return client.list("Pod", fields=f"spec.nodeName={node},{UNFINISHED}", namespace=ALL_NAMESPACES)


def pool_nodes(client: Client, pool: Pool) -> list[Json]:
    return client.list("Node", pool.kubernetes.node_selector if pool.kubernetes else None)


def read_secrets(client: Client, goal: Goal, record: Record) -> list[Json]:
    """The pool's own and those that are referred to, and no others."""
    needed = {
        name
        for wanted in map(with_replayed_secrets, steer(goal, record).goal.deployments)
        for name, _ in secret_sources(wanted.name, wanted.deployment.secrets).values()
    }
    has_own = any(key.startswith("Secret/") for each in record.deployments.values() for key in each.objects)
    own = client.list("Secret", {names.POOL: goal.pool.name}) if has_own else []
    others = (client.get("Secret", name) for name in sorted(needed - set(map(name_of, own))))
    return [*own, *filter(None, others)]


def _nodes_if_allowed(client: Client, pool: Pool) -> tuple[Json, ...] | None:
    try:
        return tuple(pool_nodes(client, pool))
    except NotAllowedError:
        return None


def _all_pods_if_allowed(client: Client) -> tuple[Json, ...] | None:
    try:
        return tuple(client.list("Pod", fields=UNFINISHED, namespace=ALL_NAMESPACES))
    except NotAllowedError:
        return None


def _by_target(autoscalers: Iterable[Json]) -> dict[str, str]:
    targets = ((each["spec"]["scaleTargetRef"], key_of(each)) for each in autoscalers)
    return {f"{target['kind']}/{target['name']}": key for target, key in targets}
