"""Tuning and draining the lab's node. Its node pods have no privilege and see a fake root only."""

import contextlib
import json
import shlex
import threading
import zlib
from base64 import b64decode

import pytest

from gpufleet.host import agent
from gpufleet.model.errors import FleetError
from gpufleet.plan.cluster.node_pod import ANSWER, node_pod, site_of
from gpufleet.rollout.driver import open_driver
from gpufleet.spec.cluster import KubernetesCluster
from gpufleet.spec.objects import Pool
from gpufleet.targets.archive import PACKAGE, agent_archive
from gpufleet.targets.cluster.nodes import NodeAgents
from tests import fake_amdgpu as fake
from tests.lab.cluster_fleet import MI300X, QUICK_GATES, Fleet, stream, wrapped
from tests.lab.fake_gpus import fake_root
from tests.lab.rig.system import wait_for
from tests.rollout.cluster.simulation import Killed

CPX = {"computePartition": "cpx", "memoryPartition": "nps4"}


def sleeper(kind, name, **container):
    labels = {"app": name}
    container |= {"name": "main", "image": "localhost/standin:1", "command": ["sleep", "600"]}
    template = {
        "metadata": {"labels": labels},
        "spec": {"containers": [container], "terminationGracePeriodSeconds": 1},
    }
    spec = {"selector": {"matchLabels": labels}, "template": template}
    return {"apiVersion": "apps/v1", "kind": kind, "metadata": {"name": name}, "spec": spec}


@contextlib.contextmanager
def device_plugin(fleet):
    """Like AMD's, it counts the devices when its pod starts, and never again."""
    fleet.create(sleeper("DaemonSet", "amdgpu-device-plugin"))
    stop, starts = threading.Event(), []

    def serve():
        while not stop.wait(1):
            for pod in fleet.get("pods", "--selector=app=amdgpu-device-plugin")["items"]:
                if pod["status"]["phase"] == "Running" and pod["metadata"]["uid"] not in starts:
                    fleet.cluster.set_node(
                        MI300X, {"amd.com/gpu": sum(gpu.partitions for gpu in fleet.gpus.gpus)}
                    )
                    starts.append(pod["metadata"]["uid"])

    thread = threading.Thread(target=serve)
    thread.start()
    try:
        wait_for(lambda: starts, "the device plugin")
        yield starts
    finally:
        stop.set()
        thread.join()


@pytest.fixture
def fleet(cluster, namespace, tmp_path):
    fleet = Fleet(cluster, namespace, tmp_path)
    fleet.grant("rbac-nodes.yaml")
    fleet.gpus = fake.mi300x()
    with fake_root(fleet.gpus) as fleet.root:
        node_pods = {"image": "localhost/standin:1", "root": str(fleet.root)}
        fleet.edit(pool={"hostProfile": "chat", "kubernetes": {"nodePods": node_pods}}, host={})
        yield fleet


def node(fleet, name="node1"):
    return fleet.cluster.get("node", name)


def is_cordoned(fleet, name="node1"):
    return node(fleet, name)["spec"].get("unschedulable", False)


def modes(gpus):
    return {(gpu.compute, gpu.memory) for gpu in gpus.gpus}


@pytest.mark.slow
@pytest.mark.parametrize("small_replicas", [2, "fill"])
def test_a_node_goes_from_one_tp8_replica_to_64_devices_and_back(fleet, small_replicas):
    with device_plugin(fleet) as starts:
        fleet.edit(profile={"args": {"tensor-parallel-size": 8}}, deployment={"replicas": "fill"})
        fleet.apply()
        assert len(fleet.pods()) == 1

        fleet.edit(profile={"args": {"tensor-parallel-size": 1}}, host=CPX)
        assert ("replicas", "1", "64") in [
            (c.field, c.before, c.after) for c in fleet.plan().steps[-1].changes
        ]
        fleet.edit(deployment={"replicas": small_replicas, "rollout": {"maxUnavailable": 1}})
        fleet.apply()
        assert (modes(fleet.gpus), node(fleet)["status"]["allocatable"]["amd.com/gpu"]) == (
            {("CPX", "NPS4")},
            "64",
        )
        assert (len(fleet.pods()), len(starts)) == (64 if small_replicas == "fill" else 2, 2)
        assert not is_cordoned(fleet)
        assert fleet.steps() == []

        fleet.edit(
            profile={"args": {"tensor-parallel-size": 8}},
            deployment={"replicas": "fill"},
            host=dict.fromkeys(CPX),
        )
        fleet.apply()
        assert (modes(fleet.gpus), node(fleet)["status"]["allocatable"]["amd.com/gpu"]) == (
            {("SPX", "NPS1")},
            "8",
        )
        assert [each.gpus for each in fleet.status().deployments[0].replicas] == [8]
        assert not (fleet.root / "var/lib/gpufleet").exists()


