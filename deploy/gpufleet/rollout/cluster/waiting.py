"""Waits until a Deployment's pods all generate tokens, and gives up as soon as one never will."""

import re
import time
from collections.abc import Iterable, Mapping
from concurrent.futures import Executor, Future

from gpufleet.engine.failures import explain_exit, last_lines
from gpufleet.host.files import Json
from gpufleet.host.probe import Health
from gpufleet.model.errors import FleetError
from gpufleet.model.plan import Failure
from gpufleet.plan.cluster import readiness
from gpufleet.plan.cluster.names import dig, name_of, uid_of
from gpufleet.plan.cluster.pods import Judgement, is_finished, is_leaving, judge, node_of
from gpufleet.plan.cluster.workload import Workload
from gpufleet.rollout.cluster.watching import View
from gpufleet.rollout.driver import Progress
from gpufleet.targets.cluster import engines
from gpufleet.targets.cluster.client import Client

_PROBE_SECONDS = 15
# The scheduler and the controllers try again a few seconds after room is made.
PATIENCE_SECONDS = 12
_HOPELESS_MOUNT = re.compile(r"not found|type check failed")


class RolloutError(FleetError):
    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message)
        self.failure = failure


def failure_of(deployment: str, error: FleetError) -> Failure:
    return (
        error.failure if isinstance(error, RolloutError) else Failure(subject=deployment, message=str(error))
    )


class Wait:
    def __init__(
        self,
        client: Client,
        workload: Workload,
        known_restarts: Mapping[str, int],
        serving: Iterable[str],
        probes: Executor,
        progress: Progress,
    ) -> None:
        self._client, self._workload, self._probes, self._progress = client, workload, probes, progress
        self._known_restarts = dict(known_restarts)  # by uid, as is the rest
        self._probing: dict[str, Future[Health]] = {}
        self._serving = set(serving)
        self._doubts: dict[str, str] = {}  # why a pod that Kubernetes calls ready is not
        self._troubled_since: dict[str, float] = {}
        self._milestones: set[tuple[str, str]] = set()
        self._advanced = time.monotonic()
        self._room_may_come = False
        self.pods: list[Json] = []

    def is_over(self, view: View, is_owed_room: bool) -> bool:
        """Raises RolloutError where waiting longer is no use. Another deployment may yet free GPUs."""
        self._room_may_come = view.room_is_coming or is_owed_room
        workload = self._workload
        deployment = view.deployments.get(workload.key)
        if deployment is None:
            raise RolloutError(Failure(subject=workload.key, message="it was deleted meanwhile"))
        pods = self.pods = self._current_pods(deployment, view)
        pending = [(pod, judgement) for pod in pods if (judgement := self._judge(pod)).state != "ready"]
        leaving, wanted = view.leaving[workload.name], deployment["spec"]["replicas"]
        if readiness.is_complete(deployment) and len(pods) == wanted and not pending and not leaving:
            self._progress.waiting(workload.key, None)
            return True
        doing = pending[0][1].reason if pending else f"{len(leaving)} draining" if leaving else "rolling out"
        self._progress.waiting(workload.key, f"{len(pods) - len(pending)} of {wanted} ready; {doing}")
        self._check_clock(pods, leaving, pending)
        return False

    def _current_pods(self, deployment: Json, view: View) -> list[Json]:
        key, name = self._workload.key, self._workload.name
        if dig(deployment, "spec", "paused") and not readiness.is_complete(deployment):
            raise RolloutError(
                Failure(
                    subject=key, message=f"someone paused it; run `kubectl rollout resume deployment/{name}`"
                )
            )
        replica_set = readiness.current_replica_set(deployment, view.replica_sets[name])
        if replica_set is None:
            return []
        refusal = readiness.refusal(replica_set)
        if self._has_lasted(key, bool(refusal) and not self._room_may_come):
            raise RolloutError(Failure(subject=key, message=str(refusal)))
        own = [pod for pod in view.pods[name] if readiness.is_owned_by(pod, replica_set)]
        return [pod for pod in own if not is_leaving(pod) and not self._is_old_news(pod)]

    def _is_old_news(self, pod: Json) -> bool:
        """An evicted pod lingers after it has been replaced."""
        return is_finished(pod) and uid_of(pod) in self._known_restarts

    def _judge(self, pod: Json) -> Judgement:
        judgement = judge(pod, self._known_restarts.get(uid_of(pod), 0))
        if judgement.state == "ready":
            return self._probe(pod)
        self._serving.discard(uid_of(pod))
        if judgement.fault == "unschedulable":
            room_may_come = self._room_may_come or self._workload.cluster.nodes_on_demand
            if self._has_lasted(uid_of(pod), not room_may_come):
                raise self._failure(pod, judgement)
        elif judgement.fault:
            raise self._failure(pod, judgement)
        elif self._has_lasted(
            f"{uid_of(pod)} starts", bool(node_of(pod)) and dig(pod, "status", "phase") == "Pending"
        ):
            self._check_mounts(pod)
        return judgement

    def _probe(self, pod: Json) -> Judgement:
        uid = uid_of(pod)
        if uid in self._probing and self._probing[uid].done():
            health = self._probing.pop(uid).result()
            if health.state == "failed":
                raise self._failure(pod, Judgement("failed", health.reason))
            if health.state == "ready":
                self._serving.add(uid)
                self._progress.event(f"{name_of(pod)} is ready on {node_of(pod)}: {health.reason}")
            self._doubts[uid] = health.reason
        if uid in self._serving:
            return Judgement("ready")
        if uid not in self._probing:
            self._probing[uid] = self._probes.submit(engines.examine, self._client, pod, _PROBE_SECONDS)
        return Judgement("starting", self._doubts.get(uid, "asking for a token"))

    def _check_mounts(self, pod: Json) -> None:
        """A volume that cannot be mounted shows in events only."""
        del self._troubled_since[f"{uid_of(pod)} starts"]
        for event in self._client.list(
            "Event", fields=f"involvedObject.uid={uid_of(pod)},reason=FailedMount"
        ):
            if _HOPELESS_MOUNT.search(event["message"]):
                raise self._failure(pod, Judgement("failed", event["message"]))

    def _has_lasted(self, subject: str, is_troubled: bool) -> bool:
        if not is_troubled:
            self._troubled_since.pop(subject, None)
            return False
        return (
            time.monotonic() - self._troubled_since.setdefault(subject, time.monotonic()) > PATIENCE_SECONDS
        )

    def _check_clock(
        self, pods: list[Json], leaving: list[Json], pending: list[tuple[Json, Judgement]]
    ) -> None:
        """Each stage of each pod gets the whole start timeout, so a long rollout is no failure."""
        reached = {(uid_of(pod), dig(pod, "status", "phase")) for pod in pods} | {
            (uid, "serving") for uid in self._serving
        }
        if leaving or not reached <= self._milestones:
            self._milestones |= reached
            self._advanced = time.monotonic()
        limit = self._workload.launch.start_seconds
        if time.monotonic() - self._advanced > (limit if pending else max(limit, 2 * PATIENCE_SECONDS)):
            late = f"not ready within the startTimeout of {limit:g} s"
            if pending:
                pod, judgement = pending[0]
                raise self._failure(pod, judgement._replace(reason=f"{late} ({judgement.reason})"))
            raise RolloutError(Failure(subject=self._workload.key, message=late))

    def _failure(self, pod: Json, judgement: Judgement) -> RolloutError:
        log = engines.last_words(self._client, pod, judgement) if node_of(pod) else []
        return RolloutError(
            Failure(subject=name_of(pod), message=explain_exit(judgement.reason, log), log=last_lines(log))
        )
