"""Tuning and placement through the gpufleet command, on lab hosts with a fake amdgpu."""

import json
import os
import stat

import pytest

from tests import fake_amdgpu as fake
from tests.documents import deployment, document, profile
from tests.lab.fake_gpus import ROOT, running_gpu_hosts
from tests.lab.host_fleet import assert_nothing_is_left, rack, with_standin
from tests.running import Operator, eventually, launch_of

PCI = f"{ROOT}/sys/bus/pci/devices/*"
# Notes what the GPUs are set to at the moment when the engine starts.
NOTING_ENGINE = f"""\
export SEEN_CAP=$(cat {PCI}/hwmon/*/power1_cap | sort -u)
export SEEN_MODE=$(cat {PCI}/current_compute_partition 2>/dev/null | sort -u)
exec vllm serve "$@"
"""


@pytest.fixture
def gpufleet(tmp_path):
    return Operator(tmp_path)


def fleet(hosts, *, tp=1, replicas=1, **settings):
    engine = {"command": ["sh", "-c", NOTING_ENGINE, "sh"]}
    return (
        profile(model="/models/tiny", engine=engine, args={"tp": tp}),
        document("HostProfile", "tuned", **settings),
        rack(hosts, "process", hardware=None, hostProfile="tuned"),
        deployment(replicas=replicas),
    )


def envs(replicas):
    return [eventually(lambda each=each: launch_of(each))["env"] for each in replicas.values()]


def modes(host):
    return {(gpu.compute, gpu.memory) for gpu in host.gpus.gpus}


@pytest.mark.parametrize("small", [2, pytest.param("fill", marks=pytest.mark.slow)])
def test_eight_mi300x_go_from_one_tp8_replica_to_64_devices_and_back(gpufleet, small):
    cpx = {"overrides": [{"when": {"gpu": "mi300x"}, "computePartition": "cpx", "memoryPartition": "nps4"}]}
    with running_gpu_hosts(fake.mi300x()) as hosts:
        (host,) = with_standin(hosts)
        gpufleet.apply(*fleet(hosts, tp=8))
        whole = {"chat-0": {"url": f"http://{host.address}:8000"}}
        assert sorted(envs(whole)[0]["HIP_VISIBLE_DEVICES"].split(",")) == list("01234567")

        gpufleet.write(*fleet(hosts, replicas="fill", **cpx))
        (plan,) = gpufleet("plan", "-o", "json")
        started = {step["subject"] for step in plan["steps"] if step["action"] in ("create", "update")}
        assert (len(started), host.gpus.writes) == (64, [])

        assert "spx -> cpx on 8 GPUs" in gpufleet.apply(*fleet(hosts, replicas=small, **cpx))
        (facts,) = gpufleet("facts", "-o", "json")
        assert (sum(len(gpu["devices"]) for gpu in facts["gpus"]), modes(host)) == (64, {("CPX", "NPS4")})
        masks = {int(env["HIP_VISIBLE_DEVICES"]) for env in envs(gpufleet.replicas(code=0))}
        assert len(masks) == (64 if small == "fill" else small)

        gpufleet.apply(*fleet(hosts, tp=8))
        (env,) = envs(gpufleet.replicas(code=0))
        assert (env["SEEN_MODE"], modes(host)) == ("SPX", {("SPX", "NPS1")})
        assert sorted(env["HIP_VISIBLE_DEVICES"].split(",")) == list("01234567")


@pytest.mark.slow
def test_sixteen_dies_are_capped_rebooted_with_consent_and_given_back(gpufleet):
    settings = {"powerCapWatts": 80, "numaBalancing": False, "resetMethod": "mode1"}
    with running_gpu_hosts(fake.v340()) as hosts:
        (host,), machine = with_standin(hosts), hosts[0].gpus

        def state():
            return {gpu.cap for gpu in machine.gpus}, machine.numa_balancing, machine.reset_method

        first_boot = host.boot_id()
        assert "n1 needs a reboot" in gpufleet.apply(*fleet(hosts, tp=4, replicas=4, **settings), code=4)
        assert (host.boot_id(), state()) == (first_boot, ({80}, 0, -1))
        replicas = gpufleet.replicas(code=0)
        dies = [[int(index) for index in env["HIP_VISIBLE_DEVICES"].split(",")] for env in envs(replicas)]
        assert sorted(index for each in dies for index in each) == list(range(16))
        sockets = [{machine.gpu(machine.kfd_order[index]).numa_node for index in each} for each in dies]
        assert sorted(map(sorted, sockets)) == [[0], [0], [1], [1]]

        documents = fleet(hosts, tp=4, replicas=4, reboot="ifNeeded", **settings)
        gpufleet.apply(*documents)
        assert (host.boot_id() != first_boot, state()) == (True, ({80}, 0, 2))

        host.reboot()  # which nobody asked gpufleet for
        assert [env["SEEN_CAP"] for env in envs(replicas)] == ["80000000"] * 4
        assert "no changes" in gpufleet.apply()

        other = rack(hosts, "process", hardware=None, name="other", hostProfile="hot")
        said = gpufleet.apply(document("HostProfile", "hot", powerCapWatts=100), other, code=1)
        assert ("give the pools the same settings" in said, state()) == (True, ({80}, 0, 2))

        gpufleet.write(*documents)
        gpufleet("destroy", "--yes")
        assert state() == ({110}, 1, -1)
        assert_nothing_is_left(hosts)


