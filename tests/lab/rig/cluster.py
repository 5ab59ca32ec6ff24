"""A real Kubernetes cluster: etcd, the control plane with RBAC, and one node that runs pods."""

import contextlib
import json
import secrets

from tests.lab.rig import node
from tests.lab.rig.images import pause_image
from tests.lab.rig.seal import SCRATCH
from tests.lab.rig.system import Daemon, run, wait_for, write
from tests.lab.rig.tools import kubernetes_tools

_ETCD_URL = "http://127.0.0.1:2379"
# Labels that kubelet owns; a test owns the rest.
_KUBELET_LABELS = ("kubernetes.io/", "beta.kubernetes.io/")


class Cluster:
    node_name = node.NODE_NAME
    node_address = node.NODE_ADDRESS
    load_image = staticmethod(node.load_image)

    def __init__(self):
        self.folder = SCRATCH / "cluster"  # holds each daemon's log
        self.folder.mkdir()
        self._bin = kubernetes_tools() / "bin"
        self._daemons = {}
        # One self-signed certificate is the authority, the server's, and the API server's login to kubelet.
        self._certificate, self._key = self.folder / "tls.crt", self.folder / "tls.key"
        token = secrets.token_hex(16)
        self._tokens = write(self.folder / "tokens.csv", f"{token},admin,1,system:masters\n", 0o600)
        self.kubeconfig = self._write_kubeconfig("admin", token, "default")

    def kubectl(self, *arguments, check=True, **options):
        """Run kubectl as the administrator and return the `CompletedProcess`, as text."""
        login = (f"--kubeconfig={self.kubeconfig}", f"--cache-dir={self.folder}/kubectl")
        return run(self._bin / "kubectl", *login, *arguments, check=check, **options)

    def get(self, *arguments):
        return json.loads(self.kubectl("get", *arguments, "--output=json").stdout)

    def apply(self, *objects, namespace="default"):
        listing = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
        self.kubectl("apply", "--namespace", namespace, "--filename=-", input=listing)

    def create_namespace(self, name):
        self.kubectl("create", "namespace", name)
        self._wait("a default service account", "get", "--namespace", name, "serviceaccount/default")

    def service_account_kubeconfig(self, name, namespace):
        """Log in as a service account, which is created if need be. It may do what the test binds to it."""
        account = {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": name}}
        self.apply(account, namespace=namespace)
        token = self.kubectl("create", "token", name, "--namespace", namespace, "--duration=24h").stdout
        return self._write_kubeconfig(f"{namespace}.{name}", token.strip(), namespace)

    def set_node(self, labels=None, gpus=None):
        """Give the real node just these labels and GPUs, such as {"amd.com/gpu": 8}, beside kubelet's own."""
        current = self.get("node", self.node_name)
        stale = [key for key in current["metadata"]["labels"] if not key.startswith(_KUBELET_LABELS)]
        self._patch_node(self.node_name, {"metadata": {"labels": dict.fromkeys(stale) | (labels or {})}})
        wanted = {name: str(count) for name, count in (gpus or {}).items()}
        status = {
            field: dict.fromkeys(_extended(current["status"][field])) | wanted
            for field in ("capacity", "allocatable")
        }
        self._patch_node(self.node_name, {"status": status}, "--subresource=status")

    def add_fake_node(self, name, labels=None, gpus=None):
        """Add a Ready node with no kubelet. Pods are scheduled to it, and then stay Pending."""
        resources = {"cpu": "128", "memory": "2Ti", "pods": "110"}
        resources |= {resource: str(count) for resource, count in (gpus or {}).items()}
        metadata = {"name": name, "labels": {"kubernetes.io/hostname": name, **(labels or {})}}
        ready = {"type": "Ready", "status": "True"}
        status = {"capacity": resources, "allocatable": resources, "conditions": [ready]}
        self.apply({"apiVersion": "v1", "kind": "Node", "metadata": metadata, "status": status})
        self._wait_until_schedulable(name)

    def reset_nodes(self):
        self.kubectl("delete", "nodes", f"--field-selector=metadata.name!={self.node_name}")
        self._patch_node(self.node_name, {"spec": {"unschedulable": None, "taints": None}})
        self.set_node()

    def stop_api_server(self):
        self._daemons.pop("kube-apiserver").kill()

    def start_api_server(self):
        """Start it unless it runs."""
        if "kube-apiserver" in self._daemons:
            return
        self._start(
            "kube-apiserver",
            advertise_address=self.node_address,
            authorization_mode="RBAC",
            etcd_servers=_ETCD_URL,
            kubelet_client_certificate=self._certificate,
            kubelet_client_key=self._key,
            kubelet_preferred_address_types="InternalIP",
            service_account_issuer="https://kubernetes.default.svc",
            service_account_key_file=self._key,
            service_account_signing_key_file=self._key,
            service_cluster_ip_range=node.SERVICE_NETWORK,
            tls_cert_file=self._certificate,
            tls_private_key_file=self._key,
            token_auth_file=self._tokens,
        )
        self._wait("the API server", "get", "--raw=/readyz")

    def _boot(self, images):
        node.create_network()
        run(
            *("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=lab"),
            *("-addext", f"subjectAltName=IP:{self.node_address},IP:10.96.0.1"),
            *("-keyout", self._key, "-out", self._certificate),
        )
        self._start("etcd", data_dir=self.folder / "etcd", unsafe_no_fsync="true")
        self.start_api_server()
        controller = {"kubeconfig": self.kubeconfig, "leader_elect": "false", "secure_port": 0}
        self._start("kube-scheduler", **controller)
        self._start(
            "kube-controller-manager",
            **controller,
            node_monitor_grace_period="24h",  # fake nodes send no heartbeat, and must stay Ready
            root_ca_file=self._certificate,
            service_account_private_key_file=self._key,
        )
        node.start_containerd(self._start, self.folder, pause_image(self.folder))
        node.start_kubelet(self._start, self.folder, self.kubeconfig, self._certificate)
        for image in images:
            self.load_image(image)
        self._wait("the node", "wait", "--for=condition=Ready", "--timeout=1s", f"node/{self.node_name}")
        self._wait("the controllers", "get", "serviceaccount/default")
        self._wait_until_schedulable(self.node_name)

    def _start(self, program, **flags):
        path = self._bin / program
        argv = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
        daemon = Daemon(self.folder / f"{program}.log", path if path.exists() else program, *argv)
        self._daemons[program] = daemon
        return daemon

    def _stop(self):
        for daemon in reversed(self._daemons.values()):
            daemon.kill()

    def _wait(self, what, *arguments):
        def succeeds():
            for daemon in self._daemons.values():
                daemon.ensure_running()
            return self.kubectl(*arguments, check=False).returncode == 0

        wait_for(succeeds, what, timeout=300, interval=0.3)

    def _wait_until_schedulable(self, name):
        wait_for(lambda: not self.get("node", name)["spec"].get("taints"), f"{name} to lose its taints")

    def _patch_node(self, name, patch, *flags):
        self.kubectl("patch", "node", name, "--type=merge", "--patch", json.dumps(patch), *flags)

    def _write_kubeconfig(self, user, token, namespace):
        server = {
            "server": f"https://{self.node_address}:6443",
            "certificate-authority": str(self._certificate),
        }
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "lab",
            "contexts": [
                {"name": "lab", "context": {"cluster": "lab", "user": user, "namespace": namespace}}
            ],
            "clusters": [{"name": "lab", "cluster": server}],
            "users": [{"name": user, "user": {"token": token}}],
        }
        return write(self.folder / f"{user}.kubeconfig", json.dumps(config), 0o600)


def _extended(resources):
    return [name for name in resources if "/" in name]


@contextlib.contextmanager
def running_cluster(images):
    """Start the box's one cluster. Its pods and network go with the box."""
    cluster = Cluster()
    try:
        cluster._boot(images)
        yield cluster
    finally:
        cluster._stop()
