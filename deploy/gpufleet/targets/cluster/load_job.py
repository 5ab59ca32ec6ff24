"""Load workers as a Job next to a deployment's pods, in the engine's own image.

Code, tasks and the API key all travel over each pod's standard input, so none of them is stored in
the cluster. When that input closes the worker exits, and the finished Job deletes itself.
"""

import contextlib
import json
import select
import ssl
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import websocket

from gpufleet.host.files import Json
from gpufleet.model.errors import FleetError
from gpufleet.plan.cluster import names
from gpufleet.plan.cluster.names import dig, name_of
from gpufleet.plan.cluster.pods import judge
from gpufleet.plan.cluster.template import engine_of
from gpufleet.targets.cluster import tunnel
from gpufleet.targets.cluster.client import Call, Client, NotAllowedError

_START_SECONDS = 600  # an engine's image is large, should a pod land on a node without it
_UNPLACED_SECONDS = 30
_CONTAINER = "worker"
_STDIN, _STDOUT, _STDERR = 0, 1, 2  # the first byte of each message
_MESSAGE_BYTES = 1 << 15
_KEPT_IN_POD = ("imagePullSecrets", "nodeSelector", "securityContext", "serviceAccountName", "tolerations")
_BOOTSTRAP = f"""\
import json, pathlib, runpy, signal, sys
signal.signal(signal.SIGALRM, lambda *_: sys.exit("nobody attached"))
signal.alarm({_START_SECONDS})
sources = json.loads(sys.stdin.buffer.readline())
signal.alarm(0)
pathlib.Path("worker").mkdir()
for name, text in sources.items():
    pathlib.Path("worker", name).write_text(text, encoding="utf-8")
sys.path.insert(0, ".")
runpy.run_module("worker", run_name="__main__")
"""


class Attachment:
    """A running pod's standard input and output. One thread may read while another writes."""

    def __init__(self, client: Client, pod: str) -> None:
        streams = {"container": _CONTAINER, "stdin": "true", "stdout": "true", "stderr": "true"}
        self._socket: Any = tunnel.open_websocket(client, Call("get", "Pod", pod, "attach"), streams)
        self._pod = pod
        self._in_use = threading.Lock()  # a TLS connection serves one thread at a time
        self._output, self._errors = bytearray(), b""

    def write(self, data: bytes) -> None:
        with self._in_use, self._translated():
            for start in range(0, len(data), _MESSAGE_BYTES):
                self._socket.send_binary(bytes([_STDIN]) + data[start : start + _MESSAGE_BYTES])

    def readline(self) -> bytes:
        searched = 0
        with self._translated():
            while (end := self._output.find(b"\n", searched) + 1) == 0:
                searched = len(self._output)
                self._receive()
        line, self._output = bytes(self._output[:end]), self._output[end:]
        return line

    def close(self) -> None:
        with self._in_use:
            self._socket.shutdown()

    def _receive(self) -> None:
        raw = self._socket.sock
        if raw is None:
            raise ConnectionError("the connection is closed")
        if not (isinstance(raw, ssl.SSLSocket) and raw.pending()) and not select.select([raw], [], [], 1)[0]:
            return
        with self._in_use:
            opcode, message = self._socket.recv_data(control_frame=True)
        if opcode == websocket.ABNF.OPCODE_CLOSE:
            raise ConnectionError("it has exited")
        if opcode == websocket.ABNF.OPCODE_BINARY and message[:1] == bytes([_STDOUT]):
            self._output += message[1:]
        elif opcode == websocket.ABNF.OPCODE_BINARY and message[:1] == bytes([_STDERR]):
            self._errors = (self._errors + message[1:])[-1000:]

    @contextlib.contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except (OSError, websocket.WebSocketException) as error:
            said = self._errors.decode(errors="replace").strip().rpartition("\n")[2]
            raise ConnectionError(f"lost Pod/{self._pod}: {said or error}") from error


