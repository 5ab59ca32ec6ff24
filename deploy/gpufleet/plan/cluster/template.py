"""The pod in which an engine runs."""

import itertools
import math

from gpufleet.engine import command
from gpufleet.host.files import Json
from gpufleet.host.replicas.command import cache_variables
from gpufleet.host.site import SYSTEM_CACHE
from gpufleet.plan.cluster import names
from gpufleet.plan.cluster.liveness import liveness_probe
from gpufleet.plan.cluster.offers import node_terms
from gpufleet.plan.cluster.patch import patched
from gpufleet.plan.cluster.secrets import secret_sources
from gpufleet.plan.cluster.turns import turn_taker
from gpufleet.plan.cluster.workload import UNROUTE_SECONDS, Workload

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"

_STARTUP_PERIOD = 2
# For engines that drop open requests on SIGTERM. Any failure ends the wait, and the pod then stops.
_WAIT_UNTIL_IDLE = """\
import re, ssl, time, urllib.request as web
time.sleep({unroute})
client = web.build_opener(web.ProxyHandler({{}}), web.HTTPSHandler(context=ssl._create_unverified_context()))
deadline = time.monotonic() + {drain}
while time.monotonic() < deadline:
    metrics = client.open("{scheme}://127.0.0.1:{port}/metrics", timeout=10).read().decode()
    counts = re.findall(r"(?m)^vllm:num_requests_(?:running|waiting)(?:{{.*}})? (\\S+)", metrics)
    if not any(map(float, counts)):
        break
    time.sleep(0.5)
"""


def pod_template(workload: Workload) -> Json:
    launch, settings = workload.launch, workload.settings
    volumes = _volumes(workload)
    labels = names.common_labels(workload.pool.name, workload.deployment.name) | settings.labels
    labels |= workload.selector | {names.REVISION: launch.revision}
    if workload.track == names.STABLE:
        labels[names.TRAFFIC] = names.ROUTED
    annotations = {names.MODEL: command.served_model(launch), names.INPUTS: workload.inputs}
    engine = _engine(workload, [mount for _, mount in volumes])
    optional = {
        "nodeSelector": workload.cluster.node_selector,
        "affinity": _affinity(workload),
        "tolerations": _tolerations(workload),
        "priorityClassName": settings.priority_class_name,
        "imagePullSecrets": [{"name": name} for name in settings.image_pull_secrets],
        "initContainers": turn_taker(workload, engine),
    }
    spec = {
        "automountServiceAccountToken": False,
        # A Service called vllm would otherwise set VLLM_PORT to a tcp:// address.
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": workload.grace_seconds,
        **{name: value for name, value in optional.items() if value},
        "containers": [engine],
        "volumes": [volume for volume, _ in volumes],
    }
    return {
        "metadata": {"labels": labels, "annotations": settings.annotations | annotations},
        "spec": patched(spec, settings.patch.get("spec", {})),
    }


def engine_of(pod: Json) -> Json:
    """The engine's container in a pod or a template, where webhooks may have put others first."""
    return next((each for each in pod["spec"]["containers"] if each["name"] == names.ENGINE), {})


def _engine(workload: Workload, mounts: list[Json]) -> Json:
    launch = workload.launch
    argv = command.serving_argv(
        launch,
        listen="0.0.0.0",
        port=names.ENGINE_PORT,
        drain_seconds=workload.drain_seconds,
        commit=workload.commit,
    )
    words = [literal(word) for word in argv]
    scheme = command.url_scheme(launch)
    health = {"httpGet": {"path": "/health", "port": "http", "scheme": scheme.upper()}}
    attempts = math.ceil(launch.start_seconds / _STARTUP_PERIOD) or 1
    return {
        "name": names.ENGINE,
        "image": workload.image,
        "imagePullPolicy": "IfNotPresent",
        "command": words[: len(launch.command)],
        "args": words[len(launch.command) :],
        "env": _environment(workload),
        "ports": [{"name": "http", "containerPort": names.ENGINE_PORT, "protocol": "TCP"}],
        **_resources(workload),
        "volumeMounts": mounts,
        "startupProbe": {**health, **_timing(_STARTUP_PERIOD, timeout=10, failures=attempts)},
        # A busy engine answers late. It keeps its traffic, and is restarted only after minutes of silence.
        "readinessProbe": {**health, **_timing(5, timeout=15, failures=3)},
        "livenessProbe": liveness_probe(launch),
        "lifecycle": {"preStop": {"exec": {"command": _before_stop(workload, scheme)}}},
        "securityContext": {
            "allowPrivilegeEscalation": False,
            # Model folders on a node seldom belong to the image's user.
            "capabilities": {"drop": ["ALL"], "add": ["DAC_OVERRIDE"]},
        },
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }


