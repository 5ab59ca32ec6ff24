"""Judges a pod by what Kubernetes says of it. Whether it generates tokens is for a probe to say."""

from datetime import datetime, timedelta
from typing import Literal, NamedTuple

from gpufleet.host.files import Json
from gpufleet.model.status import ReplicaStatus, State
from gpufleet.plan.cluster import names
from gpufleet.plan.cluster.names import dig, label
from gpufleet.plan.cluster.offers import GPU_RESOURCE
from gpufleet.plan.cluster.template import engine_of

Fault = Literal["unschedulable", "image", "exit", "setup"]

_OVERDUE = timedelta(seconds=20)
_IMAGE_FAULTS = ("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName")
_SETUP_FAULTS = ("CreateContainerConfigError", "CreateContainerError")


class Judgement(NamedTuple):
    state: State
    reason: str = ""
    fault: Fault | None = None
    container: str = names.ENGINE
    log_is_previous: bool = False  # the container has started again since the exit


def judge(pod: Json, known_restarts: int | None = None) -> Judgement:
    """An engine with more than `known_restarts` restarts has failed, even while it loads again."""
    status = pod.get("status", {})
    if is_leaving(pod):
        return Judgement("draining", "finishing its open requests")
    if status.get("phase") == "Failed" and status.get("reason"):
        return Judgement("failed", f"{status['reason']}: {status.get('message', '')}".strip(), "setup")
    if not node_of(pod):
        return _unplaced(pod)
    if _condition(pod, "Ready").get("status") == "True":
        return Judgement("ready")
    for container in (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())):
        if fault := _container_fault(pod, container, known_restarts):
            return fault
    engine = engine_status(pod)
    if engine.get("ready") and all(each["ready"] for each in status["containerStatuses"]):
        # Only the node controller says "not ready" of a pod whose containers all are.
        return Judgement("unknown", f"its node {node_of(pod)} does not report")
    if "running" not in engine.get("state", {}):
        sidecars = status.get("initContainerStatuses", ())
        if any(each["name"] == names.TURN and "running" in each.get("state", {}) for each in sidecars):
            return Judgement("starting", "waiting for its turn to load")
        return Judgement("starting", "fetching its image and volumes")
    again = f", after {restarts(pod)} restart(s)" if restarts(pod) else ""
    return Judgement("starting", f"loading{again}")


def replica_status(pod: Json, judgement: Judgement) -> ReplicaStatus:
    routed = label(pod, names.TRAFFIC) == names.ROUTED and judge(pod).state == "ready"
    return ReplicaStatus(
        name=names.name_of(pod),
        deployment=label(pod, names.DEPLOYMENT) or "",
        host=node_of(pod),
        url=url_in_cluster(pod),
        state=judgement.state,
        reason=judgement.reason,
        revision=label(pod, names.REVISION),
        hardware=label(pod, names.HARDWARE) or "",
        gpus=gpus_in(pod),
        routed=routed,
    )


def url_in_cluster(pod: Json) -> str | None:
    address = dig(pod, "status", "podIP")
    host = f"[{address}]" if address and ":" in address else address
    return f"{scheme_of(pod)}://{host}:{names.ENGINE_PORT}" if host else None


def gpus_in(pod: Json) -> int:
    limits = dig(engine_of(pod), "resources", "limits") or {}
    return sum(int(count) for name, count in limits.items() if GPU_RESOURCE.fullmatch(name))


def scheme_of(pod: Json) -> str:
    return str(dig(engine_of(pod), "startupProbe", "httpGet", "scheme") or "http").lower()


def node_of(pod: Json) -> str | None:
    node: str | None = dig(pod, "spec", "nodeName")
    return node


def is_leaving(pod: Json) -> bool:
    return "deletionTimestamp" in pod["metadata"]


def is_lost(pod: Json, now: datetime) -> bool:
    """A pod on a dead node is never confirmed gone, so nothing waits for it past its grace period."""
    return is_leaving(pod) and now > datetime.fromisoformat(pod["metadata"]["deletionTimestamp"]) + _OVERDUE


def is_finished(pod: Json) -> bool:
    return dig(pod, "status", "phase") in ("Succeeded", "Failed")


def holds_a_place(pod: Json) -> bool:
    """One that is leaving does not: its GPUs are free within its grace period."""
    return bool(node_of(pod)) and not is_leaving(pod) and not is_finished(pod)


def engine_status(pod: Json) -> Json:
    statuses = dig(pod, "status", "containerStatuses") or ()
    return next((each for each in statuses if each["name"] == names.ENGINE), {})


def restarts(pod: Json) -> int:
    return int(engine_status(pod).get("restartCount", 0))


def _condition(pod: Json, kind: str) -> Json:
    return next((each for each in dig(pod, "status", "conditions") or () if each["type"] == kind), {})


def _unplaced(pod: Json) -> Judgement:
    scheduled = _condition(pod, "PodScheduled")
    message = scheduled.get("message", "").partition(" preemption:")[0]
    on_its_way = dig(pod, "status", "nominatedNodeName") or "unbound immediate" in message
    if scheduled.get("reason") == "Unschedulable" and not on_its_way:
        return Judgement("down", f"no node can take it: {message}", "unschedulable")
    return Judgement("starting", "waiting for a node")


def _container_fault(pod: Json, container: Json, known_restarts: int | None) -> Judgement | None:
    name, state = container["name"], container.get("state", {})
    waiting = state.get("waiting", {})
    said = waiting.get("message") or waiting.get("reason")
    if waiting.get("reason") in _IMAGE_FAULTS:
        return Judgement("failed", f"its image cannot be pulled: {said}", "image", name)
    if waiting.get("reason") in _SETUP_FAULTS:
        return Judgement("failed", f"its container cannot be made: {said}", "setup", name)
    is_engine, last = name == names.ENGINE, dig(container, "lastState", "terminated")
    # vLLM exits with 0 when its engine core dies, so no exit of the engine is a good one.
    if (ended := state.get("terminated")) and (is_engine or ended["exitCode"]):
        return Judgement("failed", _exit(pod, name, ended), "exit", name)
    again = is_engine and known_restarts is not None and container["restartCount"] > known_restarts
    if last and (waiting or again):
        return Judgement("failed", _exit(pod, name, last), "exit", name, log_is_previous=not waiting)
    return None


def _exit(pod: Json, container: str, ended: Json) -> str:
    who = "the engine" if container == names.ENGINE else f"container {container}"
    if ended.get("reason") == "OOMKilled":
        limit = dig(engine_of(pod), "resources", "limits", "memory") if container == names.ENGINE else None
        advice = f" at its limit of {limit}; raise pod.memory" if limit else ""
        return f"{who} ran out of memory and was killed{advice}"
    if ended.get("reason") == "StartError":
        return f"{who} could not be started: {ended.get('message', '')}"
    return f"{who} exited with status {ended['exitCode']}"
