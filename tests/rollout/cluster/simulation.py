"""A cluster in memory, for faults that would take a real one minutes each. tests/lab has the real one.

It has an API server, the Deployment and ReplicaSet controllers, a garbage collector and a scheduler, which
all catch up before each call. A revision's env says how it behaves: see VERDICT and DIES.
"""

import contextlib
import copy
import itertools
import json
import math
import threading
from types import SimpleNamespace

from gpufleet.host.probe import Health
from gpufleet.model.gates import Check, GateResult
from gpufleet.model.status import Endpoint
from gpufleet.plan.cluster import names
from gpufleet.plan.cluster.names import label
from gpufleet.plan.cluster.patch import patched
from gpufleet.plan.cluster.pods import gpus_in
from gpufleet.plan.cluster.scheduling import demands_of
from gpufleet.rollout.cluster.driver import ClusterDriver
from gpufleet.targets.cluster.client import ApiError, Client
from tests.lab.cluster_fleet import Events
from tests.plan.cluster.world import with_manager

VERDICT = "VERDICT"  # what the gates say of it, on the GPU type after the colon if there is one
DIES = "DIES"  # in every pod but a canary's
_COST = "controller.kubernetes.io/pod-deletion-cost"


class Killed(BaseException):
    """After it no call gets through, so no `finally` can tidy up."""


def killed_after(client, last_write):
    """Returns the list of its writes."""
    send, writes = client._send, []

    def until_killed(call, query, *rest):
        if len(writes) >= last_write:
            raise Killed
        reply = send(call, query, *rest)
        is_renewal = (call.verb, call.kind) == ("update", "Lease")
        if call.verb not in ("get", "list") and not query.get("dryRun") and not is_renewal:
            writes.append(call)
        return reply

    client._send = until_killed
    return writes


def verdict_of(env, hardware):
    verdict, _, where = env.get(VERDICT, "pass").partition(":")
    return verdict if where in ("", hardware) else "pass"


class ScriptedGates:
    def __init__(self, wanted, old, new, say, **options):
        self._name, self._launch, self.needs_baseline, self._measured = wanted.name, new, bool(old), False

    def measure(self, old):
        self._measured = True

    def judge(self, new, old=None):
        verdict = verdict_of(self._launch.env, self._launch.hardware)
        checks = (Check(name="scripted", verdict=verdict, old="measured" if old or self._measured else None),)
        about = {"deployment": self._name, "hardware": self._launch.hardware}
        return [GateResult(gate="answers", verdict=verdict, checks=checks, **about)]