@pytest.mark.slow
def test_a_live_setting_is_undone_where_the_gates_fail_it_and_kept_where_they_pass(fleet):
    fleet.edit(deployment={"rollout": {"gates": QUICK_GATES}})
    fleet.apply()
    (pod,) = fleet.pods()
    fleet.events.react = lambda _: fleet.engine(pod, "fault", {"nonsense": not fleet.gpus.numa_balancing})
    fleet.edit(host={"numaBalancing": False})
    assert fleet.steps() == [("gate", "node1"), ("tune", "node1")]
    (failure,) = fleet.attempt().failures
    assert (failure.subject, "the answers gate failed" in failure.message) == ("node1", True)
    assert (fleet.gpus.numa_balancing, fleet.steps(unattended=True)) == (1, [])

    fleet.events.react = lambda _: None
    fleet.apply()
    assert [(each.verdict, each.undone) for each in fleet.status().record.settings] == [
        ("failed", True),
        ("good", False),
    ]
    assert (fleet.gpus.numa_balancing, fleet.steps()) == (0, [])


@pytest.mark.slow
def test_partitions_are_tried_on_a_cordoned_node_and_undone_also_after_a_crash(fleet, tmp_path):
    def kill(text):
        if "canary: created" in text:
            raise Killed

    def follow_partitions(text):
        (tmp_path / "env").write_text(
            f"export STANDIN_NONSENSE={int(modes(fleet.gpus) != {('SPX', 'NPS1')})}"
        )
        if "gate failed" in text:
            seen.append(
                (is_cordoned(fleet), [pod["spec"].get("nodeName") for pod in fleet.pods()].count("node1"))
            )

    seen = []
    fleet.events.react = follow_partitions
    fleet.edit(profile=wrapped(tmp_path, f". {tmp_path}/env"), deployment={"rollout": {"gates": QUICK_GATES}})
    with device_plugin(fleet):
        fleet.apply()
        fleet.edit(host=CPX)
        fleet.events.react = kill
        with pytest.raises(Killed):
            fleet.apply()
        assert (modes(fleet.gpus), is_cordoned(fleet)) == ({("CPX", "NPS4")}, True)

        fleet.events.react = follow_partitions
        outcome = fleet.attempt()
        assert (["are rejected" in each.message for each in outcome.failures], seen) == ([True], [(True, 1)])
        assert (modes(fleet.gpus), is_cordoned(fleet)) == ({("SPX", "NPS1")}, False)
        wait_for(lambda: stream(fleet.service_address(), 1) == "complete", "the Service", 10)
        assert fleet.steps(unattended=True) == []


@pytest.mark.slow
def test_a_controller_restarts_only_the_pods_that_it_names_and_quarantines_by_node(fleet):
    fleet.edit(pool={"hostProfile": None}, deployment={"replicas": 2})
    fleet.apply()
    sick, well = sorted(fleet.pod_names())
    fleet.engine(fleet.get(f"pod/{sick}"), "fault", {"hang": True})
    assert fleet.steps(unattended=True, restartable=frozenset()) == []
    fleet.apply(unattended=True, restartable=frozenset([sick, well]))
    assert (fleet.pod_names() & {sick, well}, len(fleet.pods())) == ({well}, 2)

    fleet.edit(deployment={"replicas": 1})
    fleet.apply(unattended=True, quarantine=frozenset([well]))
    assert (is_cordoned(fleet), fleet.status().drained["node1"].startswith("quarantined")) == (True, True)
    assert well not in fleet.pod_names()


