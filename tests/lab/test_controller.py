"""The shipped installs of the controller: as pods with a Lease, and as a systemd unit over SSH."""

import compileall
import json
import re
import shutil
import sysconfig
from importlib import resources
from pathlib import Path

import psutil
import pytest

from tests.controlling import Controller
from tests.documents import deployment, document, profile
from tests.lab.cluster_fleet import Fleet, rbac
from tests.lab.host_fleet import rack, with_standin
from tests.running import eventually

QUICK = ["--interval=3s", "--timeout=5s", "--restart-after=3s", "--offline"]
UNGATED = {"drainTimeout": "1s", "gates": {"answers": False}}
LIBRARIES = sysconfig.get_path("purelib")


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    """A folder with gpufleet laid out as in its wheel. The lab has no network to build the image with."""
    folder = tmp_path_factory.mktemp("package")
    for name in ("gpufleet", "gpufleet.schemas", "gpufleet.manifests", "gpufleet.roles"):
        shutil.copytree(str(resources.files(name)), folder / name.replace(".", "/"))
    compileall.compile_dir(folder, quiet=1)
    folder.chmod(0o755)
    return folder


def install(fleet, package):
    workload, service = rbac("controller/kubernetes.yaml", fleet.namespace)
    pod = workload["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    variables = {"PYTHONPATH": "/package:/libraries", "GPUFLEET_HOME": "/var/lib/gpufleet-controller"}
    container |= {
        "image": "localhost/standin:1",
        "command": ["python3", "-m", "gpufleet"],
        "args": [*container["args"], *QUICK],
        "env": [{"name": name, "value": value} for name, value in variables.items()],
    }
    for name, path in {"package": package, "libraries": LIBRARIES}.items():
        pod["volumes"].append({"name": name, "hostPath": {"path": str(path)}})
        container["volumeMounts"].append({"name": name, "mountPath": f"/{name}", "readOnly": True})
    fleet.create(workload, service)


def publish(fleet, **changes):
    fleet.edit(**changes)
    data = {"fleet.yaml": fleet.path.read_text()}
    fleet.create(
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "fleet-documents"}, "data": data}
    )


def controllers(fleet):
    def reach(pod):
        name = pod["metadata"]["name"]
        return name, Controller(
            f"http://{pod['status']['podIP']}:9477", lambda: fleet.kubectl("logs", name).stdout
        )

    fleet.kubectl("rollout", "status", "deployment/gpufleet-controller", "--timeout=120s")
    return dict(
        map(reach, fleet.get("pods", "--selector=app.kubernetes.io/name=gpufleet-controller")["items"])
    )


def leaders(copies):
    found = [name for name, each in copies.items() if each.value("controller_leader")]
    assert len(found) <= 1
    return found


def process_of(pod_name):
    marked = (
        each
        for each in psutil.process_iter(["cmdline"])
        if "--lease=gpufleet.controller" in each.info["cmdline"]
    )
    return next(each for each in marked if each.environ()["HOSTNAME"] == pod_name)


@pytest.fixture
def fleet(cluster, namespace, tmp_path):
    fleet = Fleet(cluster, namespace, tmp_path)
    yield fleet
    cluster.start_api_server()
    print(
        fleet.kubectl(
            "logs", "--selector=app.kubernetes.io/name", "--prefix", "--tail=60", check=False
        ).stdout
    )


def test_it_outlives_the_api_server_and_its_leader(fleet, package):
    publish(fleet, pool={"kubernetes": {"kubeconfig": None}}, deployment={"replicas": 2, "rollout": UNGATED})
    install(fleet, package)
    copies = controllers(fleet)
    (first,) = eventually(lambda: leaders(copies))
    eventually(lambda: copies[first].samples("rollout_info", verdict="good"), 120)
    for copy in copies.values():
        copy.until("deployment_replicas_ready", 2)
    assert [name for name, each in copies.items() if each.events("plan")] == [first]
    engines = fleet.pod_names()

    fleet.cluster.stop_api_server()
    eventually(lambda: not leaders(copies))
    assert [each.get("/healthz") for each in copies.values()] == ["ok\n"] * 2
    assert copies[first].states() == dict.fromkeys(engines, "ready")
    fleet.cluster.start_api_server()
    (leader,) = eventually(lambda: leaders(copies))
    assert fleet.pod_names() == engines

    # A leader that freezes gives nothing back, and wakes up believing whatever it believed before.
    (standby,) = copies.keys() - {leader}
    frozen, (hung, well) = process_of(leader), fleet.pods()
    frozen.suspend()
    fleet.engine(hung, "fault", {"hang": True})
    copies[standby].until("controller_leader", 1)
    frozen.resume()
    assert leaders(copies) == [standby]
    copies[standby].until("deployment_repairs_total", 1, seconds=120)
    eventually(lambda: fleet.pod_names() & engines == {well["metadata"]["name"]})
    assert copies[leader].events("restart") == []

    publish(fleet, deployment={"replicas": 1})
    fleet.kubectl("annotate", "pods", leader, "touched=yes")  # kubelet then refreshes the volume at once
    fleet.kubectl("delete", "pod", standby, "--wait=false")
    copies[leader].until("deployment_replicas_desired", 1, seconds=120)
    eventually(lambda: fleet.get("deployment/chat-mi300x")["spec"]["replicas"] == 1)


