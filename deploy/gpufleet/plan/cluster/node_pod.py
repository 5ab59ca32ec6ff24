"""The short-lived pod in which the host code runs on a node."""

import base64
import json
from collections.abc import Sequence

from gpufleet.engine.images import image_reference
from gpufleet.host.files import Json
from gpufleet.host.site import SYSTEM_STATE
from gpufleet.plan.cluster import names
from gpufleet.spec.cluster import NodePods
from gpufleet.spec.objects import Pool

LABEL = "gpufleet/node-pod"
CONTAINER = "agent"
ANSWER = "gpufleet-answer "

_VARIABLE_BYTES = 100_000  # Linux takes 128 KiB in one variable
# Loads the archive from memory, so that reading a node leaves nothing on it. The answer is packed,
# because a container's log has a limit and facts compress well.
_BOOTSTRAP = f"""\
import base64, importlib, json, os, sys, zlib
parts = sorted(name for name in os.environ if name.startswith("GPUFLEET_ARCHIVE_"))
archive = base64.b64decode("".join(os.environ.pop(name) for name in parts))
memory = open(os.memfd_create("agent"), "wb")
memory.write(archive)
memory.flush()
sys.path.insert(0, "/proc/self/fd/%d" % memory.fileno())
agent = importlib.import_module(sys.argv[1] + ".agent")
answers = [agent.handle(request, {{}}, archive) for request in json.loads(base64.b64decode(sys.argv[2]))]
print("{ANSWER}" + base64.b64encode(zlib.compress(json.dumps(answers).encode())).decode())
"""
_INTO_THE_NODE = ("nsenter", "-t", "1", "-m", "-u", "-i", "-n", "--")
_SMALL = {"cpu": "0", "memory": "0"}  # so that a full node still admits it


def node_pod_settings(pool: Pool) -> NodePods:
    return (pool.kubernetes.node_pods if pool.kubernetes else None) or NodePods()


def allows_node_pods(pool: Pool) -> bool:
    return bool(pool.host_profile or (pool.kubernetes and pool.kubernetes.node_pods))


def site_of(pool: Pool) -> Json:
    if root := node_pod_settings(pool).root:
        return {"pool": pool.name, "supervisor": "none", "root": root, "state": f"{root}{SYSTEM_STATE}"}
    return {"pool": pool.name}


def node_pod(
    pool: Pool, node: str, package: str, archive: bytes, requests: Sequence[Json], seconds: int
) -> Json:
    settings, packed = node_pod_settings(pool), base64.b64encode(archive).decode()
    python = [
        "python3",
        "-B",
        "-c",
        _BOOTSTRAP,
        package,
        base64.b64encode(json.dumps(requests).encode()).decode(),
    ]
    container: Json = {
        "name": CONTAINER,
        "image": image_reference(settings.image, pool.mirrors.registry),
        "imagePullPolicy": "IfNotPresent",
        "env": [
            {"name": f"GPUFLEET_ARCHIVE_{number:02}", "value": packed[start : start + _VARIABLE_BYTES]}
            for number, start in enumerate(range(0, len(packed), _VARIABLE_BYTES))
        ],
        "resources": {"requests": _SMALL},
    }
    spec: Json = {
        "nodeName": node,  # past the scheduler, and so onto a cordoned node too
        "tolerations": [{"operator": "Exists"}],
        "restartPolicy": "Never",
        "activeDeadlineSeconds": seconds,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "containers": [container],
    }
    if settings.root:
        container |= {"command": python, "volumeMounts": [{"name": "root", "mountPath": settings.root}]}
        spec["volumes"] = [{"name": "root", "hostPath": {"path": settings.root, "type": "Directory"}}]
    else:
        container |= {"command": [*_INTO_THE_NODE, *python], "securityContext": {"privileged": True}}
        spec |= {"hostPID": True, "hostNetwork": True}
    metadata = {
        "generateName": f"{names.pool_object_name(pool.name)}-",
        "labels": {LABEL: pool.name, "app.kubernetes.io/managed-by": names.FIELD_MANAGER},
        **({"namespace": settings.namespace} if settings.namespace else {}),
    }
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}
