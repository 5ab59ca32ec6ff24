"""The gpufleet_tuning role, from a playbook of the user's own."""

import json
import os
import re

import pytest

from tests import fake_amdgpu as fake
from tests.lab.fake_gpus import ROOT, running_gpu_hosts
from tests.lab.rig.system import run

PLAYBOOK = """
- hosts: gpu
  become: true
  gather_facts: false
  roles: [gpufleet_tuning]
  post_tasks:
    - debug: {msg: "reboot required: {{ gpufleet_tuning_reboot_required }}"}
"""
LEFT_BEHIND = f"find /etc /var/lib {ROOT}/etc -name '*gpufleet*'"


@pytest.fixture
def play(tmp_path):
    run("gpufleet", "export", "roles", tmp_path / "roles")
    (tmp_path / "site.yml").write_text(PLAYBOOK)

    def play(hosts, *flags, fails=False, **settings):
        variables = json.dumps({f"gpufleet_tuning_{name}": value for name, value in settings.items()})
        environment = {
            "ANSIBLE_SSH_EXTRA_ARGS": f"-F {hosts.ssh_config}",
            "ANSIBLE_PIPELINING": "1",
            "ANSIBLE_TIMEOUT": "60",
        }
        command = (
            "ansible-playbook",
            "-i",
            hosts.ops_inventory,
            "-e",
            variables,
            *flags,
            tmp_path / "site.yml",
        )
        done = run(*command, env=os.environ | environment, check=False, timeout=1500)
        assert bool(done.returncode) == fails, done.stdout + done.stderr
        return done.stdout

    return play


def changes(output):
    return int(re.search(r"changed=(\d+)", output)[1])


def test_settings_are_checked_set_back_after_a_reboot_and_removed(play):
    wanted = {
        "numa_balancing": "no",
        "power_cap_watts": "600",
        "compute_partition": "CPX",
        "memory_partition": "nps4",
        "gpus": [{"pci": "0000:E5:00.0", "power_cap_watts": 500}],
    }
    with running_gpu_hosts(fake.mi300x()) as hosts:
        (host,) = hosts

        def settings():
            gpus = host.gpus.gpus
            return host.gpus.numa_balancing, {gpu.compute for gpu in gpus}, sorted({gpu.cap for gpu in gpus})

        assert "gpufleet_tuning_reset_method" in play(hosts, reset_method=2, fails=True)
        assert "the range is 75 to 750 W" in play(hosts, power_cap_watts=900, fails=True)
        assert changes(play(hosts, "--check", **wanted)) == 1
        assert (host.gpus.writes, host.run(LEFT_BEHIND).stdout) == ([], "")

        assert changes(play(hosts, **wanted)) == 1
        assert settings() == (0, {"CPX"}, [500, 600])

        # What a unit ordered like a replica's sees as it starts.
        host.put(
            "/etc/systemd/system/engine.service",
            "[Unit]\nAfter=gpufleet-tuning.service\n[Service]\nType=oneshot\n"
            f"ExecStart=/bin/sh -c 'cat {ROOT}/sys/bus/pci/devices/*/hwmon/*/power1_cap > /run/seen'\n"
            "[Install]\nWantedBy=multi-user.target\n",
        )
        host.run("systemctl enable engine.service")
        host.reboot()
        assert host.read("/run/seen").split() == ["600000000"] * 7 + ["500000000"]
        assert changes(play(hosts, **wanted)) == 0

        play(hosts)
        assert (settings(), host.run(LEFT_BEHIND).stdout) == ((1, {"SPX"}, [750]), "")


@pytest.mark.slow
def test_a_host_is_rebooted_only_with_consent(play):
    wanted = {"reset_method": "mode1", "power_cap_watts": 80, "kernel_args": ["iommu=pt"]}
    with running_gpu_hosts(fake.v340(family="rhel")) as hosts:
        (host,) = hosts
        first_boot = host.boot_id()
        assert "reboot required: True" in play(hosts, **wanted)
        assert "reboot required: True" in play(hosts, "--check", **wanted, reboot_ok=True)
        assert (host.boot_id(), host.gpus.reset_method) == (first_boot, -1)

        output = play(hosts, **wanted, reboot_ok=True)
        assert ("reboot required: False" in output, changes(output)) == (True, 1)
        assert (host.gpus.reset_method, {gpu.cap for gpu in host.gpus.gpus}) == (2, {80})
        assert "iommu=pt" in host.gpus.cmdline


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_a_stock_kernel_keeps_its_settings_over_a_real_reboot(play, guests):
    (guest,) = guests
    guest.put("/etc/modules-load.d/amdgpu.conf", "amdgpu\n")  # there is no device to load it
    # qemu takes the initramfs from outside the disk, so rebuilding it would be minutes for nothing.
    guest.run("modprobe amdgpu && rm /usr/sbin/update-initramfs")
    output = play(guests, numa_balancing=False, reset_method="mode1", transparent_huge_pages="never")
    assert "A reboot is pending for resetMethod" in output
    guest.reboot()
    assert guest.read("/proc/sys/kernel/numa_balancing") == "0\n"
    assert guest.read("/sys/module/amdgpu/parameters/reset_method") == "2\n"
    assert "[never]" in guest.read("/sys/kernel/mm/transparent_hugepage/enabled")