def test_a_node_that_still_offers_8_has_not_converged_and_stays_drained(fleet):
    fleet.edit(deployment=None, host=CPX, pool={"kubernetes": {"nodePods": {"pluginTimeout": "2s"}}})
    (failure,) = fleet.attempt().failures
    assert "the node offers 8 amd.com/gpu, and its GPUs make 64 amd.com/gpu" in failure.message
    assert is_cordoned(fleet)
    assert fleet.steps() == []
    assert fleet.status().drained["node1"].startswith("tuning failed")

    with device_plugin(fleet):
        fleet.apply(undrain="node1")
        assert not is_cordoned(fleet)
        fleet.cluster.set_node(MI300X, {"amd.com/gpu": 8})
        (step,) = fleet.plan().steps
        assert step.detail.startswith("restarts its device plugin")


def test_the_first_node_that_fails_stops_the_rest(fleet, monkeypatch):
    """The second node has no kubelet, so its host code runs in this process."""
    second, ask = fake.mi300x(), NodeAgents._ask
    fleet.cluster.add_fake_node("node2", MI300X, {"amd.com/gpu": 8})
    fleet.edit(deployment=None, host=CPX)
    fleet.gpus.broken["modprobe -r"] = "modprobe: FATAL: Module amdgpu is in use."
    with fake_root(second) as root:

        def ask_here(self, name, batches, seconds):
            if name == "node1":
                return ask(self, name, batches, seconds)
            site = site_of(fleet.goal().pool) | {"root": str(root), "state": f"{root}/var/lib/gpufleet"}
            return agent.handle({"version": 1, "site": site, "operations": batches[0]}, {}, b"")["results"]

        monkeypatch.setattr(NodeAgents, "_ask", ask_here)
        assert fleet.steps() == [("tune", "node1"), ("tune", "node2")]
        (failure,) = fleet.attempt().failures
        assert (failure.subject, "Module amdgpu is in use" in failure.message) == ("node1", True)
        assert "node2 is not tuned while node1 is drained" in fleet.plan().decisions[0]
    assert (is_cordoned(fleet), is_cordoned(fleet, "node2"), second.writes) == (True, False, [])


@pytest.mark.slow
def test_settings_last_need_consent_to_reboot_and_are_given_back(fleet):
    fleet.edit(
        deployment=None, host={"numaBalancing": False, "powerCapWatts": 600, "kernelArgs": ["iommu=pt"]}
    )
    boots = fleet.gpus.boots
    assert "node1 needs a reboot" in fleet.apply().decisions[0]
    assert (fleet.gpus.numa_balancing, fleet.gpus.boots) == (0, boots)
    assert "Before=kubelet.service" in (fleet.root / "etc/systemd/system/gpufleet-tuning.service").read_text()

    fleet.cluster.kubectl("cordon", "node1")
    fleet.edit(host={"reboot": "ifNeeded"})
    assert fleet.apply().decisions == ()
    assert (fleet.gpus.boots, is_cordoned(fleet)) == (boots + 1, True)
    (report,) = json.loads(fleet.cli("facts", "-o", "json").stdout)
    assert (report["host"], {gpu["powerCapWatts"] for gpu in report["gpus"]}) == ("node1", {600})

    fleet.destroy()
    assert fleet.gpus.numa_balancing == 1
    assert not (fleet.root / "etc/systemd/system/gpufleet-tuning.service").exists()
    assert fleet.versions() == {}


@pytest.mark.slow
def test_partitions_yield_to_a_budget_a_stranger_and_the_config_manager(fleet):
    fleet.edit(
        deployment=None, host=CPX | {"powerCapWatts": 600}, pool={"kubernetes": {"evictionTimeout": "2s"}}
    )
    fleet.create(sleeper("Deployment", "training", resources={"limits": {"amd.com/gpu": 1}}))
    fleet.kubectl("create", "poddisruptionbudget", "keep", "--selector=app=training", "--min-available=1")
    fleet.kubectl("rollout", "status", "deployment/training")
    (failure,) = fleet.attempt().failures
    assert "The disruption budget keep needs 1 healthy pods" in failure.message
    assert (is_cordoned(fleet), fleet.gpus.writes) == (False, [])

    fleet.gpus.hold(4242, "python", fleet.gpus.gpus[0].pci)
    with pytest.raises(FleetError, match=r"python \(pid 4242\) uses the GPUs"):
        fleet.apply()

    fleet.create(sleeper("DaemonSet", "gpu-device-config-manager"))
    fleet.kubectl("rollout", "status", "daemonset/gpu-device-config-manager")
    proposal = fleet.propose()
    assert "left to AMD's device-config-manager" in proposal.plan.warnings[0]
    assert proposal.carry_out(fleet.events).failures == ()
    assert {path.rpartition("/")[2] for path, _ in fleet.gpus.writes} == {"power1_cap"}


