"""Whether a launch fits its devices, and what would."""

import bisect
from typing import NamedTuple

from gpufleet.engine.catalogue import nearest_catalogues
from gpufleet.model.finding import Finding, Fit, Severity, Verdict
from gpufleet.preflight.case import Case, draft_of
from gpufleet.preflight.checkpoint import Checkpoint, Unknown
from gpufleet.preflight.footprint import GIB, Need, cache_need, weights_need
from gpufleet.preflight.rules import workable_sizes
from gpufleet.preflight.shape import Shape
from gpufleet.preflight.values import number_in, size_of

# For activations, graphs and the runtime's own buffers. A rule of thumb, so it never causes an error.
_MARGIN_BYTES, _MARGIN_SHARE = GIB, 0.03
_STEP = 256  # contexts are advised in multiples of this, which any block size divides
_SEVERITY: dict[Verdict, Severity] = {"fits": "note", "unknown": "note", "tight": "warning", "no": "error"}


class Space(NamedTuple):
    """On the CPU only the cache's share is known."""

    budget: float | None
    margin: float
    cache: float | None  # where the profile fixes the cache's size


def check_memory(case: Case) -> Finding | None:
    if case.hardware is None:
        return None
    space, shape = _space(case), case.shape
    if isinstance(case.model, Unknown):
        return _unknown(f"{case.launch.model}: {case.model.why}", case.model.fix)
    if shape is None:
        return _unknown(f"the config.json of {case.launch.model} does not give its layers and heads")
    if space is None:
        return _unknown(f"the memory of this {case.hardware.product} is not known")
    fit = _fit(case, shape, space)
    return Finding(
        id="memory",
        severity=_SEVERITY[fit.verdict],
        reason=_reason(case, fit, space),
        fix=_fix(case, fit) if fit.verdict in ("tight", "no") else "",
        field=("model",),
        memory=fit,
    )


def _unknown(why: str, fix: str = "") -> Finding:
    reason, fit = f"memory fit unknown: {why}", Fit(verdict="unknown")
    return Finding(id="memory", severity="note", reason=reason, fix=fix, field=("model",), memory=fit)


def _space(case: Case) -> Space | None:
    assert case.hardware
    fixed, vram = size_of(case.args.get("kv-cache-memory-bytes")), case.hardware.vram_bytes
    if case.hardware.vendor == "cpu":
        cache = (number_in(case.launch.env.get("VLLM_CPU_KVCACHE_SPACE")) or 0) * GIB or fixed
        return Space(None, 0, cache) if cache else None
    if not vram:
        return None
    # With a fixed cache, vLLM pays no heed to the share.
    return Space(vram * (1 if fixed else _share(case)), _MARGIN_BYTES + vram * _MARGIN_SHARE, fixed)


def _share(case: Case) -> float:
    catalogues = [case.catalogue] if case.catalogue else nearest_catalogues(case.version)
    entries = (each.flags.get("gpu-memory-utilization") for each in catalogues)
    default = max((entry.default for entry in entries if entry and entry.default), default=0.9)
    return min(1, number_in(case.args.get("gpu-memory-utilization")) or default)


def _verdict(case: Case, shape: Shape, space: Space, tp: int, tokens: int) -> Verdict:
    weights, cache = weights_need(case, tp), cache_need(case, shape, tp, tokens)
    known = weights or Need(0, 0)

    def overflows(weights: float, cache: float) -> bool:
        if space.cache and cache > space.cache:
            return True
        return space.budget is not None and weights + (space.cache or cache) > space.budget

    if overflows(known.least, cache.least):
        return "unknown" if case.has_hidden_settings else "no"
    if overflows(known.likely + space.margin, cache.likely):
        return "tight"
    is_missing = (weights is None or _draft_is_unknown(case)) and space.budget is not None
    return "unknown" if is_missing or case.has_hidden_settings else "fits"


def _draft_is_unknown(case: Case) -> bool:
    return case.draft is not None and not (isinstance(case.draft, Checkpoint) and case.draft.weights)


