"""The FUSE fake gives other processes the driver's answers, on a host and in a pod."""

from pathlib import Path

import gpufleet
from tests import fake_amdgpu as fake
from tests.lab.fake_gpus import ROOT, fake_root, running_gpu_hosts
from tests.lab.rig.system import wait_for

GPU = f"{ROOT}/sys/bus/pci/devices/0000:65:00.0"
TUNE = f"""
import pathlib
from gpufleet.host import tuning
from gpufleet.host.gpus.discover import read_facts
root = pathlib.Path("{ROOT}")
wanted = {{"host": {{"numaBalancing": False}}, "gpus": {{"*": {{"memoryPartition": "nps4"}}}}}}
tuning.apply(root, root / "var/lib/gpufleet", "nodes", wanted)
print(sum(len(gpu["devices"]) for gpu in read_facts(root)["gpus"]))
"""


def test_a_shell_on_a_host_meets_the_drivers_refusals():
    with running_gpu_hosts(fake.mi300x(stock_driver=True)) as (host,):

        def refusal(line):
            return host.run("bash", "-c", line, check=False).stderr

        compute = f"{GPU}/current_compute_partition"
        assert "Invalid argument" in refusal(f"echo TPX > {compute}")
        assert "Permission denied" in refusal(f"echo NPS4 > {GPU}/current_memory_partition")
        assert "busy" in refusal(f"exec 3< {ROOT}/dev/kfd; echo CPX > {compute}")
        wait_for(lambda: not host.gpus.processes, "/dev/kfd to be closed")
        assert refusal(f"echo cpx > {compute}") == ""
        assert host.read(compute) == "CPX\n"
        host.reboot()
        assert (host.read(compute), host.gpus.boot_id) == ("SPX\n", host.boot_id())


def test_a_pod_without_privileges_tunes_a_fake_root_only(cluster, namespace, images):
    model = fake.mi300x()
    with fake_root(model) as root:
        folders = {"root": (root, ROOT), "code": (Path(gpufleet.__file__).parent, "/code/gpufleet")}
        container = {
            "name": "tune",
            "image": images.standin1.name,
            "command": ["python3", "-B", "-c", TUNE],
            "workingDir": "/code",
            "volumeMounts": [{"name": name, "mountPath": there} for name, (_, there) in folders.items()],
        }
        volumes = [{"name": name, "hostPath": {"path": str(here)}} for name, (here, _) in folders.items()]
        spec = {"restartPolicy": "Never", "containers": [container], "volumes": volumes}
        cluster.apply(
            {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "tune"}, "spec": spec},
            namespace=namespace,
        )
        wait_for(
            lambda: cluster.get("-n", namespace, "pod/tune")["status"]["phase"] in ("Succeeded", "Failed"),
            "the pod",
        )
        assert cluster.kubectl("logs", "-n", namespace, "tune").stdout == "64\n"
    assert (model.numa_balancing, {gpu.memory for gpu in model.gpus}) == (0, {"NPS4"})
