"""Moves running pods into and out of the Service, and from one ReplicaSet to another."""

from http import HTTPStatus

from gpufleet.host.files import Json
from gpufleet.plan.cluster import names
from gpufleet.plan.cluster.names import name_of
from gpufleet.targets.cluster.client import Client, ignoring

_DELETION_COST = "controller.kubernetes.io/pod-deletion-cost"


def hold_out(client: Client, pod: Json) -> None:
    """It gets no new connection, and is the first to go if its Deployment shrinks."""
    _change(client, pod, labels={names.TRAFFIC: names.HELD_OUT}, annotations={_DELETION_COST: "-1000000"})


def route(client: Client, pod: Json) -> None:
    _change(client, pod, labels={names.TRAFFIC: names.ROUTED}, annotations={_DELETION_COST: None})


def hand_over(client: Client, pod: Json, replica_set: Json) -> None:
    """Labels and owner change in one write, so the pod is never an orphan."""
    owner = {"apiVersion": "apps/v1", "kind": "ReplicaSet", "controller": True}
    owner |= {key: replica_set["metadata"][key] for key in ("name", "uid")}
    _change(
        client, pod, labels=replica_set["spec"]["template"]["metadata"]["labels"], ownerReferences=[owner]
    )


def _change(client: Client, pod: Json, **metadata: object) -> None:
    with ignoring(HTTPStatus.NOT_FOUND):
        client.merge("Pod", name_of(pod), {"metadata": metadata})
