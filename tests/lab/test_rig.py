"""The lab itself: it is sealed, its machines are real, and it leaves nothing behind."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.lab.rig.cache import BOX_VARIABLE
from tests.lab.rig.cgroups import Cgroup
from tests.lab.rig.hosts import running_hosts
from tests.lab.rig.seal import SCRATCH
from tests.lab.rig.system import run, wait_for

RUNTIMES = ["podman", pytest.param("docker", marks=pytest.mark.slow)]


def serve_from_a_unit(host, runtime, image):
    """Enable a unit whose container serves its own /etc on port 8000."""
    flags = "--rm --name web --network host --shm-size 64m --init --ulimit memlock=-1"
    command = f"{runtime} run {flags} --entrypoint python3 {image}"
    unit = f"""
        [Unit]
        After=docker.service
        [Service]
        ExecStartPre=-{runtime} rm --force web
        ExecStart={command} -m http.server -d /etc 8000
        ExecStop={runtime} kill web
        [Install]
        WantedBy=multi-user.target
    """
    host.put("/etc/systemd/system/web.service", unit)
    host.run("systemctl enable --now web")


def answers(host):
    return host.run(f"curl -fsm 5 {host.address}:8000/passwd", check=False).stdout.startswith("root:")


def test_the_box_has_no_way_out():
    assert run("ip", "route", "show", "default").stdout == ""
    assert run("ip", "-oneline", "link", "show", "type", "bridge").stdout.count("lab0") == 1


@pytest.mark.parametrize("path", ["/proc/sys/kernel", "/proc/sys/vm", "/sys/kernel", "/usr"])
def test_the_box_cannot_change_the_machine(path):
    assert os.statvfs(path).f_flag & os.ST_RDONLY


def start_inner_box(tmp_path, body):
    test = tmp_path / "test_inner.py"
    test.write_text(f"import os, pathlib, subprocess, time\ndef test_inner():\n    {body}\n")
    return subprocess.Popen([sys.executable, "-m", "tests.lab", test], start_new_session=True)


def test_a_failing_test_fails_the_run(tmp_path):
    assert start_inner_box(tmp_path, "assert os.getppid() != 1").wait() == pytest.ExitCode.TESTS_FAILED


@pytest.mark.parametrize(("send", "number"), [(os.killpg, signal.SIGINT), (os.kill, signal.SIGTERM)])
@pytest.mark.slow
def test_an_interrupted_box_leaves_nothing_behind(tmp_path, send, number):
    note = tmp_path / "scratch"
    box = start_inner_box(
        tmp_path,
        "subprocess.Popen(['sleep', '987'], start_new_session=True); "
        f"pathlib.Path('{note}').write_text(os.environ['{BOX_VARIABLE}']); time.sleep(600)",
    )
    scratch = Path(wait_for(lambda: note.exists() and note.read_text(), "the inner box"))
    cgroup = Cgroup.below_own(f"gpufleet-lab-{scratch.name}")

    def traces():
        sleeper = any(each.info["cmdline"] == ["sleep", "987"] for each in psutil.process_iter(["cmdline"]))
        return [sleeper, *(path.exists() for path in (scratch, *cgroup.folders))]

    assert all(traces())
    send(box.pid, number)
    assert box.wait() == 128 + number
    assert not any(traces())


@pytest.mark.slow
def test_hosts_are_separate_machines_and_leave_nothing_behind(tmp_path):
    def traces():
        return (
            set(SCRATCH.glob("host*")),
            run("ip", "netns").stdout,
            set(Path("/sys/fs/cgroup").glob("*/host*")),
        )

    before = traces()
    for name in ("n1", "n2"):
        (tmp_path / name).mkdir()
    with running_hosts(2, read_only=[tmp_path], read_write={tmp_path / "{name}": "/data"}) as hosts:
        assert [host.run("hostname").stdout for host in hosts] == ["n1\n", "n2\n"]
        assert hosts[0].run("systemctl is-system-running").stdout == "running\n"
        assert hosts[0].run("id -un; sudo id -un", user="ops").stdout == "ops\nroot\n"
        assert "Read-only" in hosts[0].run("touch", tmp_path / "x", check=False).stderr
        hosts[1].put("/data/note", "from n2")
        assert (tmp_path / "n2/note").read_text() == "from n2"
        hosts.known_hosts.write_text(f"n1 {hosts[1].host_key}")
        assert "Host key verification failed" in hosts[0].run("true", check=False).stderr
        assert traces() != before
    assert traces() == before


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.slow
def test_a_pulled_container_is_back_after_a_reboot_and_a_power_cut(start_hosts, registry, images, runtime):
    (host,) = start_hosts(docker=runtime == "docker")
    digest = registry.publish("team/engine:latest", images.standin1)
    host.load_image(images.standin2, runtime)
    loaded = host.run(f"{runtime} run --rm --network host --entrypoint env localhost/standin:2")
    assert "IMAGE_TAG=2" in loaded.stdout
    host.run(runtime, "pull", f"{registry.address}/team/engine:latest")
    serve_from_a_unit(host, runtime, f"{registry.address}/team/engine@{digest}")
    wait_for(lambda: answers(host), "the container")

    host.reboot()
    wait_for(lambda: answers(host), "the container after a reboot")

    host.power_off()
    assert host.boot_id() == ""
    host.power_on()
    wait_for(lambda: answers(host), "the container after a power cut")


def engine_pod(name, image, gpus):
    container = {
        "name": "engine",
        "image": image,
        "args": ["some/model", "--host", "0.0.0.0", "--port", "8000"],
        "readinessProbe": {"httpGet": {"path": "/health", "port": 8000}, "periodSeconds": 1},
        "resources": {"limits": {"amd.com/gpu": gpus}},
    }
    metadata = {"name": name, "labels": {"app": name}}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": {"containers": [container]}}


@pytest.mark.slow
def test_pods_get_gpus_and_serve_behind_a_service(cluster, namespace, registry, images):
    cluster.set_node(labels={"amd.com/gpu.device-id": "74a1"}, gpus={"amd.com/gpu": 2})
    digest = registry.publish("team/pulled:1", images.standin2)
    pulled = engine_pod("pulled", f"{registry.address}/team/pulled@{digest}", 1)
    cluster.apply(pulled, engine_pod("loaded", images.standin1.name, 1), namespace=namespace)
    cluster.kubectl("wait", "-n", namespace, "--for=condition=Ready", "pods", "--all", "--timeout=120s")
    cluster.kubectl("expose", "-n", namespace, "pod/pulled", "--port=8000")
    address = cluster.get("-n", namespace, "service/pulled")["spec"]["clusterIP"]

    def models():
        return run("wget", "-qO-", "-t1", "-T2", f"http://{address}:8000/v1/models", check=False).stdout

    assert "some/model" in wait_for(models, "the Service")
    assert cluster.kubectl("logs", "-n", namespace, "loaded").stdout

    cluster.apply(engine_pod("third", images.standin1.name, 1), namespace=namespace)
    wait_for(
        lambda: "Insufficient amd.com/gpu" in str(cluster.get("-n", namespace, "pod/third")), "a refusal"
    )
    cluster.add_fake_node("spare", gpus={"amd.com/gpu": 8})
    assert (
        wait_for(lambda: cluster.get("-n", namespace, "pod/third")["spec"].get("nodeName"), "a node")
        == "spare"
    )

    cluster.reset_nodes()
    (node,) = cluster.get("nodes")["items"]
    assert "amd.com" not in str([node["metadata"]["labels"], node["status"]["allocatable"]])


@pytest.mark.slow
def test_a_service_account_has_only_its_roles_also_after_an_api_outage(cluster, namespace):
    login = f"--kubeconfig={cluster.service_account_kubeconfig('reader', namespace)}"
    cluster.kubectl("create", "-n", namespace, "role", "reader", "--verb=list", "--resource=pods")
    binding = ("rolebinding", "reader", "--role=reader", f"--serviceaccount={namespace}:reader")
    cluster.kubectl("create", "-n", namespace, *binding)
    cluster.stop_api_server()
    assert "refused" in cluster.kubectl("get", "pods", check=False).stderr
    cluster.start_api_server()
    assert cluster.get(login, "pods")["items"] == []
    assert "Forbidden" in cluster.kubectl(login, "get", "secrets", check=False).stderr


@pytest.mark.slow
def test_the_guest_has_a_kernel_of_its_own(guests):
    (guest,) = guests
    assert guest.read("/sys/devices/system/node/online") == "0-1\n"
    assert guest.read("/proc/sys/kernel/numa_balancing") == "1\n"
    guest.put("/etc/sysctl.d/test.conf", "kernel.numa_balancing = 0\n")
    guest.reboot()
    assert guest.read("/proc/sys/kernel/numa_balancing") == "0\n"
