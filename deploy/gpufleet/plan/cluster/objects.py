"""The objects that make up a deployment."""

import math

from gpufleet.host.files import Json
from gpufleet.plan.cluster import names
from gpufleet.plan.cluster.template import pod_template
from gpufleet.plan.cluster.workload import Workload
from gpufleet.spec.objects import ModelDeployment, Pool

API_VERSIONS = {"Deployment": "apps/v1", "PodDisruptionBudget": "policy/v1", "Secret": "v1", "Service": "v1"}

_PULL_SECONDS = 600


def deployment_object(workload: Workload, replicas: int | None, strategy: Json) -> Json:
    """With no count, the field is left to an autoscaler."""
    launch = workload.launch
    item = _blank("Deployment", workload.name, workload.pool, workload.deployment)
    item["metadata"]["labels"] |= workload.selector | {names.REVISION: launch.revision}
    item["spec"] = {
        **({} if replicas is None else {"replicas": replicas}),
        "selector": {"matchLabels": workload.selector},
        "strategy": strategy,
        "progressDeadlineSeconds": math.ceil(launch.start_seconds) + workload.grace_seconds + _PULL_SECONDS,
        "revisionHistoryLimit": 2,  # the pool's record has the history
        "template": pod_template(workload),
    }
    return item


def update_strategy(batch: int | str, spare: int) -> Json:
    """With no GPUs spare the old pod goes first, or the new one would wait for ever."""
    surge = min(batch, spare) if isinstance(batch, int) else spare
    limits = {"maxSurge": surge, "maxUnavailable": 0 if surge else batch}
    return {"type": "RollingUpdate", "rollingUpdate": limits}


def batch_size(deployment: ModelDeployment, replicas: int | None) -> int | str:
    policy = deployment.rollout
    return policy.max_unavailable if replicas is None else policy.unavailable_of(replicas)


def service_object(pool: Pool, deployment: ModelDeployment) -> Json:
    spec = {
        "selector": {names.DEPLOYMENT: deployment.name, names.TRAFFIC: names.ROUTED},
        "ports": [{"name": "http", "port": deployment.port, "targetPort": "http", "protocol": "TCP"}],
    }
    return _blank("Service", deployment.name, pool, deployment) | {"spec": spec}


def budget_object(pool: Pool, deployment: ModelDeployment, replicas: int | None) -> Json:
    """It always allows one eviction, so that a lone or broken replica never holds up a node's drain."""
    spec = {
        "selector": {"matchLabels": {names.DEPLOYMENT: deployment.name, names.TRACK: names.STABLE}},
        "maxUnavailable": batch_size(deployment, replicas),
        "unhealthyPodEvictionPolicy": "AlwaysAllow",
    }
    return _blank("PodDisruptionBudget", deployment.name, pool, deployment) | {"spec": spec}


def secret_object(pool: Pool, deployment: ModelDeployment, data: dict[str, str]) -> Json:
    blank = _blank("Secret", names.secret_name(deployment.name), pool, deployment)
    return blank | {"type": "Opaque", "data": data}


def _blank(kind: str, name: str, pool: Pool, deployment: ModelDeployment) -> Json:
    namespace = pool.kubernetes.namespace if pool.kubernetes else None
    metadata = {
        "name": name,
        **({"namespace": namespace} if namespace else {}),
        "labels": names.common_labels(pool.name, deployment.name),
    }
    return {"apiVersion": API_VERSIONS[kind], "kind": kind, "metadata": metadata}
