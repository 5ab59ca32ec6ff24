"""What preflight has to say about a profile."""

from typing import Literal

from gpufleet.model.base import Value

Severity = Literal["error", "warning", "note"]  # only what is certain is an error
Verdict = Literal["fits", "tight", "no", "unknown"]


class Fit(Value, frozen=True, kw_only=True):
    """One replica's memory on each of its devices. None stands for unknown."""

    verdict: Verdict
    weights_bytes: int | None = None
    kv_cache_bytes: int | None = None  # for one request of `context` tokens
    margin_bytes: int | None = None
    budget_bytes: int | None = None
    context: int | None = None
    kv_cache_tokens: int | None = None  # what is left for the cache, as vLLM logs it
    smallest_tp: int | None = None
    longest_context: int | None = None


class Finding(Value, frozen=True, kw_only=True):
    id: str
    severity: Severity
    reason: str
    fix: str = ""
    field: tuple[str, ...] = ()  # within the profile's spec, like (args, swap-space)
    source: str | None = None
    profile: str | None = None
    deployment: str | None = None
    hardware: str | None = None  # None where the hardware makes no difference
    memory: Fit | None = None

    @property
    def text(self) -> str:
        advice = "".join(
            f"\n  {label}: {words}" for label, words in (("fix", self.fix), ("source", self.source)) if words
        )
        where = f"{self.deployment or self.profile}{f' on {self.hardware}' if self.hardware else ''}"
        return f"{where}: {self.reason} [{self.id}]{advice}"
