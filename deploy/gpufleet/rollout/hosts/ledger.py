"""What a run on hosts has learnt so far: the record to write, the goal that is left, and the outcome."""

from collections import Counter

from msgspec.structs import replace

from gpufleet.model.gates import GateResult
from gpufleet.model.hosts import Observation
from gpufleet.model.plan import Failure, Outcome
from gpufleet.model.record import DeploymentRecord, Record
from gpufleet.plan import history, settings_trials
from gpufleet.plan.goal import Goal, Wanted
from gpufleet.plan.hosts.planner import HostsPlan
from gpufleet.plan.hosts.settings import TUNING_FAILED, is_disruptive
from gpufleet.plan.hosts.trials import Trial
from gpufleet.rollout.driver import now, operator
from gpufleet.rollout.hosts.gating import Findings
from gpufleet.rollout.hosts.replicas import Setback


class Ledger:
    def __init__(self, goal: Goal, record: Record) -> None:
        self.goal, self.record, self._at_first = goal, record, record
        self.is_halted = False  # by a host that could not be tuned
        self.has_tried_settings = False
        self._needs_pass = True
        self._failures: list[Failure] = []
        self._undecided: list[str] = []
        self._pending: tuple[str, ...] = ()
        self._gates: list[GateResult] = []
        self._restored: dict[str, str] = {}
        self._to_restore: set[str] = set()

    def outcome(self) -> Outcome:
        return Outcome(
            failures=tuple(self._failures),
            decisions=(*self._undecided, *self._pending),
            gates=tuple(self._gates),
            restored=self._restored,
        )

    def fail(self, subject: str, message: str) -> None:
        self._failures.append(Failure(subject=subject, message=message))

    def needs_another_pass(self) -> bool:
        """True once, and again after each failure that has something to undo."""
        needed, self._needs_pass = self._needs_pass, False
        return needed

    def begin(self, planned: HostsPlan, observation: Observation) -> None:
        self.record = planned.record
        for wanted in planned.goal.deployments:
            self._begin_rollout(planned, wanted)
        for trial in planned.waived_trials:
            self._begin_settings(trial, observation)

    def end(self, planned: HostsPlan, findings: Findings) -> None:
        self._pending = planned.plan.decisions
        tunings = {host: each for wave in planned.waves for host, each in wave.tunings.items()}
        disrupted = {host for host, each in tunings.items() if is_disruptive(each)}
        is_cut_short = bool(findings.broken_hosts or (findings.setbacks and disrupted))
        # An old revision that cannot be brought back for a trial must not keep its cure out.
        mended = planned.goal.held - self.goal.held
        setbacks = [each for each in findings.setbacks if each.deployment not in mended]
        self._failures += (each.failure for each in setbacks)
        for wanted in planned.goal.deployments:
            if any(each.deployment == wanted.name for each in setbacks):
                self._give_up(wanted, setbacks)
            elif not is_cut_short:
                self._finish(wanted)
        self._note_broken_hosts(findings, disrupted)
        if planned.settings.is_held and planned.settings.must_go_back and not is_cut_short:
            self.record = settings_trials.note_trial_undone(self.record)

    def begin_trial(self, planned: HostsPlan, trial: Trial, observation: Observation) -> None:
        """The slots stay as they are until the trial is passed, unless the canary runs in one of them."""
        for canary in trial.canaries:
            name = canary.wanted.name
            stored, wanted = self._stored(name), planned.record.deployments[name]
            frontends = tuple(sorted({*stored.frontends, *wanted.frontends}))
            kept = replace(wanted, slots=stored.slots, port=stored.port) if stored.last_good else wanted
            self._store(name, replace(kept, frontends=frontends))
            if canary.proves_revision:
                self._begin_rollout(planned, canary.wanted)
        if trial.tunings:
            self._begin_settings(trial, observation)
            self.has_tried_settings = True

    def end_trial(self, trial: Trial, findings: Findings) -> None:
        self._gates += findings.results
        for canary in (each for each in trial.canaries if each.proves_revision):
            name = canary.wanted.name
            results = [each for each in findings.results if each.deployment == name]
            # A pass under settings that are about to be undone proves nothing.
            if results and (findings.passed or any(each.verdict != "pass" for each in results)):
                self._store(name, history.note_gates(self._stored(name), results))
            self._blame(canary.wanted, findings.setbacks)
        self._failures += (each.failure for each in findings.setbacks)
        for result in (each for each in findings.results if each.verdict != "pass"):
            self._report(result, trial)
        if trial.tunings:
            self._end_settings(trial, findings)
        if not findings.passed:
            names = {each.wanted.name for each in trial.canaries}
            self._hold({each.name for each in self.goal.deployments} if trial.tunings else names)
            self._to_restore |= {each.wanted.name for each in trial.canaries if each.proves_revision}

    def _begin_rollout(self, planned: HostsPlan, wanted: Wanted) -> None:
        slots = planned.record.deployments[wanted.name].slots
        begun = history.begin_rollout(
            self._stored(wanted.name),
            planned.launches[wanted.name],
            by=operator(),
            now=now(),
            wanted=wanted,
            replicas=Counter(slot.hardware for slot in slots),
        )
        self._store(wanted.name, begun)

    def _finish(self, wanted: Wanted) -> None:
        stored = self._stored(wanted.name)
        if wanted.replay and not wanted.rolls_back:
            self._store(wanted.name, history.note_undone(stored))
            if wanted.name in self._to_restore and stored.last_good:
                self._restored[wanted.name] = stored.last_good.revision
        else:
            self._store(wanted.name, history.note_undone(history.finish_rollout(stored, "good")))

    def _give_up(self, wanted: Wanted, setbacks: list[Setback]) -> None:
        """Undoes a revision that an engine died of. Anything else waits for the next run."""
        # Going back to the revision that a rollback flees from would help nobody.
        if self._blame(wanted, setbacks) and self._stored(wanted.name).last_good and not wanted.rolls_back:
            self._hold({wanted.name})
            self._to_restore.add(wanted.name)
            self._needs_pass = True
        else:
            rest = tuple(each for each in self.goal.deployments if each.name != wanted.name)
            self.goal = replace(self.goal, deployments=rest)

    def _blame(self, wanted: Wanted, setbacks: list[Setback]) -> bool:
        """Marks the rollout as failed, if there is one and an engine is at fault."""
        stored = self._stored(wanted.name)
        causes = [each.failure for each in setbacks if each.deployment == wanted.name and each.blames_engine]
        if not causes or (wanted.replay and not wanted.rolls_back):
            return False
        failed = history.finish_rollout(stored, "failed", f"{causes[0].subject}: {causes[0].message}")
        self._store(wanted.name, failed)
        return failed != stored

    def _hold(self, names: set[str]) -> None:
        """With the slots that they had, so that the replicas which were never touched stay so."""
        for name in names - self.goal.held:
            before = self._at_first.deployments.get(name)
            if before and before.last_good:
                self._store(name, replace(self._stored(name), slots=before.slots, port=before.port))
        self.goal = replace(self.goal, held=self.goal.held | names)

    def _report(self, result: GateResult, trial: Trial) -> None:
        latest = self._stored(result.deployment).latest
        revision = self.record.settings[-1].revision if trial.tunings else latest.revision if latest else ""
        if result.verdict == "fail":
            self.fail(result.deployment, result.summary)
        else:
            way_on = f"apply again, or set `gates.accept: {revision}`"
            self._undecided.append(f"{result.deployment}: {result.summary}; {way_on}")

    def _begin_settings(self, trial: Trial, observation: Observation) -> None:
        ((host, tuning),) = trial.tunings.items()
        self.record = settings_trials.begin_trial(
            self.record, self.goal, host, observation.hosts[host].facts, tuning, by=operator(), now=now()
        )

    def _end_settings(self, trial: Trial, findings: Findings) -> None:
        causes = [f"{each.failure.subject}: {each.failure.message}" for each in findings.setbacks]
        if causes := [*findings.broken_hosts.values(), *causes]:
            self.record = settings_trials.finish_trial(self.record, "failed", causes[0])
        else:
            self.record = settings_trials.judge_trial(self.record, findings.results)
        self._note_broken_hosts(
            findings, {host for host, each in trial.tunings.items() if is_disruptive(each)}
        )
        if findings.broken_hosts:  # it is left as it is, for a person to look at
            self.record = settings_trials.note_trial_undone(self.record)
        elif not findings.passed:
            self.goal = replace(self.goal, holds_settings=True)

    def _note_broken_hosts(self, findings: Findings, disrupted: set[str]) -> None:
        for host, why in findings.broken_hosts.items():
            self.fail(host, why + "; it stays drained until `undrain`" * (host in disrupted))
            if host in disrupted:
                self.record = replace(self.record, drained=self.record.drained | {host: TUNING_FAILED + why})
        if findings.broken_hosts:
            self.is_halted, self._needs_pass = True, False

    def _stored(self, name: str) -> DeploymentRecord:
        return self.record.deployments.get(name, DeploymentRecord())

    def _store(self, name: str, deployment: DeploymentRecord) -> None:
        self.record = replace(self.record, deployments=self.record.deployments | {name: deployment})