def _fit(case: Case, shape: Shape, space: Space) -> Fit:
    tp, tokens = case.size("tensor"), case.context or _STEP
    weights = weights_need(case, tp)
    verdict = _verdict(case, shape, space, tp, tokens)
    if verdict == "fits" and case.context is None and "max-model-len" not in case.args:
        verdict = "unknown"

    def fails(size: int, length: int) -> bool:
        return _verdict(case, shape, space, size, length) != "fits"

    lengths = range(_STEP, max(shape.context or 0, tokens) + 1, _STEP)
    fitting = bisect.bisect_left(lengths, True, key=lambda length: fails(tp, length))
    per_token = cache_need(case, shape, tp, tokens).likely / tokens
    left = space.cache or (space.budget - space.margin - weights.likely if space.budget and weights else None)
    return Fit(
        verdict=verdict,
        weights_bytes=round(weights.likely) if weights else None,
        kv_cache_bytes=round(per_token * tokens),
        margin_bytes=round(space.margin) if space.budget else None,
        budget_bytes=round(space.budget or space.cache or 0),
        context=case.context,
        kv_cache_tokens=max(0, int(left / per_token)) if left is not None and per_token else None,
        smallest_tp=next((size for size in workable_sizes(case) if not fails(size, tokens)), None),
        longest_context=fitting * _STEP or None,
    )


def _reason(case: Case, fit: Fit, space: Space) -> str:
    heading = {"fits": "fits", "tight": "a tight fit", "no": "does not fit", "unknown": "memory fit unknown"}
    cache = f"KV cache {_gib(fit.kv_cache_bytes)} for {fit.context or _STEP:,} tokens"
    if space.budget is None:
        sums = f"{cache}, of {_gib(space.cache)}"
    else:
        assert case.hardware
        sums = (
            f"weights {_gib(fit.weights_bytes)} + {cache} + margin {_gib(fit.margin_bytes)}, "
            f"of {_gib(space.budget)} usable on each {_gib(case.hardware.vram_bytes)} device"
        )
        sums += f", with the cache fixed at {_gib(space.cache)}" if space.cache else ""
    assert isinstance(case.model, Checkpoint)
    if fit.weights_bytes and not case.model.weights and case.model.note:
        sums += f"; the weights are reckoned from the config ({case.model.note})"
    if fit.verdict == "fits":
        sums += f"; the cache holds {fit.kv_cache_tokens:,} tokens" if fit.kv_cache_tokens else ""
        if fit.context is None and fit.longest_context:
            sums += f"; vLLM will choose a context of about {fit.longest_context:,}"
        return f"fits: {sums}"
    return f"{heading[fit.verdict]}: {sums}" + "".join(f"; {doubt}" for doubt in _doubts(case, fit))


def _doubts(case: Case, fit: Fit) -> list[str]:
    assert isinstance(case.model, Checkpoint)
    assert case.shape
    doubts = {
        case.model.note or "the weights are unknown": fit.weights_bytes is None,
        f"the draft model {draft_of(case.launch)} is unknown": _draft_is_unknown(case),
        "its kind of attention may need less": not case.shape.is_certain and fit.verdict == "tight",
        "--config or --hf-config-path may change this": case.has_hidden_settings,
        "the model does not give its length": case.context is None and "max-model-len" not in case.args,
    }
    return [doubt for doubt, holds in doubts.items() if holds]


def _fix(case: Case, fit: Fit) -> str:
    ways = [
        f"set {flag}: {value}"
        for flag, value in (("tensor-parallel-size", fit.smallest_tp), ("max-model-len", fit.longest_context))
        if value
    ]
    if case.hardware and case.hardware.vendor == "cpu":
        return ", or ".join(["raise VLLM_CPU_KVCACHE_SPACE", *(way for way in ways if "max-model" in way)])
    return ", or ".join(ways) or "use larger devices, more of them, or a quantised model"


def _gib(size: float | None) -> str:
    return "unknown" if size is None else f"{size / GIB:.{1 if size >= GIB else 2}f} GiB"
