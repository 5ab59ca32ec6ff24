"""Limits how many of a deployment's engines load at once on a node.

Kubernetes has no such limit, and gpufleet is not there when an autoscaler or a reboot starts pods. So a
sidecar holds one of a few file locks while its engine loads. The kernel frees the lock of a pod that dies.
"""

from gpufleet.host.files import Json
from gpufleet.host.site import SYSTEM_CACHE
from gpufleet.plan.cluster import names
from gpufleet.plan.cluster.workload import Workload

_GRANTED = "/dev/shm/gpufleet-turn"
_SMALL = {"cpu": "10m", "memory": "16Mi"}
_WEEK = 7 * 24 * 3600  # the wait has no limit of its own, since each turn ends within startTimeout
TAKE_A_TURN = """\
import fcntl, itertools, os, pathlib, signal, socket, sys, time
signal.signal(signal.SIGTERM, lambda *_: sys.exit())
folder, granted, limit, port, seconds = sys.argv[1:]
os.makedirs(folder, exist_ok=True)
locks = [open(os.path.join(folder, str(number)), "a") for number in range(int(limit))]
for lock in itertools.cycle(locks):
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        break
    except BlockingIOError:
        time.sleep(0.5 / len(locks))
pathlib.Path(granted).touch()
deadline = time.monotonic() + float(seconds)
while time.monotonic() < deadline:
    with socket.socket() as engine:
        if engine.connect_ex(("127.0.0.1", int(port))) == 0:
            break
    time.sleep(0.5)
lock.close()
signal.pause()
"""


def turn_taker(workload: Workload, engine: Json) -> list[Json]:
    """The pod's init containers. The engine starts once the sidecar's startup probe has passed."""
    limit = workload.deployment.rollout.max_starting_per_host
    if limit is None:
        return []
    # Named after the node, because a claim's volume is the same on all of them.
    folder = f"{SYSTEM_CACHE}/turns/$(NODE)/{workload.pool.name}.{workload.deployment.name}"
    numbers = (limit, names.ENGINE_PORT, workload.launch.start_seconds)
    sidecar = {
        **{key: engine[key] for key in ("image", "imagePullPolicy", "securityContext")},
        "name": names.TURN,
        "restartPolicy": "Always",
        "command": ["python3", "-c", TAKE_A_TURN, folder, _GRANTED, *map(str, numbers)],
        "env": [
            {"name": "NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}},
            names.NO_GPUS,
        ],
        "resources": {"requests": _SMALL, "limits": {"cpu": "1", "memory": "64Mi"}},
        "volumeMounts": [mount for mount in engine["volumeMounts"] if mount["name"] == "cache"],
        "startupProbe": {
            "exec": {"command": ["ls", _GRANTED]},
            "periodSeconds": 2,
            "timeoutSeconds": 10,
            "failureThreshold": _WEEK // 2,
        },
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    return [sidecar]