def literal(text: str) -> str:
    """Kubelet expands $(NAME), and reads $$ as one dollar."""
    return text.replace("$", "$$")


def _timing(period: int, *, timeout: int, failures: int) -> Json:
    return {"periodSeconds": period, "timeoutSeconds": timeout, "failureThreshold": failures}


def _before_stop(workload: Workload, scheme: str) -> list[str]:
    if command.drains_on_sigterm(workload.launch):
        return ["sleep", str(UNROUTE_SECONDS)]
    timing = {"unroute": UNROUTE_SECONDS, "drain": workload.drain_seconds}
    return ["python3", "-c", _WAIT_UNTIL_IDLE.format(scheme=scheme, port=names.ENGINE_PORT, **timing)]


def _environment(workload: Workload) -> list[Json]:
    plain = cache_variables(SYSTEM_CACHE) | command.serving_env(workload.launch, workload.pool.mirrors)
    values: dict[str, Json] = {name: {"value": literal(value)} for name, value in plain.items()}
    for name, (secret, key) in secret_sources(workload.deployment.name, workload.launch.secrets).items():
        values[name] = {"valueFrom": {"secretKeyRef": {"name": secret, "key": key}}}
    return [{"name": name, **values[name]} for name in sorted(values)]


def _resources(workload: Workload) -> Json:
    settings, resource = workload.settings, workload.offer.resource
    limits = {resource: str(workload.launch.gpus)} if resource else {}
    if settings.memory:
        limits["memory"] = settings.memory
    requests = limits | ({"cpu": str(settings.cpu)} if settings.cpu else {})
    resources = {name: value for name, value in (("requests", requests), ("limits", limits)) if value}
    return {"resources": resources} if resources else {}


def _volumes(workload: Workload) -> list[tuple[Json, Json]]:
    """Each volume with its mount."""
    launch, claim = workload.launch, workload.cluster.weight_cache_claim
    folder = workload.pool.weight_cache or str(SYSTEM_CACHE)
    cache: Json = {"hostPath": {"path": folder, "type": "DirectoryOrCreate"}}
    memory = {"emptyDir": {"medium": "Memory", "sizeLimit": f"{command.shared_memory_mib(launch)}Mi"}}
    volumes: dict[str, tuple[str, Json, Json]] = {
        "/dev/shm": ("shm", memory, {}),
        str(SYSTEM_CACHE): ("cache", {"persistentVolumeClaim": {"claimName": claim}} if claim else cache, {}),
    }
    for index, mount in enumerate(command.all_mounts(launch)):
        source = {"hostPath": {"path": mount.host}}
        volumes[mount.target] = (f"mount-{index}", source, {"readOnly": True} if mount.read_only else {})
    return [
        ({"name": name, **source}, {"name": name, "mountPath": path, **options})
        for path, (name, source, options) in volumes.items()
    ]


def _tolerations(workload: Workload) -> list[Json]:
    vendor = workload.launch.vendor
    own = {"key": f"{vendor}.com/gpu", "operator": "Exists", "effect": "NoSchedule"}
    return [*([] if vendor == "cpu" else [own]), *workload.settings.tolerations]


def _affinity(workload: Workload) -> Json:
    """The GPU type, the placement and the user's own terms must all hold."""
    affinity = workload.settings.affinity
    alternatives = [
        [{"matchExpressions": term} for term in node_terms(workload.pool, workload.offer)],
        [
            {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [host]}]}
            for host in sorted(workload.deployment.placement.hosts)
        ],
        names.dig(affinity, "nodeAffinity", REQUIRED, "nodeSelectorTerms"),
    ]
    if not any(alternatives):
        return affinity
    terms = [
        {
            kind: joined
            for kind in ("matchExpressions", "matchFields")
            if (joined := [requirement for term in choice for requirement in term.get(kind, [])])
        }
        for choice in itertools.product(*filter(None, alternatives))
    ]
    return dict(patched(affinity, {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": terms}}}))
