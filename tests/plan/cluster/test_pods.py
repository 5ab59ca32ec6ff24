import pytest

from gpufleet.model.facts import Device, Facts, Gpu
from gpufleet.plan.cluster import nodes
from gpufleet.plan.cluster.node_pod import node_pod
from gpufleet.plan.cluster.pods import judge
from gpufleet.plan.cluster.pulling import pulled_digest
from tests.plan.cluster.world import goal, node, pod

TEMPLATE = {"spec": {"containers": [{"name": "engine", "image": "example.com:5000/vllm:1"}]}}
EXITED = {"terminated": {"exitCode": 0}}


def with_engine(**status):
    engine = {"name": "engine", "ready": False, "restartCount": 0, "state": {"running": {}}} | status
    return pod(TEMPLATE, "n1", {"phase": "Running", "containerStatuses": [engine]})


def test_an_exit_with_status_0_is_a_failure():
    assert judge(with_engine(state=EXITED))[:3] == ("failed", "the engine exited with status 0", "exit")


def test_restarts_fail_a_rollout_only_if_they_are_new():
    loading_again = with_engine(restartCount=3, lastState=EXITED)
    assert judge(loading_again, known_restarts=3).state == judge(loading_again).state == "starting"
    assert judge(loading_again, known_restarts=0)[::4] == ("failed", True)


def test_a_pod_on_a_silent_node_is_unknown():
    assert judge(with_engine(ready=True)).state == "unknown"


@pytest.mark.parametrize(("extra", "state"), [({}, "down"), ({"nominatedNodeName": "n1"}, "starting")])
def test_an_unschedulable_pod_is_down_unless_room_is_being_made(extra, state):
    condition = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": "0/1"}
    assert judge(pod(TEMPLATE, None, {"conditions": [condition], **extra})).state == state


@pytest.mark.parametrize(
    ("identity", "digest"),
    [
        ("", None),
        ("example.com:5000/vllm@sha256:ab", "sha256:ab"),
        ("docker-pullable://example.com:5000/vllm@sha256:ab", "sha256:ab"),
        ("sha256:cd", ""),
        ("docker.io/library/import-2026@sha256:ab", ""),
    ],
)
def test_only_a_digest_that_the_registry_knows_is_a_pin(identity, digest):
    assert pulled_digest(with_engine(imageID=identity)) == digest


@pytest.mark.parametrize(
    ("resource", "offered", "agrees"),
    [
        ("amd.com/gpu", 8, False),
        ("amd.com/gpu", 64, True),
        ("amd.com/spx_nps1", 64, False),
        ("amd.com/cpx_nps4", 64, True),
    ],
)
def test_a_node_must_offer_what_its_partitions_make(resource, offered, agrees):
    devices = tuple(Device(partition=index) for index in range(8))
    gpu = Gpu(pci="", vendor="amd", compute_partition="cpx", memory_partition="nps4", devices=devices)
    assert (
        nodes.wrong_offer(node("n1", gpus=offered, resource=resource), Facts(gpus=(gpu,) * 8)) is None
    ) == agrees


@pytest.mark.parametrize(
    ("name", "image", "restarted"),
    [
        ("amdgpu-labeller-daemonset-x", "mirror/labeller", True),
        ("default-device-plugin-x", "rocm/k8s-device-plugin", True),
        ("kube-sriov-device-plugin-amd64-x", "sriov", False),
        ("amdgpu-driver-x", "rocm/driver", False),
    ],
)
def test_only_amds_own_daemons_are_restarted(name, image, restarted):
    daemon = pod({"spec": {"containers": [{"name": "main", "image": image}]}}, "n1")
    daemon["metadata"] |= {"name": name, "ownerReferences": [{"kind": "DaemonSet", "controller": True}]}
    assert bool(nodes.gpu_daemons_on("n1", [daemon])) == restarted


def test_a_node_pod_is_privileged_only_on_a_real_root_and_splits_a_large_archive():
    real, rehearsal = (
        node_pod(
            goal(pool={"kubernetes": {"nodePods": {"root": root}}}).pool,
            "n1",
            "agent",
            bytes(200_000),
            [],
            60,
        )["spec"]
        for root in (None, "/fake")
    )
    assert (real["hostPID"], real["containers"][0]["securityContext"]) == (True, {"privileged": True})
    assert not {"hostPID", "hostNetwork", "securityContext"} & {*rehearsal, *rehearsal["containers"][0]}
    assert max(len(each["value"]) for each in real["containers"][0]["env"]) < 128 * 1024
