"""Names, labels and annotations. Selectors cannot change, so neither can these."""

from typing import Any

from gpufleet.host.files import Json

FIELD_MANAGER = "gpufleet"
PREFIX = "gpufleet/"

POOL = "gpufleet/pool"
DEPLOYMENT = "gpufleet/deployment"
HARDWARE = "gpufleet/hardware"
TRACK = "gpufleet/track"
REVISION = "gpufleet/revision"
# In the Service's selector and outside the Deployment's: a pod can lose it without being orphaned.
TRAFFIC = "gpufleet/traffic"
ROUTED = "enabled"
HELD_OUT = "held-out"  # while a gate measures the pod
STABLE = "stable"
CANARY = "canary"

MODEL = "gpufleet/model"  # the name under which it is served
INPUTS = "gpufleet/inputs"
OFFER = "gpufleet/nodes"
APPLIED = "gpufleet/applied"
FULL_COUNT = "gpufleet/full-count"  # of a Deployment that has shrunk to make room for its canary
CORDONED = "gpufleet/cordoned-by"

ENGINE = "engine"
ENGINE_PORT = 8000
TURN = "start-turn"  # the sidecar that limits simultaneous starts
NO_GPUS = {"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}  # CUDA images ask for every GPU


def pool_object_name(pool: str) -> str:
    """Of the ConfigMap with the record, and of the Lease."""
    return f"gpufleet-{pool}"


def workload_name(deployment: str, hardware: str, track: str = STABLE) -> str:
    return f"{deployment}-{hardware}" if track == STABLE else f"{deployment}-{hardware}-{track}"


def workload_of(item: Json) -> str:
    """The name of the Deployment behind a pod or a ReplicaSet."""
    return workload_name(*(label(item, key) or "" for key in (DEPLOYMENT, HARDWARE, TRACK)))


def secret_name(deployment: str) -> str:
    return f"{deployment}-secrets"


def common_labels(pool: str, deployment: str) -> dict[str, str]:
    return {
        "app.kubernetes.io/name": "vllm",
        "app.kubernetes.io/instance": deployment,
        "app.kubernetes.io/component": "model-server",
        "app.kubernetes.io/managed-by": FIELD_MANAGER,
        POOL: pool,
        DEPLOYMENT: deployment,
    }


def key_of(item: Json) -> str:
    return f"{item['kind']}/{name_of(item)}"


def name_of(item: Json) -> str:
    return str(item["metadata"]["name"])


def uid_of(item: Json) -> str:
    return str(item["metadata"]["uid"])


def label(item: Json, key: str) -> str | None:
    value: str | None = dig(item, "metadata", "labels", key)
    return value


def annotation(item: Json, key: str) -> str | None:
    value: str | None = dig(item, "metadata", "annotations", key)
    return value


def dig(item: Json | None, *path: str) -> Any:
    """The API server leaves out whatever is empty."""
    value: Any = item
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value
