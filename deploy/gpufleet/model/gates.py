"""What the gates found."""

from collections.abc import Iterable
from typing import Literal

from gpufleet.model.base import Value

Judgement = Literal["pass", "inconclusive", "fail"]
_MILDEST_FIRST: tuple[Judgement, ...] = ("pass", "inconclusive", "fail")


class Check(Value, frozen=True, kw_only=True):
    """One line of evidence. The values are text for a person; None was not measured."""

    name: str
    verdict: Judgement
    old: str | None = None
    new: str | None = None
    limit: str = ""


class GateResult(Value, frozen=True, kw_only=True):
    gate: Literal["answers", "performance"]
    deployment: str
    hardware: str
    verdict: Judgement
    checks: tuple[Check, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def summary(self) -> str:
        worst_checks = [check.name for check in self.checks if check.verdict == self.verdict != "pass"]
        outcome = {"pass": "passed", "fail": "failed", "inconclusive": "was inconclusive"}[self.verdict]
        why = f": {'; '.join(worst_checks)}" if worst_checks else ""
        return f"the {self.gate} gate {outcome} on {self.hardware}{why}"


def worst(verdicts: Iterable[Judgement]) -> Judgement:
    return max(verdicts, key=_MILDEST_FIRST.index, default="pass")
