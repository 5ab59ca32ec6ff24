"""The cluster's one real node: containerd, kubelet, kube-proxy and a CNI bridge, run by the box itself."""

import json
from pathlib import Path

from tests.lab.rig.registry import REGISTRY_ADDRESS
from tests.lab.rig.seal import BOX_ADDRESS, add_bridge
from tests.lab.rig.system import run, wait_for, write

NODE_NAME = "node1"
NODE_ADDRESS = "10.77.0.1"
POD_NETWORK = "10.77.0.0/24"
SERVICE_NETWORK = "10.96.0.0/24"

# kubelet writes these unless it finds them set. It is shown plain files, so the kernel stays as it is.
_KUBELET_SYSCTLS = {
    "kernel/keys/root_maxbytes": 25000000,
    "kernel/keys/root_maxkeys": 1000000,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
}
_CNI_BRIDGE = {
    "type": "bridge",
    "bridge": "cni0",
    "isGateway": True,
    "hairpinMode": True,
    "ipam": {
        "type": "host-local",
        "subnet": POD_NETWORK,
        "routes": [{"dst": SERVICE_NETWORK}, {"dst": f"{BOX_ADDRESS}/32"}],
    },
}
_CONTAINERD = """\
version = 2
root = "{folder}/containerd"
disabled_plugins = ["io.containerd.internal.v1.opt"]  # it would write to /opt
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{pause}"
restrict_oom_score_adj = true
cni.bin_dir = "/usr/lib/cni"
registry.config_path = "{folder}/registries"
"""


def create_network():
    add_bridge("cni0", f"{NODE_ADDRESS}/24")
    run("ip", "route", "add", SERVICE_NETWORK, "dev", "cni0")
    network = {"cniVersion": "1.0.0", "name": "lab", "plugins": [_CNI_BRIDGE]}
    write(Path("/etc/cni/net.d/10-lab.conflist"), json.dumps(network))


def start_containerd(start, folder, pause):
    write(folder / "registries" / REGISTRY_ADDRESS / "hosts.toml", f'[host."http://{REGISTRY_ADDRESS}"]\n')
    settings = write(folder / "containerd.toml", _CONTAINERD.format(folder=folder, pause=pause.name))
    daemon = start("containerd", config=settings)

    def answers():
        daemon.ensure_running()
        return run("ctr", "version", check=False).returncode == 0

    wait_for(answers, "containerd")
    load_image(pause)


def load_image(image):
    run("ctr", "--namespace=k8s.io", "images", "import", image.archive)


def start_kubelet(start, folder, kubeconfig, authority):
    for name, value in _KUBELET_SYSCTLS.items():
        run("mount", "--bind", write(folder / "sysctl" / name, f"{value}\n"), f"/proc/sys/{name}")
    settings = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "authentication": {"x509": {"clientCAFile": str(authority)}},
        "authorization": {"mode": "AlwaysAllow"},
        "cgroupDriver": "cgroupfs",
        "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
        "evictionHard": {"nodefs.available": "0%", "imagefs.available": "0%"},
        "failCgroupV1": False,
        "failSwapOn": False,
        "imageGCHighThresholdPercent": 100,
        "nodeStatusUpdateFrequency": "2s",  # so that a new GPU count is soon allocatable
        "oomScoreAdj": 0,
        "resolvConf": "",
    }
    identity = {"kubeconfig": kubeconfig, "hostname_override": NODE_NAME}
    config = write(folder / "kubelet.json", json.dumps(settings))
    start("kubelet", **identity, config=config, node_ip=NODE_ADDRESS, root_dir=folder / "kubelet")
    start(
        "kube-proxy",
        **identity,
        proxy_mode="nftables",
        cluster_cidr=POD_NETWORK,
        # Zero leaves each of these as the machine has it.
        conntrack_max_per_core=0,
        conntrack_tcp_timeout_close_wait=0,
        conntrack_tcp_timeout_established=0,
        oom_score_adj=0,
    )
