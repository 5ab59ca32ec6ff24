"""Tries new settings on one node, with the gates of the deployments that run there."""

import dataclasses
from collections.abc import Callable

from msgspec.structs import replace

from gpufleet.gates.examination import Examination
from gpufleet.model.errors import FleetError
from gpufleet.model.gates import GateResult, worst
from gpufleet.model.plan import Failure
from gpufleet.plan.cluster.canaries import Leftovers
from gpufleet.plan.cluster.maintenance import plan_maintenance
from gpufleet.plan.cluster.trials import Trial, Witness
from gpufleet.plan.goal import Goal
from gpufleet.plan.settings_trials import begin_trial, finish_trial, judge_trial, note_trial_undone
from gpufleet.rollout.cluster.gating import Gatekeeper
from gpufleet.rollout.cluster.nodes import NodeWork
from gpufleet.rollout.cluster.rolling import Roller
from gpufleet.rollout.cluster.waiting import RolloutError
from gpufleet.rollout.driver import now, operator
from gpufleet.targets.cluster.observe import observe
from gpufleet.targets.cluster.session import Session


class Trials:
    def __init__(
        self, session: Session, goal: Goal, work: NodeWork, roller: Roller, gates: Gatekeeper
    ) -> None:
        self._session, self._goal, self._work, self._roller, self._gates = session, goal, work, roller, gates
        self.failures: list[Failure] = []
        self.decisions: list[str] = []

    def passes(self, trial: Trial, make_room: Callable[[], None]) -> bool:
        """A node that had to be emptied takes no pod but the canaries until the verdict is in."""
        session, node = self._session, trial.node
        assert node.tuning
        session.save(
            begin_trial(
                session.record, self._goal, node.name, trial.facts, node.tuning, by=operator(), now=now()
            )
        )
        witnesses = [] if session.record.settings[-1].waived else trial.witnesses
        examined = [(witness, self._examination(witness, trial)) for witness in witnesses]
        for witness, examination in examined:
            if examination.needs_baseline and (
                trouble := self._gates.measure(witness.wanted, examination, witness.pod, witness.may_hold_out)
            ):
                session.save(note_trial_undone(judge_trial(session.record, trouble)))
                return self._reject()
        make_room()
        if failure := self._work.attempt(node, trial=bool(examined)):
            self.failures.append(failure)
            if node.name in session.record.drained:
                session.save(finish_trial(session.record, "failed", failure.message))
            return False
        if examined and not self._judge(trial, examined):
            self._reject()
            try:
                self.undo()
            except FleetError as error:
                session.check()
                self.failures.append(Failure(subject=node.name, message=f"undoing failed too: {error}"))
            return False
        return True

    def undo(self) -> None:
        """Gives the node of the latest trial its earlier settings back."""
        session, name = self._session, self._session.record.settings[-1].host
        goal = replace(self._goal, holds_settings=True)
        snapshot = dataclasses.replace(observe(session.client, goal), reports={name: self._work.read(name)})
        maintenance = plan_maintenance(goal, snapshot)
        if maintenance.blockers:
            raise FleetError(f"the settings of {name} cannot be undone: {'; '.join(maintenance.blockers)}")
        for plan in (plan for plan in maintenance.nodes if plan.name == name):
            if failure := self._work.attempt(plan):
                raise FleetError(f"the settings of {name} cannot be undone: {failure.message}")
        tuned = tuple(each for each in session.record.tuned if each not in maintenance.released)
        session.save(replace(note_trial_undone(session.record), tuned=tuned))

    def _examination(self, witness: Witness, trial: Trial) -> Examination:
        return self._gates.examination(
            witness.wanted, witness.launch, witness.canary.launch, not trial.node.repartitions
        )

    def _judge(self, trial: Trial, examined: list[tuple[Witness, Examination]]) -> bool:
        session, results = self._session, list[GateResult]()
        try:
            for witness, examination in examined:
                if worst(result.verdict for result in results) == "pass":
                    results += self._hear(trial, witness, examination)
        except RolloutError as error:
            self.failures.append(error.failure)
            session.save(finish_trial(session.record, "failed", f"{error.failure.subject}: {error}"))
            return False
        passed = worst(result.verdict for result in results) == "pass"
        session.save(judge_trial(session.record, results))
        if passed:
            self._work.keep(trial.node)
        return passed

    def _hear(self, trial: Trial, witness: Witness, examination: Examination) -> list[GateResult]:
        if not trial.node.cordons:
            return self._gates.judge(witness.wanted, examination, [witness.pod], witness.may_hold_out)
        canary = self._gates.create(witness.canary, trial.node.name)
        try:
            return self._gates.judge(witness.wanted, examination, self._roller.wait([witness.canary]), False)
        finally:
            self._roller.clear(witness.wanted.name, Leftovers([canary], [], []))

    def _reject(self) -> bool:
        latest = self._session.record.settings[-1]
        if latest.verdict == "failed":
            message = f"the settings {latest.revision} are rejected: {latest.reason}"
            self.failures.append(Failure(subject=latest.host, message=message))
        else:
            through = f"apply again, or let them through with `gates.accept: {latest.revision}`"
            self.decisions.append(f"{latest.host}: the new settings are not kept: {latest.reason}; {through}")
        return False
