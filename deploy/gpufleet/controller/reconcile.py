"""Applies the documents to one pool, and carries out the repairs that were ordered for it."""

import math
import time
from collections.abc import Callable

from msgspec.structs import replace

from gpufleet.controller.documents import Desired, Documents
from gpufleet.controller.events import describe, log
from gpufleet.controller.last_words import save_last_words
from gpufleet.controller.pool import Drivers, PoolState
from gpufleet.controller.repairs import Order, Repairs
from gpufleet.model.errors import FleetError
from gpufleet.model.plan import Outcome, Plan, Step
from gpufleet.plan.goal import Goal
from gpufleet.rollout.driver import Proposal
from gpufleet.rollout.preflight import propose


def drift(plan: Plan) -> list[Step]:
    """A replica that is still starting needs nothing, and waiting for it would hold the lock."""
    return [step for step in plan.steps if step.action != "wait"]


class Reconciler:
    def __init__(
        self, pool: PoolState, documents: Documents, repairs: Repairs, resurvey: Callable[[], None]
    ) -> None:
        self._pool, self._documents, self._repairs, self._resurvey = pool, documents, repairs, resurvey
        self._drivers = Drivers()
        self._failures_in_a_row = 0

    def is_needed(self) -> bool:
        pool = self._pool
        may_repair = not pool.settings.observe_only and self._repairs.due(pool.repairable())
        return pool.may_act and bool(may_repair or time.monotonic() >= pool.reconcile_at)

    def step(self) -> float:
        pool, settings = self._pool, self._pool.settings
        if pool.may_act and not settings.observe_only and (orders := self._repairs.order(pool.repairable())):
            self._attempt(lambda: self._repair(orders))
        if pool.may_act and time.monotonic() >= pool.reconcile_at:
            pool.reconcile_at = math.inf  # whoever sets it back meanwhile gets another run
            succeeded = self._attempt(self._reconcile)
            self._failures_in_a_row = 0 if succeeded else min(self._failures_in_a_row + 1, 20)
            pause = math.inf if succeeded else settings.interval * 2**self._failures_in_a_row
            pool.reconcile_at = min(
                pool.reconcile_at, time.monotonic() + min(pause, settings.reconcile_interval)
            )
        return settings.reconcile_interval

    def _attempt(self, work: Callable[[], None]) -> bool:
        try:
            work()
        except KeyboardInterrupt:
            log("interrupted", "warning", pool=self._pool.name, message="the next run goes on from here")
        except Exception as error:
            self._pool.reconcile_errors += 1
            log("reconcile-failed", "error", pool=self._pool.name, message=describe(error))
        else:
            return True
        return False

    def _reconcile(self) -> None:
        pool = self._pool
        try:
            proposal = self._propose([])
        except Exception:
            pool.plan = None
            raise
        if proposal is None:
            return
        plan = proposal.plan
        if plan != pool.plan and (drift(plan) or plan.warnings or plan.decisions):
            steps = [
                f"{step.action} {step.subject}: {step.detail}".removesuffix(": ") for step in drift(plan)
            ]
            log("plan", pool=pool.name, steps=steps, warnings=plan.warnings, decisions=plan.decisions)
        pool.plan = plan
        _refuse_blocked(plan)
        if drift(plan) and not pool.settings.observe_only:
            outcome = self._carry_out(proposal)
            _refuse_failed(outcome)
            pool.plan = replace(plan, steps=(), decisions=outcome.decisions)
            log("reconciled", pool=pool.name, decisions=outcome.decisions)
        pool.reconciled_at = time.time()

    def _repair(self, orders: list[Order]) -> None:
        """The pool examines each replica again as it plans, so a restart takes two verdicts."""
        confirmed: list[Order] = []
        try:
            proposal = self._propose(orders)
            if proposal is None or self._repairs.suspects_itself:
                return
            _refuse_blocked(proposal.plan)
            touched = {step.subject.removeprefix("Pod/") for step in drift(proposal.plan)}
            if not (planned := [x for x in orders if x.quarantine or x.replica.key.replica in touched]):
                log("repair-dropped", pool=self._pool.name, message="the pool finds nothing to restart")
                return
            for order in planned:
                self._announce(order)
            outcome = self._carry_out(proposal)
            confirmed = planned
        finally:
            for order in (order for order in orders if order not in confirmed):
                self._repairs.withdraw(order)
        for order in confirmed:
            self._pool.repairs[order.replica.key.deployment] += 1
            self._repairs.conclude(order, recovered=not outcome.failures)
        _refuse_failed(outcome)

    def _announce(self, order: Order) -> None:
        pool, replica, status = self._pool, order.replica, order.replica.status
        assert status
        save_last_words(self._drivers.of(pool.desired.goal.pool), replica)
        about = {**replica.key._asdict(), **replica.health._asdict(), "host": status.host}
        if order.quarantine:
            log(
                "quarantine", "error", **about, gpus=status.pci, hive=pool.hive_mates(status.host, status.pci)
            )
        else:
            log("restart", "warning", **about)

    def _propose(self, orders: list[Order]) -> Proposal | None:
        """None if the documents have moved on, or somebody has removed a deployment that they lost."""
        pool, desired = self._pool, self._pool.desired
        driver, goal = self._drivers.of(desired.goal.pool), _goal(desired, orders, _away(pool))
        proposal = propose(driver, goal)
        if desired.vanished and drift(proposal.plan):
            self._documents.forget_removed(pool.name, driver.status(pool.deployments))
        return proposal if self._documents.pools.get(pool.name) == desired else None

    def _carry_out(self, proposal: Proposal) -> Outcome:
        progress = _Progress(self._pool)
        progress.check()
        self._pool.is_acting = True
        try:
            self._resurvey()
            outcome = proposal.carry_out(progress)
        finally:
            self._pool.is_acting = False
            self._resurvey()
        for gate in outcome.gates:
            log(
                "gate",
                pool=self._pool.name,
                deployment=gate.deployment,
                verdict=gate.verdict,
                message=gate.summary,
            )
        for failure in outcome.failures:
            fields = {"subject": failure.subject, "message": failure.message, "lines": failure.log}
            log("step-failed", "error", pool=self._pool.name, **fields)
        return outcome


