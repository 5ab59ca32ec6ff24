"""One look at a pool: all that planning needs."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property

from gpufleet.host.files import Json
from gpufleet.model.record import DeploymentRecord, Record
from gpufleet.model.status import HostReport
from gpufleet.plan.cluster import names
from gpufleet.plan.cluster.comparison import owner_of
from gpufleet.plan.cluster.names import label
from gpufleet.plan.cluster.pods import is_finished, is_leaving


@dataclass(frozen=True)
class Snapshot:
    pool: str
    namespace: str
    record: Record = field(default_factory=Record)
    objects: dict[str, Json] = field(default_factory=dict)  # the namespace's, whoever made them, by Kind/name
    autoscalers: dict[str, str] = field(default_factory=dict)  # by the Kind/name that each scales
    pods: tuple[Json, ...] = ()  # the pool's engines
    # None where the user may not list them.
    nodes: tuple[Json, ...] | None = None
    all_pods: tuple[Json, ...] | None = None  # of every namespace
    former_nodes: tuple[Json, ...] = ()  # tuned or drained by the pool, and no longer selected by it
    reports: dict[str, HostReport] = field(default_factory=dict)  # by node, where its settings matter
    hung: dict[str, str] = field(default_factory=dict)  # why, by pod, among those that a controller names

    def recorded(self, deployment: str) -> DeploymentRecord:
        return self.record.deployments.get(deployment, DeploymentRecord())

    def own(self, key: str, deployment: str) -> Json | None:
        live = self.objects.get(key)
        return live if live and owner_of(live) == (self.pool, deployment) else None

    def own_workloads(self, deployment: str) -> list[Json]:
        return self._workloads.get(deployment, [])

    def pods_of(self, deployment: str, hardware: str | None = None) -> list[Json]:
        """Those that run or are meant to."""
        pods = self._pods.get(deployment, [])
        return [pod for pod in pods if hardware in (None, label(pod, names.HARDWARE))]

    @cached_property
    def secrets(self) -> dict[str, Json]:
        return {names.name_of(item): item for item in self.objects.values() if item["kind"] == "Secret"}

    @cached_property
    def _workloads(self) -> dict[str | None, list[Json]]:
        found = defaultdict(list)
        for item in self.objects.values():
            if item["kind"] == "Deployment" and (owner := owner_of(item)) and owner[0] == self.pool:
                found[owner[1]].append(item)
        return found

    @cached_property
    def _pods(self) -> dict[str | None, list[Json]]:
        found = defaultdict(list)
        for pod in self.pods:
            if label(pod, names.TRACK) == names.STABLE and not is_leaving(pod) and not is_finished(pod):
                found[label(pod, names.DEPLOYMENT)].append(pod)
        return found
