"""Asks the host code on nodes, through node pods, and cordons nodes."""

import base64
import json
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta
from typing import Any

import msgspec

from gpufleet.host.agent import PROTOCOL_VERSION
from gpufleet.host.files import Json
from gpufleet.model.errors import FleetError
from gpufleet.model.facts import Facts
from gpufleet.model.status import HostReport
from gpufleet.plan.cluster import names, node_pod
from gpufleet.plan.cluster.names import dig, name_of
from gpufleet.plan.cluster.nodes import is_cordoned, is_cordoned_by, is_ready
from gpufleet.plan.cluster.pods import is_finished, judge
from gpufleet.spec.objects import Pool
from gpufleet.targets.archive import PACKAGE, agent_archive
from gpufleet.targets.cluster.client import Client, NotAllowedError
from gpufleet.targets.cluster.errands import errand, watch

AT_ONCE = 16
READ_SECONDS = 120
CHANGE_SECONDS = 25 * 60  # a driver reload and a new initramfs

# The Lease keeps runs apart, so they can all hold the host's own lock under one token.
_TOKEN = "lease"
_ABANDONED = timedelta(minutes=10)


class NoAnswerError(FleetError):
    """The node pod did not run to its end."""


class NodeAgents:
    def __init__(self, client: Client, pool: Pool) -> None:
        self._client, self._pool = client, pool

    def reports(self, nodes: Sequence[Json]) -> list[HostReport]:
        with ThreadPoolExecutor(AT_ONCE) as threads:
            return list(threads.map(self._report, nodes))

    def facts(self, node: str) -> HostReport:
        found = self.read(node, {"op": "facts"})
        return HostReport(host=node, facts=msgspec.convert(found["facts"], Facts), tuning=found["tuning"])

    def read(self, node: str, operation: Json, seconds: int = READ_SECONDS) -> Any:
        return self._ask(node, [[operation]], seconds)[0]

    def change(self, node: str, holder: Json, *operations: Json) -> Any:
        """The result of the first operation."""
        lock = {"op": "lock", "holder": holder}
        return self._ask(node, [[lock, *operations], [{"op": "unlock"}]], CHANGE_SECONDS)[1]

    def sweep(self) -> None:
        """Deletes the node pods that killed runs have left."""
        namespace = node_pod.node_pod_settings(self._pool).namespace
        for pod in self._client.list("Pod", {node_pod.LABEL: self._pool.name}, namespace=namespace):
            age = self._client.server_time - datetime.fromisoformat(pod["metadata"]["creationTimestamp"])
            if is_finished(pod) and age > _ABANDONED:
                self._client.delete(pod)

    def _report(self, node: Json) -> HostReport:
        if not is_ready(node):
            return HostReport(host=name_of(node), error="the node is not ready")
        try:
            return self.facts(name_of(node))
        except NotAllowedError:
            raise
        except FleetError as error:
            return HostReport(host=name_of(node), error=str(error))

    def _ask(self, node: str, batches: list[list[Json]], seconds: int) -> list[Any]:
        """The results of the first batch. Later ones run even if it fails."""
        common = {"version": PROTOCOL_VERSION, "site": node_pod.site_of(self._pool), "token": _TOKEN}
        requests = [common | {"operations": operations} for operations in batches]
        pod = node_pod.node_pod(self._pool, node, PACKAGE, agent_archive(), requests, seconds)
        with errand(self._client, pod) as created:
            self._await(created, seconds)
            namespace = created["metadata"]["namespace"]
            lines = list(
                self._client.log(name_of(created), namespace=namespace, container=node_pod.CONTAINER)
            )
        packed = next((line for line in lines if line.startswith(node_pod.ANSWER)), None)
        if packed is None:
            said = lines[-1] if lines else "nothing"
            raise NoAnswerError(f"its node pod failed, and nodes need Python 3.9 or later; it said: {said}")
        answer = json.loads(zlib.decompress(base64.b64decode(packed.removeprefix(node_pod.ANSWER))))[0]
        if answer["error"]:
            raise FleetError(answer["error"])
        return list(answer["results"])

    def _await(self, created: Json, seconds: int) -> None:
        for pod, passed in watch(self._client, created, seconds):
            judgement = judge(pod)
            if judgement.fault in ("image", "setup") or "could not be started" in judgement.reason:
                raise NoAnswerError(f"its node pod failed: {judgement.reason}")
            if is_finished(pod):
                return
            if passed > READ_SECONDS and dig(pod, "status", "phase") == "Pending":
                break
        raise NoAnswerError("its node pod did not finish in time")


def cordon(client: Client, pool: str, name: str) -> None:
    """A cordon that is already there stays whoever's it is."""
    if not is_cordoned(current_node(client, name)):
        _set_cordon(client, name, pool, True)


def may_cordon(client: Client, name: str) -> bool:
    try:
        client.merge("Node", name, {"spec": {}}, dry_run=True)
    except NotAllowedError:
        return False
    return True


def uncordon(client: Client, pool: str, name: str) -> None:
    if is_cordoned_by(pool, current_node(client, name)):
        _set_cordon(client, name, None, None)


def current_node(client: Client, name: str) -> Json:
    if node := client.get("Node", name):
        return node
    raise FleetError("the node has left the cluster")


def _set_cordon(client: Client, name: str, pool: str | None, unschedulable: bool | None) -> None:
    patch = {"metadata": {"annotations": {names.CORDONED: pool}}, "spec": {"unschedulable": unschedulable}}
    client.merge("Node", name, patch)
