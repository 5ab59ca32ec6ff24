"""The fields that only Kubernetes pools use. schemas/kubernetes.json describes each."""

from typing import Any

from gpufleet.model.base import Value


class NodePods(Value, frozen=True, kw_only=True):
    image: str = "busybox:1.36"
    namespace: str | None = None
    root: str | None = None
    plugin_timeout: str = "5m"


class KubernetesCluster(Value, frozen=True, kw_only=True):
    kubeconfig: str | None = None
    context: str | None = None
    namespace: str | None = None
    node_selector: dict[str, str] = {}
    gpu_resource: str | None = None
    weight_cache_claim: str | None = None
    nodes_on_demand: bool = False
    eviction_timeout: str = "30m"
    node_pods: NodePods | None = None


class PodSettings(Value, frozen=True, kw_only=True):
    """A typed view of a deployment's `pod`, which is kept as written because it counts in the revision."""

    cpu: int | float | str | None = None
    memory: str | None = None
    tolerations: tuple[dict[str, Any], ...] = ()
    affinity: dict[str, Any] = {}
    image_pull_secrets: tuple[str, ...] = ()
    priority_class_name: str | None = None
    termination_grace_period_seconds: int | None = None
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    patch: dict[str, Any] = {}