def test_kubelet_restarts_a_hung_engine_with_no_controller(fleet):
    fleet.edit(profile={"env": {"GPUFLEET_HANG_SECONDS": 5}}, deployment={"rollout": UNGATED})
    fleet.apply()
    (pod,) = fleet.pods()
    fleet.engine(pod, "fault", {"hang": True})
    eventually(lambda: fleet.pods()[0]["status"]["containerStatuses"][0]["restartCount"], 120)
    assert "made no token" in fleet.kubectl("get", "events").stdout


@pytest.mark.slow
def test_the_unit_repairs_settings_and_probes_through_a_tunnel(start_hosts, package):
    binds = {package: "/opt/package", LIBRARIES: "/opt/libraries"}
    hosts = (host,) = with_standin(start_hosts(1, read_only=binds))
    install_unit(host, hosts)
    pool = rack(hosts, "process", "/etc/gpufleet/hosts.ini", hostProfile="tuned")
    pool["spec"]["ssh"]["config"] = "/etc/gpufleet/ssh_config"
    documents = (
        *(profile(model="/models/tiny"), pool, document("HostProfile", "tuned", numaBalancing=False)),
        deployment(listen="127.0.0.1", rollout=UNGATED),
    )
    host.put("/etc/gpufleet/fleet/fleet.yaml", "\n---\n".join(map(json.dumps, documents)))
    host.run("systemctl start gpufleet-controller")
    journal = "journalctl -o cat _SYSTEMD_UNIT=gpufleet-controller.service"
    controller = Controller(f"http://{host.address}:9477", lambda: host.run(journal).stdout)
    try:
        eventually(lambda: controller.value("reconcile_last_success_timestamp_seconds"), 180)
        controller.until("replica_requests_running", 0)
        assert controller.get("/targets") == "[]"  # its loopback address is of no use to Prometheus
        host.run("echo 1 > /proc/sys/kernel/numa_balancing")
        eventually(lambda: len(controller.events("reconciled")) == 2, 120)
        assert host.read("/proc/sys/kernel/numa_balancing").strip() == "0"
        host.run("systemctl stop gpufleet-controller")
        assert host.run("systemctl show -P Result gpufleet-controller").stdout == "success\n"
        assert controller.events("stopped", level="info")
    finally:
        print(controller.read_log())


def install_unit(host, hosts):
    unit = (resources.files("gpufleet.manifests") / "controller/gpufleet-controller.service").read_text()
    flags = " ".join([*QUICK, "--reconcile-interval=10s", "--listen=0.0.0.0:9477"])
    host.put(
        "/etc/systemd/system/gpufleet-controller.service",
        re.sub("(?m)^ExecStart=.*", rf"\g<0> {flags}", unit),
    )
    host.run("useradd --system --home-dir /var/lib/gpufleet-controller gpufleet")
    host.run("python3 -m venv --without-pip /opt/gpufleet")
    host.put("/opt/gpufleet/lib/python3.11/site-packages/lab.pth", "/opt/package\n/opt/libraries\n")
    host.put(
        "/opt/gpufleet/bin/gpufleet", '#!/bin/sh\nexec /opt/gpufleet/bin/python -m gpufleet "$@"\n', 0o755
    )
    config = hosts.ssh_config.read_text()
    for file in map(Path, re.findall(r"File (\S+)", config)):
        host.put(f"/etc/gpufleet/{file.name}", file.read_text(), 0o600)
        config = config.replace(str(file), f"/etc/gpufleet/{file.name}")
    host.put("/etc/gpufleet/ssh_config", config)
    host.put("/etc/gpufleet/hosts.ini", hosts.inventory.read_text())
    host.run("chown -R gpufleet /etc/gpufleet")
