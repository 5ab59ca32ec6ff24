"""Starts a canary where users' requests cannot reach it, and has the gates judge it."""

import time
from collections.abc import Sequence

from msgspec.structs import replace

from gpufleet.gates.examination import Examination
from gpufleet.host.files import Json
from gpufleet.model.errors import FleetError
from gpufleet.model.gates import GateResult
from gpufleet.model.launch import Launch
from gpufleet.plan.cluster.canaries import Canary, canary_object
from gpufleet.plan.cluster.names import name_of, uid_of
from gpufleet.plan.cluster.pods import is_leaving
from gpufleet.plan.cluster.workload import Workload
from gpufleet.plan.cluster.writes import scaled
from gpufleet.plan.goal import Goal, Wanted
from gpufleet.rollout.cluster.contenders import Arena
from gpufleet.rollout.cluster.rolling import Roller
from gpufleet.rollout.driver import Progress
from gpufleet.targets.cluster import routing
from gpufleet.targets.cluster.session import Session

_PENDING_SECONDS = 0.5


class Gatekeeper:
    def __init__(self, session: Session, goal: Goal, roller: Roller, progress: Progress) -> None:
        self._session, self._offline, self._roller, self._progress = session, goal.offline, roller, progress
        self._arena = Arena(session, goal.pool, progress)
        self.results: list[GateResult] = []

    def try_canary(self, wanted: Wanted, canary: Canary) -> tuple[list[GateResult], tuple[Json, Json] | None]:
        """The verdicts, and the canary's Deployment and pod if it came to that."""
        workload, good = canary.workload, self._session.recorded(wanted.name).last_good
        old = good.launches[workload.launch.hardware] if good and canary.baseline else None
        examination = self.examination(wanted, old, workload.launch)
        baseline = canary.baseline if examination.needs_baseline else None
        if baseline and canary.displaced:
            if trouble := self.measure(wanted, examination, baseline, canary.may_hold_out):
                return trouble, None
            baseline = None
        item = self.create(workload)
        if canary.share.lends:
            self._displace(canary)
        (pod,) = self._roller.wait([workload])
        pods = [pod, baseline] if baseline else [pod]
        return self.judge(wanted, examination, pods, canary.may_hold_out), (item, pod)

    def examination(
        self, wanted: Wanted, old: Launch | None, new: Launch, like_hardware: bool = True
    ) -> Examination:
        say = self._arena.sayer(wanted)
        return Examination(wanted, old, new, say, offline=self._offline, like_hardware=like_hardware)

    def measure(
        self, wanted: Wanted, examination: Examination, pod: Json, hold_out: bool
    ) -> list[GateResult]:
        """Nothing, or why the pod could not be measured."""
        try:
            with self._arena.admit(wanted, pod, hold_out=hold_out) as (old,):
                examination.measure(old)
        except FleetError as error:
            return self._told([examination.inconclusive(error)])
        self._progress.event(f"{name_of(pod)} has been measured")
        return []

    def judge(
        self, wanted: Wanted, examination: Examination, pods: Sequence[Json], hold_out: bool
    ) -> list[GateResult]:
        """The candidate's pod, and then the baseline's if that still runs."""
        try:
            with self._arena.admit(wanted, *pods, hold_out=hold_out) as contenders:
                results = examination.judge(*contenders)
        except FleetError as error:
            results = [examination.inconclusive(error)]
        return self._told(results)

    def create(self, workload: Workload, node: str | None = None) -> Json:
        self._session.note(
            workload.deployment.name,
            lambda old: replace(old, objects=tuple(sorted({*old.objects, workload.key}))),
        )
        item = self._session.write(canary_object(workload, node))
        self._progress.event(f"{workload.key}: created, with no traffic")
        return item

    def _displace(self, canary: Canary) -> None:
        share, leaving = canary.share, set(map(uid_of, canary.displaced))
        assert share.live
        for pod in canary.displaced:
            routing.hold_out(self._session.writer, pod)
            self._progress.event(f"{name_of(pod)} stops, to make room for the canary")
        # Lets the controllers see which pods are to go, and the canary's pod queue first for their GPUs.
        time.sleep(_PENDING_SECONDS)
        self._session.writer.apply(scaled(share.live, canary.staying, share.live_count))
        self._roller.drain(
            share.workload.key,
            share.live["spec"]["template"]["spec"]["terminationGracePeriodSeconds"],
            lambda view: [
                pod for pod in view.pods[share.workload.name] if uid_of(pod) in leaving and is_leaving(pod)
            ],
        )

    def _told(self, results: list[GateResult]) -> list[GateResult]:
        self._session.check()  # what a run that has ended found is no verdict
        self.results += results
        for result in results:
            self._progress.event(f"{result.deployment}: {result.summary}")
        return results
