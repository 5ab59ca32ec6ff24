"""One deployment on one GPU type: everything from which its pods are made."""

import hashlib
import math
from dataclasses import dataclass, field
from functools import cached_property

import msgspec

from gpufleet.engine.images import image_reference
from gpufleet.model.launch import Launch
from gpufleet.model.record import Pins
from gpufleet.plan.cluster import names
from gpufleet.plan.cluster.offers import Offer
from gpufleet.spec.cluster import KubernetesCluster, PodSettings
from gpufleet.spec.objects import ModelDeployment, Pool
from gpufleet.spec.units import seconds

# Every node's kube-proxy must hear that a pod is going before its engine turns requests away.
UNROUTE_SECONDS = 5
EXIT_SECONDS = 15


@dataclass(frozen=True)
class Workload:
    pool: Pool
    deployment: ModelDeployment
    launch: Launch
    offer: Offer
    pins: Pins = field(default_factory=Pins)
    secrets_stamp: str | None = None  # changes when a secret's value does
    track: str = names.STABLE

    @property
    def name(self) -> str:
        return names.workload_name(self.deployment.name, self.launch.hardware, self.track)

    @property
    def key(self) -> str:
        return f"Deployment/{self.name}"

    @property
    def cluster(self) -> KubernetesCluster:
        return self.pool.kubernetes or KubernetesCluster()

    @cached_property
    def settings(self) -> PodSettings:
        return msgspec.convert(self.launch.pod, PodSettings)

    @property
    def selector(self) -> dict[str, str]:
        return {
            names.DEPLOYMENT: self.deployment.name,
            names.HARDWARE: self.launch.hardware,
            names.TRACK: self.track,
        }

    @property
    def image(self) -> str:
        written = self.launch.image or ""
        return image_reference(written, self.pool.mirrors.registry, self.pins.images.get(written))

    @property
    def commit(self) -> str | None:
        return self.pins.commits.get(self.launch.model) or None

    @property
    def drain_seconds(self) -> int:
        own = self.launch.args.get("shutdown-timeout")
        drain = seconds(self.deployment.rollout.drain_timeout)
        return math.ceil(max(drain, own) if isinstance(own, int | float) else drain)

    @property
    def grace_seconds(self) -> int:
        chosen = self.settings.termination_grace_period_seconds
        return UNROUTE_SECONDS + self.drain_seconds + EXIT_SECONDS if chosen is None else chosen

    @cached_property
    def inputs(self) -> str:
        """Names what users and the cluster put into the pods, and nothing of how gpufleet words it.

        Pods are replaced when this changes, so a later version of gpufleet restarts none by itself.
        """
        given = {
            "revision": self.launch.revision,
            "image": self.image,
            "commit": self.commit,
            "secrets": self.secrets_stamp,
            "start": self.launch.start_seconds,
            "starting": self.deployment.rollout.max_starting_per_host,
            "drain": self.drain_seconds,
            "resource": self.offer.resource,
            "nodeLabels": self.offer.labels,
            "nodeSelector": self.cluster.node_selector,
            "hosts": sorted(self.deployment.placement.hosts),
            "cache": self.cluster.weight_cache_claim or self.pool.weight_cache,
            "hub": self.pool.mirrors.hub_endpoint,
        }
        return digest({name: value for name, value in given.items() if value})


def digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:12]
