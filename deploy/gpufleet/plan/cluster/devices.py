"""The memory of the devices that a cluster's pods will be given."""

import re
from collections.abc import Sequence

from msgspec.structs import replace

from gpufleet.hardware.table import Hardware
from gpufleet.host.files import Json
from gpufleet.plan.cluster.names import label
from gpufleet.plan.cluster.offers import Offer, hardware_of
from gpufleet.plan.cluster.planner import ClusterPlan
from gpufleet.plan.cluster.snapshot import Snapshot
from gpufleet.plan.devices import by_resource, partitioned, wanted_mode
from gpufleet.plan.goal import Goal


def on_cluster(goal: Goal, snapshot: Snapshot, planned: ClusterPlan) -> dict[str, dict[str, Hardware]]:
    """By deployment and name, the types of GPU that get replicas."""
    is_tuning = any(step.action == "tune" for step in planned.plan.steps)
    nodes = () if is_tuning else snapshot.nodes or ()  # whose labels would tell of the past
    return {
        each.name: {
            share.workload.launch.hardware: _on_nodes(goal, nodes, share.workload.offer)
            for share in each.shares
            if share.count
        }
        for each in planned.objects.deployments
    }


def _on_nodes(goal: Goal, nodes: Sequence[Json], offer: Offer) -> Hardware:
    """A pod can land on any node of its type, so only the roomiest makes a refusal certain."""
    hardware = offer.hardware
    settled = partitioned(hardware, wanted_mode(hardware, goal.host_profile))
    own = (node for node in nodes if (kind := hardware_of(goal.pool, node)) and kind.name == hardware.name)
    labelled = max(
        (_by_labels(hardware, node) for node in own), key=lambda each: each.vram_mib or 0, default=hardware
    )
    return settled or by_resource(hardware, offer.resource) or labelled


def _by_labels(hardware: Hardware, node: Json) -> Hardware:
    if mebibytes := re.fullmatch(r"[1-9]\d*", label(node, "nvidia.com/gpu.memory") or ""):
        return replace(hardware, vram_mib=int(mebibytes[0]))
    mode = (label(node, "amd.com/gpu.compute-memory-partition") or "").partition("_")[0]
    gibibytes = re.fullmatch(r"([1-9]\d*)G", label(node, "amd.com/gpu.vram") or "")
    labelled = replace(hardware, vram_mib=1024 * int(gibibytes[1])) if gibibytes else hardware
    return partitioned(hardware, mode) or labelled
