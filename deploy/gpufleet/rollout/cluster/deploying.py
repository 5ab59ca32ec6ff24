"""One deployment's rollout: its canaries, then the rest, and the way back if either fails."""

import dataclasses

from msgspec.structs import replace

from gpufleet.host.files import Json
from gpufleet.model.errors import FleetError, TransientError
from gpufleet.model.plan import Failure
from gpufleet.model.record import DeploymentRecord
from gpufleet.plan.cluster.canaries import leftovers_of
from gpufleet.plan.cluster.deployments import DeploymentPlan, SecretValues, plan_objects
from gpufleet.plan.cluster.snapshot import Snapshot
from gpufleet.plan.goal import Goal, Wanted
from gpufleet.plan.history import finish_rollout, note_gates, note_undone
from gpufleet.plan.steering import steer
from gpufleet.rollout.cluster.gating import Gatekeeper
from gpufleet.rollout.cluster.rolling import Roller
from gpufleet.rollout.cluster.waiting import failure_of
from gpufleet.rollout.driver import Progress
from gpufleet.targets.cluster import routing
from gpufleet.targets.cluster.client import NotAllowedError
from gpufleet.targets.cluster.lease import LockLostError
from gpufleet.targets.cluster.observe import observe
from gpufleet.targets.cluster.session import Session


class Deployer:
    """Threads share it, one for each deployment. One's failure stops no other."""

    def __init__(
        self,
        session: Session,
        goal: Goal,
        secrets: SecretValues,
        roller: Roller,
        gates: Gatekeeper,
        progress: Progress,
    ) -> None:
        self._session, self._goal, self._secrets = session, goal, secrets
        self._roller, self._gates, self._progress = roller, gates, progress
        self.failures: list[Failure] = []
        self.decisions: list[str] = []
        self.restored: dict[str, str] = {}

    def deploy(self, plan: DeploymentPlan) -> None:
        assert plan.wanted
        try:
            if self._roll_out(plan, plan.wanted):
                self._session.note(plan.name, lambda record: _finished(record, plan))
                return
        except LockLostError:
            raise
        except FleetError as error:
            self.failures.append(failure := failure_of(plan.name, error))
            if isinstance(error, TransientError | NotAllowedError):
                # That says nothing about the revision, so the next run goes on with it.
                self.restore(plan, revision=False)
                return
            reason = f"{failure.subject}: {failure.message}"
            self._session.note(plan.name, lambda record: finish_rollout(record, "failed", reason))
        finally:
            self._roller.givers.discard(plan.name)
        latest = self._session.recorded(plan.name).latest
        if latest and latest.is_unsettled and not plan.wanted.replay:
            self.restore(plan)

    def restore(self, plan: DeploymentPlan, revision: bool = True) -> None:
        """Removes its canaries. With `revision`, the last good one runs again, with the counts it had."""
        try:
            self._roller.clear(plan.name, leftovers_of(self._observe(plan), plan.name))
            good = self._session.recorded(plan.name).last_good
            if revision and good:
                self._replay(plan)
                self.restored[plan.name] = good.revision
                self._progress.event(f"{plan.name}: revision {good.revision} runs again")
            if revision:
                self._session.note(plan.name, note_undone)
        except LockLostError:
            raise
        except FleetError as error:
            failure = failure_of(plan.name, error)
            self.failures.append(replace(failure, message=f"undoing failed too: {failure.message}"))

    def _roll_out(self, plan: DeploymentPlan, wanted: Wanted) -> bool:
        """Every canary passes before any stable Deployment changes, so that a rejection costs little."""
        self._write_around(plan)
        passed: dict[str, tuple[Json, Json]] = {}
        for canary in plan.canaries:
            results, running = self._gates.try_canary(wanted, canary)
            self._session.note(plan.name, lambda record: note_gates(record, results))  # noqa: B023
            latest = self._session.recorded(plan.name).latest
            assert latest
            if latest.is_rejected or not running:
                self._report(plan.name, latest.revision, latest.verdict == "failed", str(latest.reason))
                return False
            routing.route(self._session.writer, running[1])
            passed[canary.share.workload.key] = running
        self._roller.roll(plan, passed)
        return True

    def _report(self, name: str, revision: str, failed: bool, reason: str) -> None:
        if failed:
            self.failures.append(Failure(subject=name, message=f"revision {revision} is rejected: {reason}"))
        else:
            self.decisions.append(
                f"{name}: {reason}; apply again, or let it through with `gates.accept: {revision}`"
            )

    def _replay(self, plan: DeploymentPlan) -> None:
        steered = steer(self._holding(plan), self._session.record)
        pins = steered.record.deployments[plan.name].pins
        self._session.note(plan.name, lambda record: replace(record, pins=pins))
        snapshot = dataclasses.replace(self._observe(plan), record=steered.record)
        planned = plan_objects(steered.goal, snapshot, self._secrets, {plan.name: plan.running})
        if planned.blockers:
            raise FleetError("; ".join(planned.blockers))
        self._roller.know(snapshot.pods)
        for back in planned.deployments:
            self._write_around(back)
            self._roller.roll(back)
            self._session.note(plan.name, lambda record: _with_objects(record, back))  # noqa: B023

    def _write_around(self, plan: DeploymentPlan) -> None:
        """The Service and the budget, which no revision changes."""
        for write in plan.writes:
            if write.body["kind"] != "Deployment":
                self._roller.write(write)

    def _holding(self, plan: DeploymentPlan) -> Goal:
        wanted = tuple(each for each in self._goal.deployments if each.name == plan.name)
        held, declared = frozenset([plan.name]), self._goal.declared
        return Goal(pool=self._goal.pool, deployments=wanted, declared=declared, held=held)

    def _observe(self, plan: DeploymentPlan) -> Snapshot:
        return observe(self._session.client, self._holding(plan))


def _finished(record: DeploymentRecord, plan: DeploymentPlan) -> DeploymentRecord:
    """A run that only replays the last good revision has thereby undone a rejected one."""
    replays = plan.wanted is not None and plan.wanted.replay and not plan.wanted.rolls_back
    return _with_objects(note_undone(record) if replays else finish_rollout(record, "good"), plan)


def _with_objects(record: DeploymentRecord, plan: DeploymentPlan) -> DeploymentRecord:
    return replace(record, objects=tuple(sorted(plan.keys)))
