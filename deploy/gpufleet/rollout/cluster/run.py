"""One apply, rollback, destroy or drain on a Kubernetes pool, while it holds the lock."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus

from msgspec.structs import replace

from gpufleet.model.errors import FleetError, InputError
from gpufleet.model.plan import Failure, Outcome
from gpufleet.model.record import DeploymentRecord, Pins
from gpufleet.plan.cluster.canaries import leftovers_of
from gpufleet.plan.cluster.deployments import DeploymentPlan, SecretValues
from gpufleet.plan.cluster.names import key_of
from gpufleet.plan.cluster.planner import ClusterPlan, plan_cluster
from gpufleet.plan.cluster.snapshot import Snapshot
from gpufleet.plan.cluster.trials import interrupted_trial
from gpufleet.plan.cluster.writes import Write, scaled
from gpufleet.plan.goal import Goal
from gpufleet.plan.history import begin_rollout
from gpufleet.rollout.cluster.deploying import Deployer
from gpufleet.rollout.cluster.fetching import fetch
from gpufleet.rollout.cluster.gating import Gatekeeper
from gpufleet.rollout.cluster.nodes import NodeWork
from gpufleet.rollout.cluster.pinning import Pinner
from gpufleet.rollout.cluster.rolling import Roller, give_back
from gpufleet.rollout.cluster.threads import side_by_side
from gpufleet.rollout.cluster.trials import Trials
from gpufleet.rollout.cluster.waiting import failure_of
from gpufleet.rollout.driver import Progress, now, operator
from gpufleet.targets.cluster.client import ApiError
from gpufleet.targets.cluster.lease import LockLostError
from gpufleet.targets.cluster.observe import observe
from gpufleet.targets.cluster.session import Session

_INVALID = (HTTPStatus.BAD_REQUEST, HTTPStatus.UNPROCESSABLE_ENTITY, HTTPStatus.INTERNAL_SERVER_ERROR)


class Run:
    def __init__(
        self,
        goal: Goal,
        snapshot: Snapshot,
        planned: ClusterPlan,
        secrets: SecretValues,
        session: Session,
        progress: Progress,
    ) -> None:
        self._goal, self._snapshot, self._planned, self._secrets = goal, snapshot, planned, secrets
        self._session, self._progress = session, progress
        self._changing = {plan.name for plan in planned.objects.changing} | planned.leftovers.keys()
        self._decisions = planned.plan.decisions  # later plans no longer read the nodes
        self._failures: list[Failure] = []
        self._roller = Roller(session, progress)
        self._gates = Gatekeeper(session, goal, self._roller, progress)
        self._deployer = Deployer(session, goal, secrets, self._roller, self._gates, progress)
        self._work = NodeWork(session, goal.pool, progress)
        self._trials = Trials(session, goal, self._work, self._roller, self._gates)

    def carry_out(self) -> Outcome:
        self._roller.know(self._snapshot.pods)
        try:
            self._try_dry()
            self._session.save(self._planned.record)
            self._recover()
            self._record_intent()
            if self._prepare() and self._remove() and self._work_on_nodes():
                self._deploy()
        except KeyboardInterrupt:
            self._give_back()
            raise
        finally:
            self._session.ended.set()
            self._roller.close()
        return Outcome(
            failures=(*self._failures, *self._trials.failures, *self._deployer.failures),
            decisions=(*self._decisions, *self._trials.decisions, *self._deployer.decisions),
            gates=tuple(self._gates.results),
            restored=self._deployer.restored,
        )

    @property
    def _plans(self) -> list[DeploymentPlan]:
        return [plan for plan in self._planned.objects.deployments if plan.name in self._changing]

    def _try_dry(self) -> None:
        """A pod that the API server refuses is found before anything has changed."""

        def try_one(write: Write) -> None:
            try:
                self._session.client.apply(write.body, dry_run=True)
            except ApiError as error:
                raise InputError(str(error)) if error.status in _INVALID else error from None

        writes = (write for plan in self._plans for write in plan.writes)
        with ThreadPoolExecutor(8) as threads:
            list(threads.map(try_one, (write for write in writes if write.body["kind"] == "Deployment")))

    def _recover(self) -> None:
        """Puts back what a dead run's canaries took, so that the gates have a baseline again."""
        leftovers, trial = self._planned.leftovers, interrupted_trial(self._goal, self._snapshot)
        side_by_side(
            self._session, (functools.partial(self._roller.clear, *each) for each in leftovers.items())
        )
        if trial:
            self._trials.undo()
            reports = self._snapshot.reports | {trial.subject: self._work.read(trial.subject)}
            self._snapshot = dataclasses.replace(self._snapshot, reports=reports)
        if leftovers or trial:
            plans = self._planned.objects.deployments
            self._await(plan for plan in plans if trial or (plan.canaries and plan.name in leftovers))
            self._plan_again(look=True)

    def _await(self, plans: Iterable[DeploymentPlan]) -> list[Failure]:
        """Waits for their Deployments as they are. Where a baseline does not come back, gates go without."""
        live = {plan.name: [share.workload for share in plan.shares if share.live] for plan in plans}
        return list(
            self._each({name: functools.partial(self._roller.wait, live[name]) for name in live}).values()
        )

    def _record_intent(self) -> None:
        """Every object and node is in the record before it is touched, so that a crash orphans nothing."""
        maintenance, recorded = self._planned.maintenance, self._session.recorded
        objects = {
            plan.name: tuple(sorted({*recorded(plan.name).objects, *plan.keys})) for plan in self._plans
        }
        self._save(
            {name: replace(recorded(name), objects=keys) for name, keys in objects.items()},
            drained=maintenance.drained,
            tuned=tuple(sorted(maintenance.tuned)),
        )

    def _prepare(self) -> bool:
        """All that can fail while nothing has been stopped. Returns whether the run may go on."""
        if not self._plans:
            return True
        written = {}
        for write in (plan.secret for plan in self._plans if plan.secret):
            written[key_of(write.body)] = self._session.write(write.body)
            self._progress.event(f"{write.step.subject}: written")
        self._snapshot = dataclasses.replace(self._snapshot, objects=self._snapshot.objects | written)
        found = Pinner(self._session, self._goal, self._snapshot.secrets, self._progress).find(self._plans)
        recorded = self._session.recorded
        self._save(
            {
                name: replace(recorded(name), pins=pins)
                for name, pins in found.items()
                if isinstance(pins, Pins)
            }
        )
        self._drop(
            {name: failure_of(name, error) for name, error in found.items() if isinstance(error, FleetError)}
        )
        self._plan_again()
        self._drop(fetch(self._session, self._plans, self._progress))
        # An evicted replica may not fit its node afterwards, and would have no successor.
        return not (self._failures and self._planned.evicted)

    def _remove(self) -> bool:
        removals = self._planned.objects.removals
        failed = self._each(
            {plan.name: functools.partial(self._roller.remove, plan.name, plan.stale) for plan in removals}
        )
        gone, record = {plan.name for plan in removals} - failed.keys(), self._session.record
        kept = {name: each for name, each in record.deployments.items() if name not in gone}
        self._session.save(replace(record, deployments=kept))
        self._drop(failed)
        return not failed

    def _work_on_nodes(self) -> bool:
        """Trials come first. The first failure stops the rest."""
        planned, make_room = self._planned, functools.cache(self._shrink)
        nodes, settle = planned.maintenance.nodes, functools.partial(self._await, planned.moving)
        for trial in planned.trials:
            if not self._trials.passes(trial, make_room):
                self._restore_capacity()
                return False
            if failures := self._work.await_replicas(trial.node, settle):
                self._failures += failures
                return False
        tried = {trial.node.name for trial in planned.trials}
        if rest := [node for node in nodes if node.name not in tried]:
            make_room()
            if failures := self._work.carry_out(rest, settle):
                self._failures += failures
                return False
        record = self._session.record
        self._save({}, tuned=tuple(name for name in record.tuned if name not in planned.maintenance.released))
        if nodes and self._plans:
            if not any(node.repartitions for node in nodes):  # on which the old revision may not run at all
                self._await(plan for plan in self._plans if plan.canaries and plan.name in planned.evicted)
            self._snapshot = dataclasses.replace(self._snapshot, reports={})
            self._plan_again(look=True)
            self._record_intent()
        return True

    def _shrink(self) -> None:
        """Replicas that have no place afterwards would use up their disruption budget for ever."""
        for plan in (plan for plan in self._plans if plan.name in self._planned.evicted):
            for share in plan.shares:
                if share.live and share.count < share.live_count:
                    self._session.writer.apply(scaled(share.live, share.count))
            for write in (write for write in plan.writes if write.body["kind"] == "PodDisruptionBudget"):
                self._session.write(write.body)

    def _restore_capacity(self) -> None:
        """After a trial that was undone: what was evicted or shrunk for it serves again."""
        if self._session.record.settings[-1].undone:
            plans = (plan for plan in self._planned.objects.deployments if plan.name in self._planned.evicted)
            side_by_side(self._session, (functools.partial(self._deployer.restore, plan) for plan in plans))

    def _deploy(self) -> None:
        plans, recorded, by, at = self._plans, self._session.recorded, operator(), now()
        self._save(
            {
                plan.name: begin_rollout(
                    recorded(plan.name),
                    plan.launches,
                    by=by,
                    now=at,
                    wanted=plan.wanted,
                    replicas=plan.counts,
                )
                for plan in plans
            }
        )
        self._roller.givers = {plan.name for plan in plans if any(share.gives_back for share in plan.shares)}
        side_by_side(self._session, (functools.partial(self._deployer.deploy, plan) for plan in plans))

    def _give_back(self) -> None:
        """After Ctrl-C. The next run would do the same, but users should not have to wait for that."""
        self._session.ended.set()
        with contextlib.suppress(FleetError):
            client, pool = self._session.client, self._goal.pool.name
            snapshot = observe(client, replace(self._goal, rollback=None))
            session = Session(client, pool, self._session.lock, snapshot.record)
            for wanted in self._goal.deployments:
                give_back(session, leftovers_of(snapshot, wanted.name))

    def _plan_again(self, look: bool = False) -> None:
        """With what could not be known before: pins, the Secrets' identities, and what tuned nodes offer."""
        # The record has the rollback's choice by now.
        goal = replace(self._goal, rollback=None, resume=False)
        seen = observe(self._session.client, goal) if look else self._snapshot
        earlier = self._snapshot
        self._snapshot = dataclasses.replace(
            seen, record=self._session.record, reports=earlier.reports, hung=earlier.hung
        )
        self._planned = plan_cluster(goal, self._snapshot, self._secrets)
        self._roller.know(seen.pods)
        minds_nodes = self._goal.rollback is None
        if blockers := self._planned.plan.blockers if minds_nodes else self._planned.objects.blockers:
            raise FleetError("\n".join(blockers))

    def _each(self, tasks: Mapping[str, Callable[[], object]]) -> dict[str, Failure]:
        """By deployment, the tasks that failed."""
        failures = {}

        def attempt(name: str) -> None:
            try:
                tasks[name]()
            except LockLostError:
                raise
            except FleetError as error:
                failures[name] = failure_of(name, error)

        side_by_side(self._session, (functools.partial(attempt, name) for name in tasks))
        return failures

    def _drop(self, failures: Mapping[str, Failure]) -> None:
        self._failures += failures.values()
        self._changing -= failures.keys()

    def _save(self, deployments: Mapping[str, DeploymentRecord], **fields: object) -> None:
        record = self._session.record
        self._session.save(replace(record, deployments={**record.deployments, **deployments}, **fields))
