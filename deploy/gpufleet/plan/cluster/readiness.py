"""How far Kubernetes has come with a Deployment."""

from collections.abc import Iterable

from gpufleet.host.files import Json
from gpufleet.plan.cluster import names
from gpufleet.plan.cluster.names import annotation, dig

_REVISION = "deployment.kubernetes.io/revision"


def is_observed(deployment: Json) -> bool:
    """Until then its status describes an earlier spec."""
    return bool(
        (dig(deployment, "status", "observedGeneration") or 0) >= deployment["metadata"]["generation"]
    )


def is_complete(deployment: Json) -> bool:
    counts = (
        dig(deployment, "status", name) or 0 for name in ("replicas", "updatedReplicas", "readyReplicas")
    )
    return is_observed(deployment) and set(counts) == {deployment["spec"]["replicas"]}


def current_replica_set(deployment: Json, replica_sets: Iterable[Json]) -> Json | None:
    """The one that makes pods of the present template."""
    if not is_observed(deployment):
        return None
    wanted = _version(deployment)
    return next(
        (each for each in replica_sets if is_owned_by(each, deployment) and _version(each) == wanted), None
    )


def wants_pods_of(replica_set: Json, inputs: str) -> bool:
    spec = replica_set["spec"]
    return bool(spec["replicas"]) and annotation(spec["template"], names.INPUTS) == inputs


def refusal(replica_set: Json) -> str | None:
    """Why its pods cannot even be created: a quota, a Pod Security level, a missing PriorityClass."""
    for condition in dig(replica_set, "status", "conditions") or ():
        if condition["type"] == "ReplicaFailure" and condition["status"] == "True":
            message = condition.get("message", "")
            hint = "; set kubernetes.weightCacheClaim in the Pool" if "hostPath" in message else ""
            return f"its pods are refused: {message}{hint}"
    return None


def is_owned_by(item: Json, owner: Json) -> bool:
    references = dig(item, "metadata", "ownerReferences") or ()
    return any(reference["uid"] == owner["metadata"]["uid"] for reference in references)


def _version(item: Json) -> tuple[str | None, str | None]:
    return annotation(item, _REVISION), annotation(item["spec"]["template"], names.INPUTS)
