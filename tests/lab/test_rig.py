"""The lab itself: it is sealed, its machines are real, and it leaves nothing behind."""

import os
from pathlib import Path

import pytest

from tests.lab.rig.hosts import running_hosts
from tests.lab.rig.seal import SCRATCH
from tests.lab.rig.system import run, wait_for

RUNTIMES = ["podman", pytest.param("docker", marks=pytest.mark.slow)]


def serve_from_a_unit(host, runtime, image):
    """Enable a unit whose container serves its own /etc on port 8000."""
    command = f"{runtime} run --rm --name web --network host --shm-size 64m --entrypoint python3 {image}"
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