class Simulation:
    def __init__(self, monkeypatch, nodes):
        self._items, self._numbers, self._turn = {}, itertools.count(), threading.RLock()
        self.events, self.fewest_serving, self.hung = Events(), math.inf, set()
        for node in nodes:
            self._put(node)
        login = SimpleNamespace(namespace="llm", source="", configuration=SimpleNamespace(host=""))
        monkeypatch.setattr(Client, "_connect", lambda client: setattr(client, "login", login))
        monkeypatch.setattr(Client, "_send", lambda _, *request: self._answer(*request))
        for target, value in {
            "targets.cluster.engines.connect": lambda *_: contextlib.nullcontext(Endpoint(url="", model="")),
            "targets.cluster.engines.examine": self._examine,
            "targets.cluster.engines.last_words": lambda *_: [],
            "targets.cluster.errands._FIRST_PAUSE": 0,
            "rollout.cluster.gating.Examination": ScriptedGates,
            "rollout.cluster.gating._PENDING_SECONDS": 0,
            "rollout.cluster.watching.POLL_SECONDS": 0,
            "rollout.cluster.waiting.PATIENCE_SECONDS": 2,
        }.items():
            monkeypatch.setattr(f"gpufleet.{target}", value)

    def apply(self, goal, last_write=math.inf):
        """The outcome, or None if the run was killed. Its lock has then expired."""
        driver = ClusterDriver(goal.pool)
        killed_after(driver.client, last_write)
        with contextlib.suppress(Killed):
            return driver.propose(goal).carry_out(self.events)
        for lease in self.all("Lease"):
            lease["spec"]["renewTime"] = "2000-01-01T00:00:00.000000Z"
        return None

    def steps(self, goal):
        return ClusterDriver(goal.pool).propose(goal).plan.steps

    def record(self, goal):
        return ClusterDriver(goal.pool).status([]).record.deployments["chat"]

    def all(self, kind):
        return [item for item in self._items.values() if item["kind"] == kind]

    def counts(self):
        return {names.name_of(item): item["spec"]["replicas"] for item in self.all("Deployment")}

    def serving(self):
        return [
            pod for pod in self.all("Pod") if _is_ready(pod) and label(pod, names.TRAFFIC) == names.ROUTED
        ]

    def _examine(self, client, pod, *_):
        return Health("hung" if names.name_of(pod) in self.hung else "ready", "simulated")

    def _answer(self, call, query, body, media, seconds):
        with self._turn:
            self._catch_up()
            return SimpleNamespace(data=json.dumps(self._handle(call, query, copy.deepcopy(body), media)))

    def _handle(self, call, query, body, media):
        live = self._items.get((call.kind, call.name))
        if call.verb == "list":
            wanted = dict(term.split("=") for term in query["labelSelector"].split(",") if term).items()
            items = [
                each for each in self.all(call.kind) if wanted <= each["metadata"].get("labels", {}).items()
            ]
            return {"items": items, "metadata": {}}
        if "apply" in media:
            item = patched(with_manager(body), {"metadata": {"uid": live and live["metadata"]["uid"]}})
            return item if query["dryRun"] else self._put(item)
        if call.verb == "create":
            return self._put(_finished(body) if call.kind == "Pod" else body)
        if live is None:
            raise ApiError(f"{call.kind}/{call.name} not found", 404)
        if call.verb == "delete":
            self._delete(live)
        elif call.verb != "get":
            return self._put(patched(live, body) if call.verb == "patch" else body)
        return live

    def _put(self, item):
        number, metadata = next(self._numbers), item["metadata"]
        metadata.setdefault("name", f"{metadata.get('generateName')}{number}")
        item["metadata"] = {"uid": f"{number:06}", "namespace": "llm", "resourceVersion": "1"} | metadata
        self._items[item["kind"], metadata["name"]] = item
        return item

    def _delete(self, item):
        del self._items[item["kind"], names.name_of(item)]
        for dependent in self._owned_by(item):
            self._delete(dependent)

    def _owned_by(self, owner):
        references = ((item, item["metadata"].get("ownerReferences", ())) for item in self._items.values())
        return [
            item for item, owners in references if any(each["uid"] == names.uid_of(owner) for each in owners)
        ]

    def _make(self, kind, owner, template, spec):
        own = {"generateName": f"{names.name_of(owner)}-", "ownerReferences": [{"uid": names.uid_of(owner)}]}
        return self._put({"kind": kind, "metadata": template["metadata"] | own, "spec": spec, "status": {}})

    def _catch_up(self):
        for deployment in self.all("Deployment"):
            self._roll(deployment)
        for replica_set in self.all("ReplicaSet"):
            self._keep_count(replica_set)
        self._schedule()
        for deployment in self.all("Deployment"):
            *old, new = map(self._owned_by, self._replica_sets(deployment))
            pods = [*itertools.chain(*old), *new]
            counts = {
                "replicas": len(pods),
                "updatedReplicas": len(new),
                "readyReplicas": sum(map(_is_ready, pods)),
            }
            deployment["status"] = {"observedGeneration": 1, **counts}
        self.fewest_serving = min(self.fewest_serving, len(self.serving()))
        for pod in self.serving():
            assert verdict_of(_env(pod), label(pod, names.HARDWARE)) == "pass", "a bad revision got traffic"

    def _replica_sets(self, deployment):
        """The current one is the last."""
        template, found = deployment["spec"]["template"], self._owned_by(deployment)
        if all(each["spec"]["template"] != template for each in found):
            found.append(
                self._make("ReplicaSet", deployment, template, {"replicas": 0, "template": template})
            )
        return sorted(found, key=lambda each: each["spec"]["template"] == template)

    def _roll(self, deployment):
        wanted, limits = (
            deployment["spec"]["replicas"],
            deployment["spec"]["strategy"].get("rollingUpdate", {}),
        )
        *old, new = self._replica_sets(deployment)
        ready = sum(_is_ready(pod) for each in (*old, new) for pod in self._owned_by(each))
        may_stop = max(0, ready - wanted + limits.get("maxUnavailable", wanted))
        for each in old:
            own = sum(map(_is_ready, self._owned_by(each)))
            each["spec"]["replicas"], may_stop = max(0, own - may_stop), max(0, may_stop - own)
        room = wanted + limits.get("maxSurge", 0) - sum(each["spec"]["replicas"] for each in old)
        new["spec"]["replicas"] = max(0, min(wanted, room))

    def _keep_count(self, replica_set):
        wanted, template = replica_set["spec"]["replicas"], replica_set["spec"]["template"]
        pods = self._owned_by(replica_set)
        pods.sort(key=lambda pod: (not _is_ready(pod), bool(names.annotation(pod, _COST)), names.uid_of(pod)))
        for pod in pods[wanted:]:
            self._delete(pod)
        for _ in range(wanted - len(pods)):
            self._make("Pod", replica_set, template, dict(template["spec"]))

    def _schedule(self):
        for pod in (pod for pod in self.all("Pod") if "nodeName" not in pod["spec"]):
            pod["status"] = {"conditions": [{"type": "PodScheduled", "reason": "Unschedulable"}]}
            for node in filter(demands_of(pod).admits, self.all("Node")):
                here = [
                    each for each in self.all("Pod") if each["spec"].get("nodeName") == names.name_of(node)
                ]
                if sum(map(gpus_in, [*here, pod])) <= int(node["status"]["allocatable"]["amd.com/gpu"]):
                    dies = DIES in _env(pod) and label(pod, names.TRACK) == names.STABLE
                    ready = {"conditions": [{"type": "Ready", "status": "True"}]}
                    pod["spec"]["nodeName"], pod["status"] = (
                        names.name_of(node),
                        _exited(3) if dies else ready,
                    )
                    break


def _is_ready(pod):
    return {"type": "Ready", "status": "True"} in pod["status"].get("conditions", ())


def _env(pod):
    return {each["name"]: each.get("value") for each in pod["spec"]["containers"][0]["env"]}


def _exited(code):
    state = {"terminated": {"exitCode": code}}
    return {
        "containerStatuses": [{"name": names.ENGINE, "imageID": "local", "restartCount": 0, "state": state}]
    }


def _finished(pod):
    return patched(pod, {"spec": {"nodeName": "any"}, "status": _exited(0) | {"phase": "Succeeded"}})
