"""One canary's way through a deployment's gates: the entry point of this package."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Literal

from msgspec.structs import replace

from gpufleet.gates import answers, evaluation, performance
from gpufleet.gates.asking import Asker, RefusalError
from gpufleet.gates.contender import Contender, Loader
from gpufleet.gates.performance import Run
from gpufleet.gates.transcript import Transcript, transcribe
from gpufleet.model.errors import FleetError
from gpufleet.model.gates import Check, GateResult, worst
from gpufleet.model.launch import Launch
from gpufleet.plan.goal import Wanted
from gpufleet.spec.rollout import AnswersGate


def obstacles(wanted: Wanted) -> Iterator[str]:
    """What would keep the gates from running on this machine, to be found before anything is stopped."""
    gate = wanted.deployment.rollout.gates.answers_gate
    if gate and gate.lm_eval and not evaluation.find_lm_eval():
        yield f"{wanted.name}: {evaluation.MISSING}"


def why_no_baseline(old: Launch | None, new: Launch) -> str | None:
    """`old` is what a ready replica runs on the canary's GPU type."""
    if old is None:
        return f"no earlier revision is serving on {new.hardware}"
    return f"the model changes from {old.model}" if old.model != new.model else None


class Examination:
    """Call `measure` first where the old replica will be gone or changed by the time of `judge`."""

    def __init__(
        self,
        wanted: Wanted,
        old: Launch | None,
        new: Launch,
        say: Callable[[str], None],
        *,
        offline: bool = False,
        like_hardware: bool = True,
    ) -> None:
        self._wanted, self._hardware, self._say, self._offline = wanted, new.hardware, say, offline
        self._gates, self._like_hardware = wanted.deployment.rollout.gates, like_hardware
        self._no_baseline = why_no_baseline(old, new)
        self._transcript: Transcript | None = None
        self._runs: list[Run] | None = None
        self._speed_notes: list[str] = []
        self._throttled: str | None = None  # the baseline
        if old and not self._no_baseline and old.gpus != new.gpus:
            self._speed_notes.append(f"one replica of {new.gpus} GPUs is compared with one of {old.gpus}")

    @property
    def needs_baseline(self) -> bool:
        return not self._no_baseline

    def measure(self, old: Contender) -> None:
        """Raises FleetError if the old replica cannot be reached, so that it is not stopped in vain."""
        self._transcribe_old(old)
        if loader := self._loader_of_old(old):
            with loader.watching_gpus():
                self._runs = performance.measure_ahead(self._gates, loader)
            self._throttled = loader.throttled

    def judge(self, new: Contender, old: Contender | None = None) -> list[GateResult]:
        """Stops at the first gate that does not pass. Raises FleetError only for trouble with `old`."""
        results = []
        if old:
            self._transcribe_old(old)
        if gate := self._gates.answers_gate:
            results.append(self._answers(gate, new))
        if self._wanted.load_test and all(each.verdict == "pass" for each in results):
            results.append(self._performance(new, self._loader_of_old(old) if old else None))
        return results

    def inconclusive(self, error: FleetError) -> GateResult:
        """For trouble that says nothing about the canary."""
        check = Check(name=str(error), verdict="inconclusive")
        return self._result("answers" if self._gates.answers else "performance", [check], [])

    def _transcribe_old(self, old: Contender) -> None:
        if self.needs_baseline and (gate := self._gates.answers_gate):
            try:
                self._transcript = self._transcribe(gate, Asker(old.server), is_baseline=True)
            except RefusalError as refusal:  # perhaps the very fault that the new revision mends
                self._no_baseline = f"{old.server.name} does not answer ({refusal})"

    def _transcribe(self, gate: AnswersGate, asker: Asker, is_baseline: bool) -> Transcript:
        return transcribe(
            asker,
            gate,
            self._transcript,
            is_baseline,
            lambda what: self._say(f"asking {asker.server.name}: {what}"),
        )

    def _answers(self, gate: AnswersGate, new: Contender) -> GateResult:
        try:
            asker = Asker(new.server)
            found = self._transcribe(gate, asker, is_baseline=False)
        except FleetError as error:
            return self._result("answers", [Check(name="requests", verdict="fail", new=str(error))], [])
        if self._transcript and answers.is_cure(self._transcript, found):
            self._transcript, self._runs, self._no_baseline = None, None, "the old revision talks nonsense"
        checks = answers.judge_answers(gate, self._transcript, found)
        if gate.lm_eval and all(check.verdict == "pass" for check in checks):
            self._say(f"lm-eval {gate.lm_eval.task} on {new.server.name}")
            checks.append(evaluation.evaluate(gate.lm_eval, asker.server, self._offline))
        return self._result("answers", checks, list(answers.remarks(found)))

    def _loader_of_old(self, old: Contender) -> Loader | None:
        if not self._wanted.load_test or not self.needs_baseline:
            return None
        if not self._like_hardware:
            self._speed_notes.append("the partitions change, so speed is held to the SLO alone")
            return None
        if old.in_traffic:
            self._speed_notes.append(f"{old.server.name} was open to users, whose load would slow it down")
        return Loader(self._wanted.load_test, old, self._say)

    def _performance(self, new: Contender, old: Loader | None) -> GateResult:
        assert self._wanted.load_test
        loader = Loader(self._wanted.load_test, new, self._say)
        try:
            with loader.watching_gpus(), old.watching_gpus() if old else nullcontext():
                checks = performance.race(self._gates, self._wanted.load_test.slo, loader, old or self._runs)
        except FleetError as error:
            checks = [Check(name="the load test broke off", verdict="inconclusive", new=str(error))]
        before = old.throttled if old else self._throttled
        if before or loader.throttled:
            checks = [
                Check(name="throttled GPUs", verdict="inconclusive", old=before, new=loader.throttled),
                *(replace(check, verdict="inconclusive") for check in checks),
            ]
        return self._result("performance", checks, self._speed_notes)

    def _result(
        self, gate: Literal["answers", "performance"], checks: Sequence[Check], notes: Sequence[str]
    ) -> GateResult:
        alone = f"{self._no_baseline}, so only the checks that need no baseline apply"
        return GateResult(
            gate=gate,
            deployment=self._wanted.name,
            hardware=self._hardware,
            verdict=worst(check.verdict for check in checks),
            checks=tuple(checks),
            notes=(*[alone] * bool(self._no_baseline), *notes),
        )
