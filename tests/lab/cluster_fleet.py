"""Documents for the lab's cluster, applied by a service account that has only the documented RBAC."""

import contextlib
import http.client
import json
import sys
import threading
import time
from importlib import resources

import yaml
from msgspec.structs import replace

from gpufleet.cli.common import load, select
from gpufleet.plan.cluster.patch import patched
from gpufleet.rollout.driver import open_driver
from tests import standin
from tests.lab.rig.system import run

MI300X = {"amd.com/gpu.device-id": "74a1"}
MI355X = {"amd.com/gpu.device-id": "75a3"}
MODEL = "org/model"
NONSENSE = " zq"  # what users get from a stand-in with STANDIN_NONSENSE
QUICK_GATES = {"answers": {"longPromptTokens": 256}}


def wrapped(folder, script):
    """A profile's fields that run a line of shell before the engine, with a folder of the test's mounted."""
    command = ["sh", "-c", f'{script}; exec vllm serve "$@"', "sh"]
    return {"engine": {"command": command}, "mounts": [{"host": str(folder)}]}


def rbac(file, namespace):
    text = (resources.files("gpufleet.manifests") / file).read_text()
    return list(yaml.safe_load_all(text.replace("llm", namespace)))


class Events(list):
    """`react` is called with each, in the thread of the run."""

    def react(self, text):
        pass

    def event(self, text):
        self.append(text)
        self.react(text)

    def waiting(self, subject, text):
        pass


class Fleet:
    """One profile, pool and deployment, called chat, on a node with eight MI300X. Gates cost seconds."""

    def __init__(self, cluster, namespace, folder, gated=False):
        self.cluster, self.namespace, self.path = cluster, namespace, folder / "fleet.yaml"
        self.events = Events()
        self.specs = {}
        cluster.set_node(MI300X, {"amd.com/gpu": 8})
        self.grant("rbac.yaml")
        login = cluster.service_account_kubeconfig("gpufleet", namespace)
        self.edit(
            profile={"model": MODEL, "engine": {"image": "localhost/standin:1", "version": "0.32.0"}},
            pool={"kubernetes": {"kubeconfig": str(login)}},
            deployment={"profile": "chat", "pool": "chat", "rollout": {"gates": {"answers": gated}}},
        )

    def grant(self, file):
        self.cluster.apply(*rbac(file, self.namespace), namespace=self.namespace)

    def edit(self, name="chat", **changes):
        """Merges into the spec of the profile, pool, deployment, host profile or load test. None removes."""
        kinds = {
            "profile": "ModelProfile",
            "pool": "Pool",
            "deployment": "ModelDeployment",
            "host": "HostProfile",
            "load": "LoadTest",
        }
        self.specs = patched(
            self.specs, {f"{kinds[kind]}/{name}": change for kind, change in changes.items()}
        )
        documents = (
            {"apiVersion": "gpufleet/v1", "kind": kind, "metadata": {"name": name}, "spec": spec}
            for key, spec in self.specs.items()
            for kind, name in [key.split("/")]
        )
        self.path.write_text("\n---\n".join(map(json.dumps, documents)))

    def goal(self, **options):
        (goal,) = select(load([str(self.path)]), None, None)
        return replace(goal, **{"offline": True, **options})

    def propose(self, **options):
        goal = self.goal(**options)
        return open_driver(goal.pool).propose(goal)

    def plan(self, **options):
        return self.propose(**options).plan

    def steps(self, **options):
        return [(step.action, step.subject) for step in self.plan(**options).steps]

    def attempt(self, **options):
        return self.propose(**options).carry_out(self.events)

    def apply(self, **options):
        outcome = self.attempt(**options)
        assert outcome.failures == (), outcome
        return outcome

    def destroy(self):
        return self.apply(deployments=(), destroy=self.goal().declared)

    def status(self):
        goal = self.goal()
        return open_driver(goal.pool).status([each.deployment for each in goal.deployments])

    def command(self, verb, *flags):
        return [f"{sys.prefix}/bin/gpufleet", verb, str(self.path), "--offline", *flags]

    def cli(self, verb, *flags, **options):
        return run(*self.command(verb, *flags), **options)

    def kubectl(self, *arguments, **options):
        return self.cluster.kubectl("--namespace", self.namespace, *arguments, **options)

    def get(self, *arguments):
        return self.cluster.get("--namespace", self.namespace, *arguments)

    def create(self, *objects):
        self.cluster.apply(*objects, namespace=self.namespace)

    def pods(self, deployment="chat"):
        return self.get("pods", f"--selector=gpufleet/deployment={deployment}")["items"]

    def pod_names(self, deployment="chat"):
        return {pod["metadata"]["name"] for pod in self.pods(deployment)}

    def versions(self):
        """Of every object that gpufleet could have made."""
        kinds = "deployments,services,poddisruptionbudgets,secrets,configmaps,leases,pods"
        found = self.get(kinds, "--selector=gpufleet/pool")["items"]
        return {
            f"{item['kind']}/{item['metadata']['name']}": item["metadata"]["resourceVersion"]
            for item in found
        }

    def recorded(self):
        return self.status().record.deployments["chat"]

    def verdicts(self):
        return [each.verdict for each in self.recorded().history]

    def service_address(self, name="chat"):
        return self.get(f"service/{name}")["spec"]["clusterIP"]

    def engine(self, pod, path, body=None):
        return standin.call(f"http://{pod['status']['podIP']}:8000/standin/{path}", body)


def stream(address, tokens, port=8000):
    """How one streamed completion ended: "complete", or what went wrong."""
    body = json.dumps(
        {"model": MODEL, "prompt": "Hi", "max_tokens": tokens, "ignore_eos": True, "stream": True}
    )
    with contextlib.closing(http.client.HTTPConnection(address, port, timeout=30)) as connection:
        try:
            connection.request("POST", "/v1/completions", body, {"Content-Type": "application/json"})
            reply = connection.getresponse()
            text = reply.read().decode()
        except (OSError, http.client.HTTPException) as error:
            return repr(error)
    if NONSENSE in text:
        return "nonsense"
    return (
        "complete" if text.count('"text"') == tokens and "[DONE]" in text else f"{reply.status} {text[-200:]}"
    )


@contextlib.contextmanager
def streaming_load(streams):
    """One client for each address and length streams without a pause. Yields how their requests ended."""
    endings, stop, deadline = [], threading.Event(), time.monotonic() + 240

    def client(address, tokens):
        while not stop.wait(0.02) and time.monotonic() < deadline:
            endings.append(stream(address, tokens))

    clients = [threading.Thread(target=client, args=each) for each in streams]
    for each in clients:
        each.start()
    try:
        yield endings
    finally:
        stop.set()
        for each in clients:
            each.join()
