"""Goals and snapshots for the pure tests. What the API server really does is for tests/lab to show."""

import itertools

import msgspec

from gpufleet.hardware.table import by_name
from gpufleet.model.record import DeploymentRecord, Record
from gpufleet.plan.cluster.comparison import stamped
from gpufleet.plan.cluster.names import key_of
from gpufleet.plan.cluster.patch import patched
from gpufleet.plan.cluster.planner import plan_cluster
from gpufleet.plan.cluster.render import render_objects
from gpufleet.plan.cluster.snapshot import Snapshot
from gpufleet.plan.goal import Goal
from gpufleet.plan.history import begin_rollout, finish_rollout

AMD = {"mi300x": "74a1", "mi355x": "75a3"}
_uids = itertools.count()


def wanted(name="chat", tp=1, profile=None, **deployment):
    base = {"name": name, "model": "org/model", "engine": {"image": "vllm/vllm-openai-rocm:v0.27.1"}}
    return {
        "profile": patched(base | {"args": {"tensor-parallel-size": tp}}, profile or {}),
        "deployment": {"name": name, "profile": name, "pool": "pool", **deployment},
    }


def goal(*deployments, pool=None, **options):
    fields = {
        "pool": patched({"name": "pool", "kubernetes": {}}, pool or {}),
        "deployments": deployments,
        "declared": [each["deployment"]["name"] for each in deployments],
    }
    return msgspec.convert(fields | options, Goal)


def rendered(deployment, hardware="mi300x", pool=None):
    return {item["kind"]: item for item in render_objects(goal(deployment, pool=pool), [by_name(hardware)])}


def node(name, hardware="mi300x", gpus=8, resource="amd.com/gpu", labels=None, **spec):
    labels = {"amd.com/gpu.device-id": AMD[hardware]} if labels is None else labels
    status = {"allocatable": {"cpu": "64", "memory": "1Ti", "pods": "110", resource: str(gpus)}}
    return {"kind": "Node", "metadata": {"name": name, "labels": labels}, "spec": spec, "status": status}


def pod(template, node_name, status=None):
    uid = f"uid-{next(_uids)}"
    metadata = template.get("metadata", {}) | {"name": uid, "uid": uid, "namespace": "llm"}
    ready = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
    return {
        "kind": "Pod",
        "metadata": metadata,
        "spec": template["spec"] | {"nodeName": node_name},
        "status": status or ready,
    }


def stranger(node_name, gpus):
    container = {"name": "train", "image": "train", "resources": {"limits": {"amd.com/gpu": str(gpus)}}}
    return pod({"spec": {"containers": [container]}}, node_name)


def snapshot(nodes, others=(), **fields):
    return Snapshot("pool", "llm", nodes=tuple(nodes), all_pods=(*others, *fields.get("pods", ())), **fields)


def plan(wish, found):
    return plan_cluster(wish, found, {})


def counts(planned):
    return {share.workload.name: share.count for each in planned.objects.deployments for share in each.shares}


def deployed(wish, nodes, others=(), later_nodes=None):
    """The snapshot after the goal has been applied to empty nodes, with pods on the first that have room."""
    planned = plan(wish, snapshot(nodes, others))
    assert planned.plan.blockers == ()
    objects, pods, records = {}, [], {}
    for each in planned.objects.deployments:
        objects |= {key_of(write.body): stored(write.body) for write in each.writes}
        begun = begin_rollout(
            DeploymentRecord(objects=tuple(each.keys)),
            each.launches,
            by="test",
            now="now",
            replicas=each.counts,
        )
        records[each.name] = finish_rollout(begun, "good")
        for share in each.shares:
            for _ in range(share.count):
                home = next(one for one in nodes if _has_room(one, share, [*pods, *others]))
                pods.append(pod(objects[share.workload.key]["spec"]["template"], home["metadata"]["name"]))
    record = Record(number=1, deployments=records)
    return snapshot(
        nodes if later_nodes is None else later_nodes,
        others,
        objects=objects,
        pods=tuple(pods),
        record=record,
    )


def _has_room(home, share, pods):
    resource = share.workload.offer.resource
    here = (each for each in pods if each["spec"]["nodeName"] == home["metadata"]["name"])
    used = sum(int(each["spec"]["containers"][0]["resources"]["limits"][resource]) for each in here)
    return share.demands.admits(home) and used + share.workload.launch.gpus <= int(
        home["status"]["allocatable"][resource]
    )


def with_manager(item):
    """As server-side apply stores it."""

    def fields(value):
        return {f"f:{name}": fields(each) for name, each in value.items()} if isinstance(value, dict) else {}

    entry = {"manager": "gpufleet", "operation": "Apply", "fieldsV1": fields(item)}
    return patched(item, {"metadata": {"managedFields": [entry], "generation": 1}})


def stored(body):
    live = with_manager(stamped(body, with_manager(body)))
    replicas = live["spec"].setdefault("replicas", 1) if live["kind"] == "Deployment" else None
    return live | {
        "status": {
            "observedGeneration": 1,
            **dict.fromkeys(("replicas", "updatedReplicas", "readyReplicas"), replicas),
        }
    }
