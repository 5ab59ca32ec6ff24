"""Applies rules.yaml, and checks that the model's heads divide among the GPUs."""

from collections.abc import Iterator, Mapping
from typing import Any

from gpufleet.engine.catalogue import catalogues_around, number_of
from gpufleet.model.finding import Finding
from gpufleet.preflight.case import Case
from gpufleet.preflight.knowledge import Condition, Rule, rules
from gpufleet.preflight.traits import launch_traits, load_traits
from gpufleet.preflight.versions import doubted

_LARGEST_ADVISED_TP = 16


def check_rules(case: Case) -> Iterator[Finding]:
    traits, tp = launch_traits(case), case.size("tensor")
    sizes = workable_sizes(case)
    closest = min(sizes, key=lambda size: (abs(size - tp), size), default=None)
    words = {
        "version": case.version,
        "product": case.hardware and case.hardware.product,
        "context": case.context,
        "heads": case.shape and case.shape.heads // tp,
        "other_tp": f"set tensor-parallel-size: {closest}" if closest else "use another vLLM",
    }
    if case.shape and case.shape.heads % tp:
        reason = f"the model's {case.shape.heads} attention heads do not divide among {tp} GPUs"
        field, fix = ("args", "tensor-parallel-size"), f"use one of {', '.join(map(str, sizes or [1]))}"
        finding = Finding(id="heads", severity="error", reason=reason, fix=fix, field=field)
        yield doubted(finding) if case.has_hidden_settings else finding
    elif not _kv_heads_divide(case, tp):
        assert case.shape
        reason = f"the model's {case.shape.kv_heads} KV heads can be neither split nor copied among {tp} GPUs"
        field, fix = ("args", "tensor-parallel-size"), str(words["other_tp"])
        yield Finding(id="heads", severity="warning", reason=reason, fix=fix, field=field)
    yield from (_finding(case, rule, words) for rule in rules() if _holds(rule.when, case, traits, tp))
    for test in case.load_tests:
        found, figures = load_traits(case, test)
        for rule in rules():
            if _holds(rule.when, case, found, tp):
                yield _finding(case, rule, words | figures)


def workable_sizes(case: Case) -> list[int]:
    """The tensor-parallel sizes that the model's heads allow with this engine."""
    if case.shape is None:
        return []
    traits = launch_traits(case)
    limits = [rule.when for rule in rules() if rule.when.heads_per_gpu_outside]
    return [
        size
        for size in range(1, _LARGEST_ADVISED_TP + 1)
        if case.shape.heads % size == 0
        and _kv_heads_divide(case, size)
        and not any(_holds(limit, case, traits, size) for limit in limits)
    ]


def _kv_heads_divide(case: Case, tp: int) -> bool:
    shape = case.shape
    return not shape or bool(shape.latent_size) or max(shape.kv_heads, tp) % min(shape.kv_heads, tp) == 0


def _holds(when: Condition, case: Case, traits: Mapping[str, bool], tp: int) -> bool:
    hardware = case.hardware
    if not all(map(traits.get, when.traits)) or (when.arch and not (hardware and hardware.arch in when.arch)):
        return False
    if when.lacks and not (hardware and hardware.dtypes is not None and when.lacks not in hardware.dtypes):
        return False
    if when.heads_per_gpu_outside and (
        not case.shape or case.shape.heads % tp or case.shape.heads // tp in when.heads_per_gpu_outside
    ):
        return False
    if case.version is None:
        return when.or_unknown_version or not (when.since or when.before)
    return number_of(when.since or "0.0.0") <= case.version.number < number_of(when.before or "9999.0.0")


def _finding(case: Case, rule: Rule, words: Mapping[str, Any]) -> Finding:
    finding = Finding(
        id=rule.id,
        severity=rule.severity,
        reason=rule.reason.format_map(words),
        fix=rule.fix.format_map(words),
        field=rule.field,
        source=rule.source,
        hardware=case.hardware.name if case.hardware and (rule.when.arch or rule.when.lacks) else None,
    )
    # A fork or an unreleased build may have mended what its version number suggests.
    version = None if case.catalogue else case.version
    is_stock = version is not None and version.is_release and bool(catalogues_around(version))
    is_certain = (is_stock or not (rule.when.since or rule.when.before)) and not case.has_hidden_settings
    return finding if is_certain else doubted(finding)
