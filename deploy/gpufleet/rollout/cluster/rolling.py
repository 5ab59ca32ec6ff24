"""Rolls deployments out side by side, and each one's GPU types one after another."""

import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor

from gpufleet.host.files import Json
from gpufleet.model.errors import FleetError, TransientError
from gpufleet.model.plan import Failure
from gpufleet.plan.cluster import names
from gpufleet.plan.cluster.deployments import DeploymentPlan
from gpufleet.plan.cluster.names import key_of
from gpufleet.plan.cluster.sizing import Share
from gpufleet.plan.cluster.snapshot import Snapshot
from gpufleet.plan.cluster.writes import Write
from gpufleet.rollout.cluster.waiting import RolloutError, View, Wait
from gpufleet.rollout.driver import Progress
from gpufleet.targets.cluster.lease import LockLostError
from gpufleet.targets.cluster.session import Session

POLL_SECONDS = 0.7
OUTAGE_SECONDS = 120  # of the API server, before a wait is given up

_DONE = {"create": "created", "update": "updated"}


class Roller:
    def __init__(self, session: Session, snapshot: Snapshot, progress: Progress) -> None:
        self._session, self._snapshot, self._progress = session, snapshot, progress
        self._view: View

    def roll(self, plans: Sequence[DeploymentPlan]) -> dict[str, Failure]:
        """The deployments that failed. One's failure stops no other."""
        failures: dict[str, Failure] = {}
        threads, probes = ThreadPoolExecutor(8), ThreadPoolExecutor(16)
        try:
            active = {plan.name: self._steps(plan, probes) for plan in plans}
            while active:
                turns = {name: threads.submit(next, steps, False) for name, steps in active.items()}
                for name, turn in turns.items():
                    try:
                        if turn.result():
                            continue
                    except LockLostError:
                        raise
                    except RolloutError as error:
                        failures[name] = error.failure
                    except FleetError as error:
                        failures[name] = Failure(subject=name, message=str(error))
                    del active[name]
                if active:
                    self._look()
        finally:
            threads.shutdown(cancel_futures=True)
            probes.shutdown(wait=False, cancel_futures=True)
        return failures

    def _steps(self, plan: DeploymentPlan, probes: Executor) -> Iterator[bool]:
        """Yields whenever it needs a new view."""
        shares = {share.workload.key: share for share in plan.shares}
        restarts = [write for write in plan.writes if write.step.action == "restart"]
        later = {write.step.subject for write in restarts}
        for pod in plan.failed_pods:
            self._session.writer.delete(pod)
        first = [write for write in plan.writes if write.step.subject not in later]
        yield from self._stage(first, [shares[key] for key in shares if key not in later], probes)
        # Together they would exceed maxUnavailable, which Kubernetes applies to each Deployment alone.
        for write in restarts:
            yield from self._stage([write], [shares[write.step.subject]], probes)
        yield from self._remove(plan)

    def _stage(self, writes: list[Write], shares: list[Share], probes: Executor) -> Iterator[bool]:
        for write in writes:
            self._session.write(write.body)
            step = write.step
            self._progress.event(
                f"{step.subject}: {step.detail if step.action == 'restart' else _DONE[step.action]}"
            )
        client, pods = self._session.client, self._snapshot.pods
        waits = [Wait(client, share.workload, pods, probes, self._progress) for share in shares]
        try:
            while waits:
                yield True
                waits = [wait for wait in waits if not wait.is_over(self._view)]
        finally:
            for share in shares:
                self._progress.waiting(share.workload.key, None)

    def _remove(self, plan: DeploymentPlan) -> Iterator[bool]:
        """Returns once the pods have drained, so that their GPUs are really free."""
        workloads = {names.name_of(item) for item in plan.stale if item["kind"] == "Deployment"}
        # The Service goes last: without it, connections that are open may be cut.
        for item in (item for item in plan.stale if item["kind"] == "Deployment"):
            self._session.writer.delete(item)
        deadline = time.monotonic() + max(map(_grace_seconds, plan.stale), default=0) + OUTAGE_SECONDS
        while workloads:
            if time.monotonic() > deadline:
                raise FleetError(
                    f"the pods of {', '.join(sorted(workloads))} are still there; see `kubectl get pods`"
                )
            self._progress.waiting(plan.name, "draining")
            yield True
            workloads = {name for name in workloads if self._view.pods[name]}
        self._progress.waiting(plan.name, None)
        for item in plan.stale:
            if item["kind"] != "Deployment":
                self._session.writer.delete(item)
            self._progress.event(f"{key_of(item)}: removed")

    def _look(self) -> None:
        deadline = time.monotonic() + OUTAGE_SECONDS
        while True:
            time.sleep(POLL_SECONDS)
            try:
                self._session.lock.check()
                self._view = View(self._session.client, self._snapshot.pool)
            except TransientError:
                if time.monotonic() > deadline:
                    raise
            else:
                return


def _grace_seconds(item: Json) -> int:
    return int(names.dig(item, "spec", "template", "spec", "terminationGracePeriodSeconds") or 0)
