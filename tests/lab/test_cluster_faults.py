"""What goes wrong on a real cluster ends the wait early, names its cause, and harms nothing."""

import json
import signal
import subprocess
import time

import pytest

from gpufleet.model.errors import FleetError, InputError
from gpufleet.model.record import Record
from gpufleet.targets.cluster.client import Client
from gpufleet.targets.cluster.lease import Lock, LockLostError
from gpufleet.targets.cluster.session import Session
from tests.lab.cluster_fleet import Fleet, stream
from tests.lab.rig.system import wait_for


@pytest.fixture
def fleet(cluster, namespace, tmp_path):
    return Fleet(cluster, namespace, tmp_path)


def test_each_way_of_not_starting_fails_its_own_deployment_with_the_cause(fleet, registry):
    """The start timeout is 30 minutes, so only an early end fits into this test."""
    engine = {"image": "localhost/standin:1", "version": "0.32.0"}
    glutton = ["python3", "-c", "print('reading weights', flush=True); weights = b'x' * 2**28"]
    shuns_all = {"labelSelector": {}, "topologyKey": "kubernetes.io/hostname"}
    cases = {
        "flag": ({"args": {"swap-space": 4}, "env": {"STANDIN_REJECT_FLAG": "--swap-space"}}, {}),
        "vram": ({"env": {"STANDIN_FAIL_START": "torch.OutOfMemoryError: HIP out of memory"}}, {}),
        "ram": ({"engine": engine | {"command": glutton}}, {"memory": "64Mi"}),
        "image": ({"engine": {"image": f"{registry.address}/standin:absent"}}, {}),
        "command": ({"engine": engine | {"command": ["absent"]}}, {}),
        "node": (
            {},
            {
                "affinity": {
                    "podAffinity": {
                        "requiredDuringSchedulingIgnoredDuringExecution": [
                            shuns_all | {"topologyKey": "absent"}
                        ]
                    }
                }
            },
        ),
        "class": ({}, {"priorityClassName": "absent"}),
        "volume": (
            {},
            {
                "patch": {
                    "spec": {"volumes": [{"name": "shm", "emptyDir": None, "configMap": {"name": "absent"}}]}
                }
            },
        ),
        "mute": ({"env": {"STANDIN_HANG": 1}, "startTimeout": "20s"}, {}),
    }
    fleet.cluster.set_node({"amd.com/gpu.device-id": "74a1"}, {"amd.com/gpu": 16})
    for name, (profile, pod) in cases.items():
        deployment = {"profile": name, "extends": "chat", "pod": pod}
        fleet.edit(name, profile={"extends": "chat", **profile}, deployment=deployment)
    failures = {
        failure.subject.removeprefix("Deployment/").partition("-")[0]: failure
        for failure in fleet.attempt().failures
    }
    causes = {
        "flag": "exited with status 2: error: unrecognized arguments: --swap-space",
        "vram": "torch.OutOfMemoryError: HIP out of memory",
        "ram": "ran out of memory and was killed at its limit of 64Mi",
        "image": "cannot be pulled",
        "command": "executable file not found",
        "node": "no node can take it",
        "class": "no PriorityClass with name absent",
        "volume": 'configmap "absent" not found',
        "mute": "not ready within the startTimeout of 20 s",
    }
    assert failures.keys() == causes.keys()
    assert {name: each.message for name, each in failures.items() if causes[name] not in each.message} == {}
    assert failures["ram"].log == ("reading weights",)
    status = {each.name: each for each in fleet.status().deployments}
    assert [name for name, each in status.items() if each.revision] == ["chat"]
    assert [status[name].replicas[0].state for name in ("chat", "node", "class")] == ["ready", "down", "down"]


@pytest.mark.slow
def test_a_broken_revision_leaves_the_old_one_serving_and_its_fix_needs_no_more_room(fleet):
    fleet.edit(profile={"args": {"tensor-parallel-size": 4}})
    fleet.apply()
    good = fleet.status().deployments[0].revision
    fleet.edit(profile={"env": {"STANDIN_FAIL_START": "ValueError: no such kernel"}})
    done = fleet.cli("apply", "--yes", check=False)
    assert (done.returncode, "ValueError: no such kernel" in done.stderr) == (1, True)
    assert stream(fleet.service_address(), 1) == "complete"
    assert fleet.status().deployments[0].revision == good
    fleet.edit(profile={"env": {"STANDIN_FAIL_START": None, "FIXED": 1}})
    assert "before stopping old ones" in fleet.plan().steps[0].detail
    fleet.apply()
    assert len(fleet.pods()) == 1


