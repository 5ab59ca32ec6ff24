"""Pods that fetch an image or weights. A node has credentials and a route that this machine may lack."""

from gpufleet.engine.weights import fetch_arguments, hub_models
from gpufleet.host.files import Json
from gpufleet.model.record import DeploymentRecord
from gpufleet.plan.cluster import names
from gpufleet.plan.cluster.pods import engine_status, judge, node_of
from gpufleet.plan.cluster.sizing import Share
from gpufleet.plan.cluster.template import engine_of, literal, pod_template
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
_FOR_DOWNLOADS = ("dnsConfig", "dnsPolicy", "enableServiceLinks", "hostAliases", "hostNetwork", "volumes")
_SMALL = {"cpu": "100m", "memory": "64Mi"}  # a namespace with a quota refuses pods that name no amounts
_DOWNLOADING = {"cpu": "4", "memory": "8Gi"}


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
        "env": [names.NO_GPUS],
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


def fetch_pods(share: Share, record: DeploymentRecord, owner: Json) -> list[Json]:
    """One for each node on which a pod will stop, if the new revision needs what the old one did not."""
    workload, good = share.workload, record.last_good
    if not (share.restarts and share.live and share.count):
        return []
    old = good.launches.get(workload.launch.hardware) if good else None
    had = hub_models(old, good.pins.commits.get(old.model) or None) if good and old else []
    needs_weights = any(model not in had for model in hub_models(workload.launch, workload.commit))
    if not needs_weights and engine_of(share.live["spec"]["template"]).get("image") == workload.image:
        return []
    pods: list[Json] = []
    for node in sorted({str(node_of(pod)) for pod in share.placed if judge(pod).state != "unknown"}):
        pod = pull_pod(workload, owner, refresh=False)
        pod["spec"]["nodeName"] = node
        if needs_weights and not (pods and workload.cluster.weight_cache_claim):  # a claim is one for all
            _add_download(pod, workload)
        pods.append(pod)
    return pods


def _add_download(pod: Json, workload: Workload) -> None:
    template, container = pod_template(workload), engine_of(pod)
    engine = engine_of(template)
    container |= {key: engine[key] for key in ("envFrom", "volumeMounts") if key in engine}
    container["env"] += [each for each in engine.get("env", ()) if each["name"] != names.NO_GPUS["name"]]
    container["command"] = ["python3", *map(literal, fetch_arguments(workload.launch, workload.commit))]
    container["resources"] = {"requests": _SMALL, "limits": _DOWNLOADING}
    pod["spec"] |= {key: template["spec"][key] for key in _FOR_DOWNLOADS if key in template["spec"]}


def pulled_digest(pod: Json) -> str | None:
    """None until the image is there. Empty for one that came from no registry, and so cannot be pinned."""
    identity = engine_status(pod).get("imageID")
    if not identity:
        return None
    repository, _, digest = identity.rpartition("://")[2].partition("@")
    asked = engine_of(pod)["image"].rpartition("/")
    return str(digest) if repository == f"{asked[0]}/{asked[2].partition(':')[0]}" else ""