@pytest.mark.slow
def test_the_first_tuning_failure_stops_the_rest_and_leaves_its_host_drained(gpufleet):
    broken = fake.mi300x(2, broken={"modprobe -r": "modprobe: FATAL: Module amdgpu is in use."})
    with running_gpu_hosts(broken, fake.mi300x(2)) as hosts:
        n1, n2 = with_standin(hosts)
        gpufleet.apply(*fleet(hosts, replicas=2))
        survivor = {"url": f"http://{n2.address}:8000"}
        before = launch_of(survivor)["pid"]

        said = gpufleet.apply(*fleet(hosts, replicas=2, memoryPartition="nps4"), code=1)
        assert "Module amdgpu is in use" in said
        assert (n2.gpus.writes, launch_of(survivor)["pid"]) == ([], before)
        assert n1.run("pgrep -f '[b]in/vllm'", check=False).stdout == ""
        assert "n1 is left alone until `undrain`: tuning failed" in gpufleet("status", code=1)

        broken.broken.clear()
        gpufleet("undrain", "--host", "n1", "--yes")
        assert [modes(n1), modes(n2)] == [{("CPX", "NPS4")}] * 2
        assert [env["SEEN_MODE"] for env in envs(gpufleet.replicas(code=0))] == ["CPX"] * 2


LOOK_AROUND = """
import json, os, re, shutil
print(json.dumps({
    "kfd": os.path.exists("/dev/kfd"),
    "dri": sorted(os.listdir("/dev/dri")),
    "inGroup": "993" in re.search("Groups:(.*)", open("/proc/1/status").read())[1].split(),
    "shm": shutil.disk_usage("/dev/shm").total,
}))
"""


def give_device_files(host):
    """A runtime takes only real device files, so each of the fake's becomes a null device."""
    names = host.run(f"cd {ROOT}/dev && ls -d kfd dri/renderD*").stdout.split()
    folder = host.gpus.root / "dev"
    folder.unlink()
    (folder / "dri").mkdir(parents=True)
    for name in names:
        os.mknod(folder / name, stat.S_IFCHR | 0o660, os.makedev(1, 3))
        os.chown(folder / name, 0, 993)


@pytest.mark.parametrize("runtime", ["podman", pytest.param("docker", marks=pytest.mark.slow)])
def test_a_container_gets_its_own_device_files_and_no_mask(gpufleet, images, runtime):
    with running_gpu_hosts(fake.mi300x(), docker=runtime == "docker") as hosts:
        (host,) = with_standin(hosts)
        give_device_files(host)
        host.load_image(images.standin1, runtime)
        pinned = ["0000:05:00.0", "0000:25:00.0", "0000:85:00.0", "0000:a5:00.0"]
        gpufleet.apply(
            profile(model="/models/tiny", engine={"image": images.standin1.name}, args={"tp": 2}),
            rack(hosts, runtime, hardware=None),
            deployment(replicas=2, placement={"gpus": pinned}),
        )
        (facts,) = gpufleet("facts", "-o", "json")
        nodes = {
            gpu["pci"]: gpu["devices"][0]["renderNode"].removeprefix("/dev/dri/") for gpu in facts["gpus"]
        }
        for name, own in (("chat-0", pinned[:2]), ("chat-1", pinned[2:])):
            seen = host.run(runtime, "exec", f"gpufleet-rack.{name}", "python3", "-c", LOOK_AROUND).stdout
            dri = sorted(map(nodes.get, own))
            assert json.loads(seen) == {"kfd": True, "dri": dri, "inGroup": True, "shm": 16 * 2**30}
        assert not [name for env in envs(gpufleet.replicas(code=0)) for name in env if "VISIBLE" in name]
