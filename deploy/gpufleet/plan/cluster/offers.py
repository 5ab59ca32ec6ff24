"""Which GPU types a pool's nodes offer, read from the labels of the vendors' node labellers."""

import re
from collections.abc import Iterable, Sequence

import msgspec
from msgspec.structs import replace

from gpufleet.hardware.table import Hardware, by_name, identify
from gpufleet.host.files import Json
from gpufleet.model.base import Value
from gpufleet.model.facts import Gpu
from gpufleet.plan.cluster import names
from gpufleet.plan.cluster.names import dig, label
from gpufleet.spec.objects import Pool

GPU_RESOURCE = re.compile(r"amd\.com/(gpu|\wpx_nps\d)|nvidia\.com/(gpu|gpu\.shared|mig-.+)")

_AMD_DEVICE = "amd.com/gpu.device-id"
_AMD_PRODUCT = "amd.com/gpu.product-name"
_NVIDIA_PRODUCT = "nvidia.com/gpu.product"
_TYPE_LABELS = {"amd": (_AMD_DEVICE, _AMD_PRODUCT), "nvidia": (_NVIDIA_PRODUCT,)}
# Affinity has no patterns, and an offline render sees no node. Other spellings are learnt from the nodes.
_NVIDIA_PRODUCTS = {
    "a100-40gb": ("NVIDIA-A100-PCIE-40GB", "NVIDIA-A100-SXM4-40GB"),
    "a100": ("NVIDIA-A100-80GB-PCIe", "NVIDIA-A100-SXM4-80GB"),
    "l40s": ("NVIDIA-L40S",),
    "h100": ("NVIDIA-H100-80GB-HBM3", "NVIDIA-H100-NVL", "NVIDIA-H100-PCIe"),
    "h200": ("NVIDIA-H200", "NVIDIA-H200-NVL"),
    "b200": ("NVIDIA-B200",),
}


class Offer(Value, frozen=True, kw_only=True):
    """How a pod asks for one GPU type. Its Deployment keeps a copy, for the time when no node tells."""

    version: int = 1
    hardware: Hardware
    resource: str | None = None
    labels: dict[str, tuple[str, ...]] = {}  # a node is of this type if it has any of these values


def catalogue_offer(pool: Pool, hardware: Hardware) -> Offer:
    """The offer as far as it is known without a cluster."""
    if hardware.vendor == "cpu":
        return Offer(hardware=hardware)
    if hardware.vendor == "amd":
        key, values = _AMD_DEVICE, hardware.device_ids
    else:
        key, values = _NVIDIA_PRODUCT, _NVIDIA_PRODUCTS.get(hardware.name, ())
    return Offer(
        hardware=hardware,
        resource=_chosen_resource(pool, hardware) or f"{hardware.vendor}.com/gpu",
        labels={key: tuple(sorted(values))} if values else {},
    )


def find_offers(pool: Pool, nodes: Sequence[Json], deployed: Iterable[Json] = ()) -> dict[str, Offer]:
    """By hardware name: the types of the nodes, and those that some Deployments already use."""
    earlier = [
        msgspec.json.decode(text, type=Offer)
        for item in deployed
        if (text := names.annotation(item, names.OFFER))
    ]
    offers = {offer.hardware.name: offer for offer in earlier}
    typed = [(hardware, node) for node in nodes if (hardware := hardware_of(pool, node))]
    kinds = {hardware.name: hardware for hardware, _ in typed}
    if pool.hardware:
        kinds = {by_name(pool.hardware).name: by_name(pool.hardware)}
        offers = {name: offer for name, offer in offers.items() if name in kinds}
    for name, hardware in kinds.items():
        own = [node for found, node in typed if found.name == name]
        offers[name] = _learn(pool, offers.get(name) or catalogue_offer(pool, hardware), own)
    return dict(sorted(offers.items()))


def hardware_of(pool: Pool, node: Json) -> Hardware | None:
    """A node with GPUs and no labels is taken to be what the Pool says."""
    device, product = label(node, _AMD_DEVICE), label(node, _AMD_PRODUCT)
    if device or product:
        return identify(Gpu(pci="", vendor="amd", device_id=device, product=product))
    if product := label(node, _NVIDIA_PRODUCT):
        major, minor = (label(node, f"nvidia.com/gpu.compute.{part}") for part in ("major", "minor"))
        arch = f"sm_{major}{minor}" if major and minor else None
        return identify(Gpu(pci="", vendor="nvidia", product=product, arch=arch))
    named = by_name(pool.hardware) if pool.hardware else None
    return named if named and any(name.startswith(named.vendor) for name in gpus_of(node)) else None


def gpus_of(node: Json) -> dict[str, int]:
    """What the node's device plugin offers, by resource."""
    allocatable = dig(node, "status", "allocatable") or {}
    return {
        name: int(count)
        for name, count in allocatable.items()
        if GPU_RESOURCE.fullmatch(name) and count != "0"
    }


def node_terms(pool: Pool, offer: Offer) -> list[list[Json]]:
    """Lists of requirements, of which a node of this type meets at least one."""
    terms: list[list[Json]] = [
        [{"key": key, "operator": "In", "values": list(values)}]
        for key, values in sorted(offer.labels.items())
    ]
    if pool.hardware and offer.hardware.vendor != "cpu":
        terms.append(
            [{"key": key, "operator": "DoesNotExist"} for key in _TYPE_LABELS[offer.hardware.vendor]]
        )
    return terms


def _learn(pool: Pool, offer: Offer, nodes: list[Json]) -> Offer:
    if offer.hardware.vendor == "cpu":
        return offer
    labels = dict(offer.labels)
    offered: dict[str, int] = {}
    for node in nodes:
        offered |= gpus_of(node)
        for key in _TYPE_LABELS[offer.hardware.vendor]:
            if value := label(node, key):
                labels[key] = tuple(sorted({*labels.get(key, ()), value}))
                break
    resource = offer.resource
    if offered and resource not in offered:
        resource = min(sorted(offered), key=offered.__getitem__)  # the fewest devices are the largest
    return replace(offer, labels=labels, resource=_chosen_resource(pool, offer.hardware) or resource)


def _chosen_resource(pool: Pool, hardware: Hardware) -> str | None:
    chosen = pool.kubernetes.gpu_resource if pool.kubernetes else None
    return chosen if chosen and chosen.startswith(hardware.vendor) else None