@pytest.mark.slow
def test_power_counts_the_gpus_that_a_replica_holds(fleet):
    fleet.apply()
    driver, (pod,) = open_driver(fleet.goal().pool), fleet.pods()
    cgroup = f"/kubepods.slice/kubepods-pod{pod['metadata']['uid'].replace('-', '_')}.slice"
    fleet.gpus.hold(77, "VLLM::Worker", *(gpu.pci for gpu in fleet.gpus.gpus[:2]), cgroup=cgroup)
    draws = {gpu.pci: gpu.power_watts for gpu in driver.facts()[0].facts.gpus}
    expected = sum(draws[gpu.pci] for gpu in fleet.gpus.gpus[:2])
    assert driver.power(fleet.status().deployments[0].replicas, 0.5) == pytest.approx(expected)


@pytest.mark.slow
def test_a_drain_moves_replicas_off_a_dead_node_and_rolls_nothing_out(fleet):
    fleet.edit(pool={"hostProfile": None}, profile={"startTimeout": "20s"})
    fleet.apply()
    revision = fleet.status().deployments[0].revision
    fleet.cluster.add_fake_node("node2", MI300X, {"amd.com/gpu": 8})
    fleet.cluster.kubectl("cordon", "node1")
    fleet.kubectl("delete", "pods", "--all", "--grace-period=0", "--force")
    wait_for(lambda: [pod["spec"].get("nodeName") for pod in fleet.pods()] == ["node2"], "a pod on node2")
    fleet.cluster.kubectl("uncordon", "node1")
    dead = {"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}}
    fleet.cluster.kubectl("patch", "node/node2", "--subresource=status", "--patch", json.dumps(dead))

    fleet.edit(profile={"env": {"EDITED": 1}})
    assert 'did you mean "node2"' in fleet.plan(drain="nod2").blockers[0]
    fleet.apply(drain="node2")
    serving = [each for each in fleet.status().deployments[0].replicas if each.state == "ready"]
    assert [(each.host, each.revision) for each in serving] == [("node1", revision)]
    assert is_cordoned(fleet, "node2")
    fleet.edit(profile={"env": None})
    fleet.apply(undrain="node2")
    assert not is_cordoned(fleet, "node2")


@pytest.mark.slow
def test_a_lone_replica_does_not_block_a_drain_and_someone_elses_cordon_stays(fleet):
    fleet.edit(pool={"hostProfile": None})
    fleet.apply()
    fleet.cluster.kubectl("cordon", "node1")
    assert "lack room" in fleet.plan(drain="node1").warnings[0]
    fleet.apply(drain="node1")
    assert [each.state for each in fleet.status().deployments[0].replicas] == ["down"]
    fleet.edit(deployment={"replicas": 0})
    assert "someone else cordoned it" in fleet.plan(undrain="node1").warnings[0]
    fleet.apply(undrain="node1")
    assert (is_cordoned(fleet), fleet.status().drained) == (True, {})


@pytest.mark.slow
def test_the_privileged_pods_command_reads_a_systemd_host(start_hosts):
    """The lab runs no privileged pod, so its command and environment are tried on a sealed host."""
    (host,) = start_hosts(1)
    pool = Pool(name="chat", kubernetes=KubernetesCluster())
    request = {"version": 1, "site": site_of(pool), "operations": [{"op": "facts"}]}
    (container,) = node_pod(pool, "n1", PACKAGE, agent_archive(), [request], 60)["spec"]["containers"]
    exports = [f"export {each['name']}={each['value']}" for each in container["env"]]
    host.put("/root/pod.sh", "\n".join([*exports, shlex.join(container["command"])]))
    packed = host.run("sh /root/pod.sh").stdout.removeprefix(ANSWER)
    (answer,) = json.loads(zlib.decompress(b64decode(packed)))
    assert answer["results"][0]["facts"]["bootId"] == host.boot_id()
    assert host.run("ls /var/lib/gpufleet", check=False).returncode != 0