class _Progress:
    """Logs a run, and ends it as Ctrl-C would once this controller may no longer act."""

    def __init__(self, pool: PoolState) -> None:
        self._pool = pool

    def check(self) -> None:
        if not self._pool.may_act:
            raise KeyboardInterrupt

    def event(self, text: str) -> None:
        log("progress", pool=self._pool.name, message=text)
        self.check()

    def waiting(self, subject: str, text: str | None) -> None:
        if text is not None:
            self.check()


def _away(pool: PoolState) -> dict[str, str]:
    """The survey goes on asking these hosts, so that no repair of another has to wait for them."""
    if not pool.survey or not pool.survey.is_current:
        return {}
    away = pool.survey.status.unreachable | pool.survey.status.drained
    return away if any(each.host not in away for each in pool.statuses()) else {}


def _goal(desired: Desired, orders: list[Order], away: dict[str, str]) -> Goal:
    """A repair keeps to its own deployments as they last ran, so that no pending change can hold it up."""
    concerned = frozenset(order.replica.key.deployment for order in orders)
    return replace(
        desired.goal,
        unattended=True,
        away=away,
        held=concerned,
        deployments=tuple(each for each in desired.goal.deployments if not orders or each.name in concerned),
        restartable=frozenset(order.replica.key.replica for order in orders),
        quarantine=frozenset(order.replica.key.replica for order in orders if order.quarantine),
    )


def _refuse_blocked(plan: Plan) -> None:
    if plan.blockers:
        raise FleetError("; ".join(plan.blockers))


def _refuse_failed(outcome: Outcome) -> None:
    if outcome.failures:
        raise FleetError(f"it failed for {', '.join(failure.subject for failure in outcome.failures)}")
