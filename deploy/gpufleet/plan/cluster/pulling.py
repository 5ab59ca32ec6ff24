"""Learns an image's digest from a node, which has credentials and a route that this machine may lack."""

from gpufleet.host.files import Json
from gpufleet.plan.cluster import names
from gpufleet.plan.cluster.pods import engine_status
from gpufleet.plan.cluster.template import engine_of, pod_template
from gpufleet.plan.cluster.workload import Workload

_KEPT_IN_POD = (
    "affinity",
    "automountServiceAccountToken",
    "imagePullSecrets",
    "nodeSelector",
    "securityContext",
    "serviceAccountName",
    "tolerations",
)
_SMALL = {"cpu": "100m", "memory": "64Mi"}  # a namespace with a quota refuses pods that name no amounts


def pull_pod(workload: Workload, owner: Json, *, refresh: bool) -> Json:
    """It goes where the engines would, takes no GPU, and exits at once."""
    template = pod_template(workload)
    engine = engine_of(template)
    container: Json = {
        **{
            key: engine[key]
            for key in ("name", "image", "imagePullPolicy", "securityContext")
            if key in engine
        },
        "command": ["sleep", "0"],
        "resources": {"requests": _SMALL, "limits": _SMALL},
    }
    if refresh and container.get("imagePullPolicy") != "Never":
        container["imagePullPolicy"] = "Always"
    spec = {key: template["spec"][key] for key in _KEPT_IN_POD if key in template["spec"]}
    metadata = {
        "generateName": f"{workload.deployment.name}-pull-",
        "labels": workload.settings.labels | {names.POOL: workload.pool.name},
        "ownerReferences": [owner],
    }
    spec |= {"restartPolicy": "Never", "containers": [container]}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def pulled_digest(pod: Json) -> str | None:
    """None until the image is there. Empty for one that came from no registry, and so cannot be pinned."""
    identity = engine_status(pod).get("imageID")
    if not identity:
        return None
    repository, _, digest = identity.rpartition("://")[2].partition("@")
    asked = engine_of(pod)["image"].rpartition("/")
    return str(digest) if repository == f"{asked[0]}/{asked[2].partition(':')[0]}" else ""
