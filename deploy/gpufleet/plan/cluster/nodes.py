"""What nodes and the pods on them say about maintenance."""

import re
from collections import Counter
from collections.abc import Iterable

from gpufleet.hardware.table import by_name
from gpufleet.host.files import Json
from gpufleet.model.facts import Facts, Gpu, Holder
from gpufleet.plan.cluster import names
from gpufleet.plan.cluster.names import dig, label, name_of
from gpufleet.plan.cluster.offers import GPU_RESOURCE, gpus_of, hardware_of
from gpufleet.plan.cluster.pods import is_finished, node_of
from gpufleet.plan.cluster.scheduling import demands_of
from gpufleet.spec.objects import Pool

# AMD's daemons work out resources and labels once, when they start.
_READS_GPUS_AT_START = re.compile(r"device-plugin|labeller|metrics-exporter|test-runner")
_WHOLE = "amd.com/gpu"


def is_ready(node: Json) -> bool:
    return any(
        (each["type"], each["status"]) == ("Ready", "True")
        for each in dig(node, "status", "conditions") or ()
    )


def is_cordoned(node: Json) -> bool:
    return bool(dig(node, "spec", "unschedulable"))


def is_cordoned_by(pool: str, node: Json) -> bool:
    """The annotation alone could have outlived an uncordon by hand, and someone else's cordon after it."""
    return names.annotation(node, names.CORDONED) == pool and any(
        entry["manager"] == names.FIELD_MANAGER
        and dig(entry, "fieldsV1", "f:spec", "f:unschedulable") is not None
        for entry in dig(node, "metadata", "managedFields") or ()
    )


def serves(pool: Pool, node: Json) -> bool:
    """Whether a node that matches the pool's selector is one of its hosts. A GPU pool tunes no other node."""
    found = hardware_of(pool, node)
    if pool.hardware is None:
        return bool(found or gpus_of(node))
    wanted = by_name(pool.hardware)
    return wanted.vendor == "cpu" or (found is not None and found.name == wanted.name)


def engines_on(pool: str, namespace: str, node: str, pods: Iterable[Json]) -> list[Json]:
    return [
        pod
        for pod in _running_on(node, pods)
        if (label(pod, names.POOL), pod["metadata"]["namespace"]) == (pool, namespace)
        and label(pod, names.TRACK)
    ]


def gpu_pods_on(node: str, pods: Iterable[Json]) -> list[Json]:
    """Whoever's they are. Evicting a daemon is no use, because it comes back on a cordoned node too."""
    return [
        pod
        for pod in _running_on(node, pods)
        if any(map(GPU_RESOURCE.fullmatch, demands_of(pod).needs))
        and controller_of(pod) not in ("DaemonSet", "Node")
    ]


def gpu_daemons_on(node: str, pods: Iterable[Json]) -> list[Json]:
    def is_amds(pod: Json) -> bool:
        words = [full_name(pod), *(container["image"] for container in pod["spec"]["containers"])]
        return bool(re.search(r"amd(?!64)|rocm", " ".join(words)))

    daemons = (pod for pod in _running_on(node, pods) if controller_of(pod) == "DaemonSet")
    return [pod for pod in daemons if _READS_GPUS_AT_START.search(name_of(pod)) and is_amds(pod)]


def has_partition_manager(node: Json, pods: Iterable[Json]) -> bool:
    labelled = any(key.startswith("dcm.amd.com/") for key in dig(node, "metadata", "labels") or ())
    return labelled or any(
        "device-config-manager" in name_of(pod) for pod in _running_on(name_of(node), pods)
    )


def expected_gpus(node: Json, facts: Facts) -> dict[str, int]:
    """What AMD's device plugin should offer for these GPUs, named as it names them on this node."""
    by_mode = any(name.startswith("amd.com/") and name != _WHOLE for name in gpus_of(node))
    expected: Counter[str] = Counter()
    for gpu in (gpu for gpu in facts.gpus if gpu.vendor == "amd" and gpu.devices):
        mode = f"amd.com/{gpu.compute_partition}_{gpu.memory_partition}"
        expected[mode if by_mode and gpu.compute_partition and gpu.memory_partition else _WHOLE] += len(
            gpu.devices
        )
    return dict(expected)


def wrong_offer(node: Json, facts: Facts) -> str | None:
    expected = expected_gpus(node, facts)
    offered = {name: count for name, count in gpus_of(node).items() if name.startswith("amd.com/")}
    if offered == expected:
        return None
    found, wanted = (
        ", ".join(f"{n} {name}" for name, n in each.items()) or "no GPU" for each in (offered, expected)
    )
    return f"the node offers {found}, and its GPUs make {wanted}"


def belongs_to(holder: Holder, pod: Json) -> bool:
    """Kubelet names a pod's control group after its uid; under systemd, with underscores."""
    return str(pod["metadata"]["uid"]) in (holder.cgroup or "").replace("_", "-")


def gpus_held(facts: Facts, pod: Json) -> list[Gpu]:
    return [
        gpu
        for gpu in facts.gpus
        if any(belongs_to(holder, pod) for device in gpu.devices for holder in device.holders)
    ]


def controller_of(pod: Json) -> str | None:
    owners = dig(pod, "metadata", "ownerReferences") or ()
    return next((owner["kind"] for owner in owners if owner.get("controller")), None)


def full_name(pod: Json) -> str:
    return f"{pod['metadata']['namespace']}/{name_of(pod)}"


def _running_on(node: str, pods: Iterable[Json]) -> list[Json]:
    return [pod for pod in pods if node_of(pod) == node and not is_finished(pod)]
