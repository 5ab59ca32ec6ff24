"""One changing run on a pool of hosts, from taking the lock to giving it back.

It goes in stages, and looks at the hosts and plans anew before each: whatever needs no trial, then one trial,
and so on, then the rest. Undoing is no path of its own, but a plan that holds the last good revision.
"""

from collections.abc import Callable, Iterator, Sequence

import msgspec
from msgspec.structs import replace

from gpufleet.host.files import Json
from gpufleet.model.errors import FleetError
from gpufleet.model.hosts import Observation
from gpufleet.model.plan import Outcome
from gpufleet.model.record import DeploymentRecord, Pins
from gpufleet.plan.goal import Goal
from gpufleet.plan.hosts.planner import HostsPlan, plan_hosts
from gpufleet.plan.hosts.trials import Trial
from gpufleet.rollout.driver import Progress, now, operator
from gpufleet.rollout.hosts.fetching import Fetcher
from gpufleet.rollout.hosts.gating import Gatekeeper
from gpufleet.rollout.hosts.ledger import Ledger
from gpufleet.rollout.hosts.replicas import Replicas
from gpufleet.rollout.hosts.routing import Router
from gpufleet.rollout.hosts.waves import run_waves
from gpufleet.targets.hosts.session import Session


class Run:
    def __init__(
        self, goal: Goal, session: Session, observe: Callable[[], Observation], progress: Progress
    ) -> None:
        self._goal, self._session, self._observe, self._progress = goal, session, observe, progress
        self._fetcher, self._ledger = Fetcher(session, goal, progress), Ledger(goal, session.record)
        self._pins: dict[str, Pins] = {}
        self._is_stale = False  # whether the hosts have changed since they were observed

    def carry_out(self) -> Outcome:
        with self._session.locked(operator(), now(), self._goal.unattended, self._goal.rollback is not None):
            if self._goal.rollback is not None:  # a controller may have gone on until this moment
                self._session.look_again(self._observe())
                if self._session.record.number != self._ledger.record.number:
                    self._progress.event("the pool has changed since the plan was shown; planning again")
                self._ledger = Ledger(self._goal, self._session.record)
            # Nothing is recorded or stopped until every host has what it needs.
            self._pins = self._fetcher.find_pins(self._plan(self._goal))
            planned = self._plan(self._goal)
            self._fetcher.prepare(planned, untouched=True)
            try:
                self._roll_out(planned)
            except FleetError as error:  # the record says what is half done, and the next run takes it up
                self._ledger.fail(f"pool {self._goal.pool.name}", str(error))
            for host, why in self._session.close(self._ledger.record, self._last_operation()).items():
                self._ledger.fail(host, why)
        return self._ledger.outcome()

    def _roll_out(self, planned: HostsPlan) -> None:
        if planned.settings.must_go_back:
            everything = frozenset(each.name for each in self._goal.deployments)
            self._converge(self._plan(replace(self._goal, held=everything, holds_settings=True)))
        while not self._ledger.is_halted and (planned := self._plan(self._ledger.goal)).trials:
            interim = (self._plan(goal) for goal in self._interim_goals(planned.trials))
            if possible := next((each for each in interim if not each.plan.blockers), None):
                self._converge(possible)
            if not self._ledger.is_halted:
                self._try_next()
        while self._ledger.needs_another_pass():
            self._converge(self._plan(self._ledger.goal))

    def _interim_goals(self, trials: Sequence[Trial]) -> Iterator[Goal]:
        """What can be done before a trial, best first. It includes mending what an earlier one left."""
        goal, record = self._ledger.goal, self._ledger.record
        tries_settings = bool(trials[0].tunings)
        waiting = {each.wanted.name for trial in trials for each in trial.canaries}
        waiting |= {each.name for each in goal.deployments if tries_settings}
        # A trial on a host of another kind can have left that host without its replicas.
        is_mid_trial = tries_settings and self._ledger.has_tried_settings
        mended = {
            n for n in waiting if is_mid_trial or record.deployments.get(n, DeploymentRecord()).is_unsettled
        }
        goal = replace(
            goal,
            deployments=tuple(each for each in goal.deployments if each.name not in waiting - mended),
            held=goal.held | mended,
        )
        if not tries_settings:
            yield goal
        yield replace(goal, holds_settings=True)

    def _try_next(self) -> None:
        planned = self._plan(self._ledger.goal)
        if planned.trials and not planned.trials[0].tunings and any(wave.tunings for wave in planned.waves):
            # The canary must fit the hosts as they are now.
            planned = self._plan(replace(self._ledger.goal, holds_settings=True))
            if not planned.trials:
                raise FleetError(
                    "no canary fits the hosts before they are tuned; apply the HostProfile first"
                )
        _refuse_blocked(planned)
        if not planned.trials:
            return
        trial, router = planned.trials[0], self._router(planned)
        self._fetcher.prepare(planned)
        self._ledger.begin_trial(planned, trial, self._session.observation)
        self._session.save(self._ledger.record)
        self._is_stale = True
        router.remove_surplus()
        router.catch_up()
        findings = Gatekeeper(self._session, planned.goal, trial, router, self._progress).carry_out()
        for result in findings.results:
            self._progress.event(f"{result.deployment}: {result.summary}")
        if findings.passed:
            for host in trial.tunings:
                self._session.ask_one(host, {"op": "confirm"})
        self._ledger.end_trial(trial, findings)
        self._stop_first_attempts({each.deployment for each in findings.results if each.verdict != "pass"})

    def _stop_first_attempts(self, rejected: set[str]) -> None:
        """With no revision to go back to, serving nothing is better than serving what failed."""
        firsts = [name for name in rejected if not self._ledger.record.deployments[name].last_good]
        if firsts:
            self._session.save(self._ledger.record)
            running = [each for name in firsts for each in self._observed().running(name)]
            Replicas(self._session, self._goal, self._progress).stop(running)
            self._is_stale = True

    def _converge(self, planned: HostsPlan) -> None:
        _refuse_blocked(planned)
        router = self._router(planned)
        self._fetcher.prepare(planned)
        router.remove_surplus()
        self._ledger.begin(planned, self._session.observation)
        if planned.waves or planned.routes.steps:
            self._session.save(self._ledger.record)
            self._is_stale = True
        router.catch_up()
        self._ledger.end(
            planned, run_waves(self._session, planned.goal, planned.waves, router, self._progress)
        )

    def _plan(self, goal: Goal) -> HostsPlan:
        record, names = self._ledger.record, {each.name for each in goal.deployments}
        pinned = {
            name: replace(record.deployments.get(name, DeploymentRecord()), pins=pins)
            for name, pins in self._pins.items()
            if name in names
        }
        return plan_hosts(goal, self._observed(), replace(record, deployments=record.deployments | pinned))

    def _observed(self) -> Observation:
        if self._is_stale:
            self._session.look_again(self._observe())
            self._is_stale = False
        return self._session.observation

    def _router(self, planned: HostsPlan) -> Router:
        may_install = self._goal.pool.ssh is not None
        return Router(self._session, self._session.observation, planned.routes, may_install, self._progress)

    def _last_operation(self) -> Json:
        # While a host is away the record must stay, for that host to learn from on its return.
        record = self._ledger.record
        is_over = self._goal.destroy is not None and not record.deployments
        if is_over and not self._ledger.outcome().failures and not self._session.observation.unreachable:
            return {"op": "forget", "purge": self._goal.purge}
        kept = [
            rollout
            for each in record.deployments.values()
            for rollout in (*each.history[-1:], *[old for old in each.history if old.verdict == "good"][-2:])
        ]
        installs = [
            launch.install for rollout in kept for launch in rollout.launches.values() if launch.install
        ]
        return {"op": "tidy", "keep": msgspec.to_builtins(installs)}


def _refuse_blocked(planned: HostsPlan) -> None:
    if planned.plan.blockers:
        raise FleetError("\n".join(planned.plan.blockers))
