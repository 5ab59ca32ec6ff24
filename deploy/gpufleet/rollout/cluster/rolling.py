"""Writes a deployment's objects and waits for their pods. Its GPU types are replaced one after another."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from msgspec.structs import replace

from gpufleet.host.files import Json
from gpufleet.model.errors import FleetError
from gpufleet.plan.cluster import readiness
from gpufleet.plan.cluster.canaries import Leftovers
from gpufleet.plan.cluster.counts import full_count
from gpufleet.plan.cluster.deployments import DeploymentPlan
from gpufleet.plan.cluster.names import key_of, name_of, uid_of
from gpufleet.plan.cluster.patch import patched
from gpufleet.plan.cluster.pods import judge, restarts
from gpufleet.plan.cluster.sizing import Share
from gpufleet.plan.cluster.workload import UNROUTE_SECONDS, Workload
from gpufleet.plan.cluster.writes import Write, scaled
from gpufleet.rollout.cluster.waiting import Wait
from gpufleet.rollout.cluster.watching import OUTAGE_SECONDS, View, Watch
from gpufleet.rollout.driver import Progress
from gpufleet.targets.cluster import routing
from gpufleet.targets.cluster.session import Session

_DONE = {"create": "created", "update": "updated"}
_HANDOVER_SECONDS = 20

# By the stable Deployment's key: the canary that has passed, as its Deployment and its pod.
Passed = Mapping[str, tuple[Json, Json]]


class Roller:
    """Threads share it. Its methods raise RolloutError where a pod will never serve."""

    def __init__(self, session: Session, progress: Progress) -> None:
        self._session, self._progress, self._watch = session, progress, Watch(session)
        self._probes = ThreadPoolExecutor(16)
        self._known_restarts: dict[str, int] = {}
        self.givers: set[str] = set()  # the deployments that have yet to give GPUs back

    def close(self) -> None:
        self._probes.shutdown(wait=False, cancel_futures=True)

    def know(self, pods: Iterable[Json]) -> None:
        """What these pods have been through so far is no failure of this run's."""
        self._known_restarts |= {uid_of(pod): restarts(pod) for pod in pods}

    def write(self, write: Write) -> None:
        self._session.write(write.body)
        step = write.step
        self._progress.event(f"{step.subject}: {_DONE.get(step.action, step.detail)}")

    def roll(self, plan: DeploymentPlan, passed: Passed | None = None) -> None:
        """The Deployments, and then what is to go."""
        passed = passed or {}
        writes = {write.step.subject: write for write in plan.writes}
        for pod in plan.failed_pods:
            # A hung engine would sit out its whole grace period, and finish no request in it.
            hurry = {"gracePeriodSeconds": UNROUTE_SECONDS} if judge(pod).state == "ready" else {}
            self._session.writer.delete(pod, **hurry)
        together = [share for share in plan.shares if not share.restarts]
        for share in together:
            if write := writes.get(share.workload.key):
                self._promote(write, share, passed)
        self.wait([share.workload for share in together], passed)
        # Together they would exceed maxUnavailable, which Kubernetes applies to each Deployment alone.
        for share in (share for share in plan.shares if share.restarts):
            self._replace(writes[share.workload.key], share, passed)
        self.await_gone([canary for canary, _ in passed.values()], plan.name)
        self._forget(plan.name, [canary for canary, _ in passed.values()])
        self.remove(plan.name, plan.stale)

    def wait(self, workloads: Sequence[Workload], passed: Passed | None = None) -> list[Json]:
        """Returns their pods, once each has generated a token."""
        client, serving = self._session.client, [uid_of(pod) for _, pod in (passed or {}).values()]
        waits = [
            Wait(client, workload, self._known_restarts, serving, self._probes, self._progress)
            for workload in workloads
        ]
        try:
            pending = waits
            while pending:
                view = self._watch.look()
                is_owed_room = bool(self.givers - {workloads[0].deployment.name})
                pending = [wait for wait in pending if not wait.is_over(view, is_owed_room)]
        finally:
            for workload in workloads:
                self._progress.waiting(workload.key, None)
        return [pod for wait in waits for pod in wait.pods]

    def remove(self, deployment: str, items: Sequence[Json]) -> None:
        """Returns once the pods have drained, so that their GPUs are really free."""
        workloads = [item for item in items if item["kind"] == "Deployment"]
        for item in workloads:
            self._session.writer.delete(item)
        self.await_gone(workloads, deployment)
        # The Service goes last: without it, connections that are open may be cut.
        for item in items:
            if item not in workloads:
                self._session.writer.delete(item)
            self._progress.event(f"{key_of(item)}: removed")

    def clear(self, deployment: str, leftovers: Leftovers) -> None:
        give_back(self._session, leftovers)
        self.await_gone(leftovers.canaries, deployment)
        self._forget(deployment, leftovers.canaries)

    def await_gone(self, workloads: Sequence[Json], subject: str) -> None:
        if workloads:
            grace = max(
                item["spec"]["template"]["spec"]["terminationGracePeriodSeconds"] for item in workloads
            )
            self.drain(
                subject, grace, lambda view: [pod for item in workloads for pod in view.pods[name_of(item)]]
            )

    def drain(self, subject: str, grace_seconds: int, remaining: Callable[[View], list[Json]]) -> None:
        deadline = time.monotonic() + grace_seconds + OUTAGE_SECONDS
        try:
            while pods := remaining(self._watch.look()):
                if time.monotonic() > deadline:
                    raise FleetError(f"{key_of(pods[0])} is still there; see `kubectl describe pod`")
                self._progress.waiting(subject, f"{len(pods)} draining")
        finally:
            self._progress.waiting(subject, None)

    def _replace(self, write: Write, share: Share, passed: Passed) -> None:
        # Given a higher count with the new template, Kubernetes would first start more of the old pods.
        # And a count that was lent to a canary must be named, even if an autoscaler owns it otherwise.
        lent = share.workload.key in passed and share.lends
        count = {"spec": {"replicas": share.count - share.growth}} if share.growth or lent else {}
        self._promote(Write(patched(write.body, count), write.step), share, passed)
        self.wait([share.workload], passed)
        if share.growth:
            self._session.write(write.body)
            self.wait([share.workload], passed)

    def _promote(self, write: Write, share: Share, passed: Passed) -> None:
        """The canary's pod becomes the first of the new ones, which saves loading the model again."""
        self.write(write)
        if share.workload.key in passed:
            canary, pod = passed[share.workload.key]
            if heir := self._heir(share.workload):
                routing.hand_over(self._session.writer, pod, heir)
            self._session.writer.delete(canary)

    def _heir(self, workload: Workload) -> Json | None:
        """It has asked for a pod of its own by then, and gives that up again as the one that is not ready."""
        deadline, pause = time.monotonic() + _HANDOVER_SECONDS, 0.02
        while time.monotonic() < deadline:
            time.sleep(pause := min(pause * 1.5, 1))
            for replica_set in self._session.client.list("ReplicaSet", workload.selector):
                if readiness.wants_pods_of(replica_set, workload.inputs):
                    return replica_set
        return None

    def _forget(self, deployment: str, items: Sequence[Json]) -> None:
        gone = set(map(key_of, items))
        if gone:
            self._session.note(
                deployment,
                lambda old: replace(old, objects=tuple(key for key in old.objects if key not in gone)),
            )


def give_back(session: Session, leftovers: Leftovers) -> None:
    """Returns to users what a canary took. It waits for nothing, so that it can follow a Ctrl-C."""
    for pod in leftovers.held_out:
        routing.route(session.writer, pod)
    for item in leftovers.canaries:
        session.writer.delete(item)
    for item in leftovers.lenders:
        session.writer.apply(scaled(item, full_count(item)))