@contextlib.contextmanager
def job_workers(
    client: Client, beside: str, sources: Mapping[str, str], count: int
) -> Iterator[Sequence[Attachment]]:
    """`count` workers made of `sources`, modelled on the engine's pod named `beside`."""
    engine_pod = client.get("Pod", beside)
    if engine_pod is None:
        raise FleetError(f"{beside} is gone")
    job = client.create(load_job(engine_pod, count))
    try:
        with contextlib.ExitStack() as stack:
            pods = _running_pods(client, job, count)
            workers = [stack.enter_context(contextlib.closing(Attachment(client, pod))) for pod in pods]
            for worker in workers:
                with contextlib.suppress(ConnectionError):  # the first task will find it gone, and say so
                    worker.write(json.dumps(dict(sources)).encode() + b"\n")
            yield workers
    finally:
        with contextlib.suppress(FleetError):  # it also deletes itself
            client.delete(job)


def load_job(engine_pod: Json, count: int) -> Json:
    engine, deployment = engine_of(engine_pod), names.label(engine_pod, names.DEPLOYMENT)
    container: Json = {
        **{key: engine[key] for key in ("image", "imagePullPolicy", "securityContext") if key in engine},
        "name": _CONTAINER,
        "command": ["python3", "-c", _BOOTSTRAP],
        "stdin": True,
        "stdinOnce": True,
        "workingDir": "/gpufleet",
        "volumeMounts": [{"name": "code", "mountPath": "/gpufleet"}],
        "env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}],  # CUDA images ask for every GPU
        # A worker uses one core at most, so this limit, which a quota may demand, never throttles it.
        "resources": {
            "requests": {"cpu": "250m", "memory": "128Mi"},
            "limits": {"cpu": "2", "memory": "2Gi"},
        },
    }
    near = {
        "labelSelector": {"matchLabels": {names.DEPLOYMENT: deployment}},
        "topologyKey": "kubernetes.io/hostname",
    }
    preference = {
        "preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "podAffinityTerm": near}]
    }
    pod = {
        **{key: engine_pod["spec"][key] for key in _KEPT_IN_POD if key in engine_pod["spec"]},
        "affinity": {"podAffinity": preference},
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": 1,
        "containers": [container],
        "volumes": [{"name": "code", "emptyDir": {}}],
    }
    labels = {"app.kubernetes.io/managed-by": names.FIELD_MANAGER, "app.kubernetes.io/component": "load-test"}
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"generateName": f"{deployment}-bench-", "labels": labels},
        "spec": {
            "parallelism": count,
            "completions": count,
            "backoffLimit": 0,
            "ttlSecondsAfterFinished": 30,
            "template": {"metadata": {"labels": labels}, "spec": pod},
        },
    }


def _running_pods(client: Client, job: Json, count: int) -> list[str]:
    start = time.monotonic()
    while (passed := time.monotonic() - start) < _START_SECONDS:
        pods = client.list("Pod", {"job-name": name_of(job)})
        for pod in pods:
            verdict = judge(pod)
            if verdict.fault and (verdict.fault != "unschedulable" or passed > _UNPLACED_SECONDS):
                raise FleetError(f"the load worker Pod/{name_of(pod)} cannot run: {verdict.reason}")
        if len(pods) < count and (refusal := _refusal(client, job)):
            raise FleetError(f"Job/{name_of(job)} cannot make its pods: {refusal}")
        if sum(dig(pod, "status", "phase") == "Running" for pod in pods) == count:
            return [name_of(pod) for pod in pods]
        time.sleep(0.5)
    raise FleetError(f"the pods of Job/{name_of(job)} did not start in {_START_SECONDS} s")


def _refusal(client: Client, job: Json) -> str | None:
    with contextlib.suppress(NotAllowedError):
        fields = f"involvedObject.uid={job['metadata']['uid']},reason=FailedCreate"
        return next((str(event["message"]) for event in client.list("Event", fields=fields)), None)
    return None