def test_a_pod_that_the_server_refuses_changes_nothing(fleet):
    for patch, said in [({"dnsPolicy": "Sometimes"}, "dnsPolicy"), ({"hostNetwrk": True}, "hostNetwrk")]:
        fleet.edit(deployment={"pod": None})
        fleet.edit(deployment={"pod": {"patch": {"spec": patch}}})
        with pytest.raises(InputError, match=said):
            fleet.apply()
        assert fleet.versions() == {}


def test_a_missing_right_is_named_and_the_cluster_wide_ones_are_optional(fleet):
    fleet.cluster.kubectl("delete", "clusterrolebinding", f"gpufleet-capacity-{fleet.namespace}")
    assert "set hardware in the Pool" in wait_for(lambda: fleet.plan().blockers, "the right to go")[0]
    fleet.edit(pool={"hardware": "mi300x"})
    assert "spare GPUs are unknown" in fleet.plan().warnings[0]
    fleet.apply()
    role = fleet.get("role/gpufleet")
    role["rules"][0]["verbs"].remove("patch")
    fleet.create(role)
    fleet.edit(deployment={"replicas": 2})
    done = fleet.cli("apply", "--yes", check=False)
    assert done.returncode == 1
    assert f"lacks the right to `patch` `deployments` in namespace {fleet.namespace}" in done.stderr


def test_other_peoples_objects_are_refused_by_name_and_never_pruned(fleet):
    fleet.edit(deployment={"replicas": 0})
    fleet.kubectl("create", "service", "clusterip", "chat", "--tcp=80")
    (blocker,) = fleet.plan().blockers
    assert "Service/chat exists and was not made by gpufleet (kubectl-create)" in blocker
    fleet.kubectl("delete", "service/chat")
    fleet.edit("second", deployment={"extends": "chat"})
    fleet.apply()

    copy = fleet.get("deployment/second-mi300x")
    fleet.create(
        copy
        | {"metadata": {key: copy["metadata"][key] for key in ("labels", "annotations")} | {"name": "copy"}}
    )
    fleet.kubectl("delete", "service/second")
    fleet.kubectl("create", "service", "clusterip", "second", "--tcp=80")
    fleet.edit("second", deployment=None)
    assert fleet.steps() == []
    fleet.apply(prune=True)
    left = {
        f"{item['kind']}/{item['metadata']['name']}" for item in fleet.get("deployments,services")["items"]
    }
    assert left == {"Deployment/chat-mi300x", "Deployment/copy", "Service/chat", "Service/second"}


def test_the_lock_names_its_holder_expires_and_stops_a_run_that_lost_it(fleet):
    fleet.edit(deployment={"replicas": 0})
    client = Client(fleet.goal().pool.kubernetes)
    lock = Lock(client, "chat", "first@laptop")
    with lock.held():
        assert fleet.plan().steps
        with pytest.raises(FleetError, match="locked by first@laptop"):
            fleet.apply()
        fleet.kubectl(
            "patch", "lease/gpufleet-chat", "--patch", json.dumps({"spec": {"leaseDurationSeconds": 1}})
        )
        time.sleep(2)
        fleet.apply()
        with pytest.raises(LockLostError):
            Session(client, "chat", lock, Record()).save(Record(drained={"node1": "late"}))


def test_a_plan_that_has_gone_stale_is_not_carried_out(fleet):
    fleet.edit(deployment={"replicas": 0})
    stale = fleet.propose()
    fleet.apply()
    with pytest.raises(FleetError, match="has changed since this plan was made"):
        stale.carry_out(fleet.events)


@pytest.mark.slow
def test_a_killed_apply_is_finished_by_the_next_even_across_an_api_server_restart(fleet):
    fleet.edit(profile={"env": {"STANDIN_LOAD_SECONDS": 8}})
    with subprocess.Popen(fleet.command("apply", "--yes")) as first:
        pods = wait_for(fleet.pod_names, "a pod")
        first.send_signal(signal.SIGKILL)
    assert fleet.status().deployments[0].revision is None
    with subprocess.Popen(fleet.command("apply", "--yes"), stderr=subprocess.PIPE, text=True) as second:
        wait_for(lambda: f"pid {second.pid}," in json.dumps(fleet.get("leases")), "the lock to be taken over")
        time.sleep(1)
        fleet.cluster.stop_api_server()
        fleet.cluster.start_api_server()
        assert second.wait(120) == 0, second.stderr.read()
    assert fleet.pod_names() == pods
    assert fleet.steps() == []
