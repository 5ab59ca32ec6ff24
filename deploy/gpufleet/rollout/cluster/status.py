"""What runs in a Kubernetes pool. A pod counts as ready when it makes a token, not when /health answers."""

from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import cast

from gpufleet.engine.failures import explain_exit
from gpufleet.host.files import Json
from gpufleet.model.launch import API_KEY_VARIABLE
from gpufleet.model.record import DeploymentRecord
from gpufleet.model.status import DeploymentStatus, PoolStatus, ReplicaStatus, State
from gpufleet.plan.cluster import names
from gpufleet.plan.cluster.names import dig, label, name_of
from gpufleet.plan.cluster.pods import Judgement, is_finished, judge, replica_status, scheme_of
from gpufleet.spec.objects import ModelDeployment
from gpufleet.targets.cluster import engines
from gpufleet.targets.cluster.client import Client, NotAllowedError
from gpufleet.targets.cluster.observe import engine_pods
from gpufleet.targets.cluster.record import read_record
from gpufleet.targets.secrets import available_secrets

PROBE_SECONDS = 10


def pool_status(client: Client, pool: str, deployments: Sequence[ModelDeployment]) -> PoolStatus:
    record = read_record(client, pool)
    keys = {each.name: available_secrets(each).get(API_KEY_VARIABLE) for each in deployments}
    pods = [
        pod
        for pod in engine_pods(client, pool)
        if label(pod, names.DEPLOYMENT) in keys and not is_finished(pod)
    ]
    with ThreadPoolExecutor(32) as threads:
        judgements = threads.map(
            lambda pod: _examine(client, pod, keys[label(pod, names.DEPLOYMENT) or ""]), pods
        )
        replicas = list(map(replica_status, pods, judgements))
    for workload in client.list("Deployment", {names.POOL: pool}):
        replicas += _missing(workload, pods)
    found = []
    for name, port in {each.name: each.port for each in deployments}.items():
        stored = record.deployments.get(name, DeploymentRecord())
        own = tuple(replica for replica in replicas if replica.deployment == name)
        schemes = sorted({scheme_of(pod) for pod in pods if label(pod, names.DEPLOYMENT) == name})
        found.append(
            DeploymentStatus(
                name=name,
                pool=pool,
                revision=stored.last_good.revision if stored.last_good else None,
                pinned=stored.pinned.revision if stored.pinned else None,
                urls=tuple(f"{scheme}://{name}.{client.namespace}.svc:{port}" for scheme in schemes),
                replicas=own,
            )
        )
    unreachable = {
        replica.host: "the node does not report"
        for replica, pod in zip(replicas, pods, strict=False)
        if replica.host and replica.host not in record.drained and judge(pod).state == "unknown"
    }
    return PoolStatus(
        deployments=tuple(found), unreachable=unreachable, drained=record.drained, record=record
    )


def hung_pods(client: Client, pods: Sequence[Json], suspects: Collection[str]) -> dict[str, str]:
    """Those of the suspects that make no token, by name and with the reason."""
    chosen = [pod for pod in pods if name_of(pod) in suspects and judge(pod).state == "ready"]
    with ThreadPoolExecutor(32) as threads:
        found = zip(chosen, threads.map(lambda pod: _examine(client, pod, None), chosen), strict=True)
        return {name_of(pod): each.reason for pod, each in found if each.state in ("hung", "failed")}


def _examine(client: Client, pod: Json, key: str | None) -> Judgement:
    judgement = judge(pod)
    if judgement.fault == "exit":
        return judgement._replace(
            reason=explain_exit(judgement.reason, engines.last_words(client, pod, judgement))
        )
    if judgement.state != "ready":
        return judgement
    try:
        health = engines.examine(client, pod, PROBE_SECONDS, key)
    except NotAllowedError as error:
        return Judgement("ready", f"by its readiness probe alone: {error}")
    return Judgement(cast(State, health.state), health.reason)


def _missing(workload: Json, pods: list[Json]) -> Iterator[ReplicaStatus]:
    """Replicas for which there is not even a pod."""
    conditions = dig(workload, "status", "conditions") or ()
    refusal = next(
        (each["message"] for each in conditions if each["type"] == "ReplicaFailure"), "it has no pod yet"
    )
    present = sum(names.workload_of(pod) == name_of(workload) for pod in pods)
    for number in range(present, workload["spec"]["replicas"]):
        yield ReplicaStatus(
            name=f"{name_of(workload)}-{number}",
            deployment=label(workload, names.DEPLOYMENT) or "",
            host=None,
            url=None,
            state="down",
            reason=refusal,
            revision=label(workload, names.REVISION),
            hardware=label(workload, names.HARDWARE) or "",
            gpus=0,
            routed=False,
        )
