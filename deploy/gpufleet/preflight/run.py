"""All the checks of one launch, and what a move to another vLLM would add to them."""

import dataclasses
from collections.abc import Iterator

from msgspec.structs import replace

from gpufleet.model.finding import Finding
from gpufleet.preflight.case import Case
from gpufleet.preflight.knowledge import rules
from gpufleet.preflight.memory import check_memory
from gpufleet.preflight.rules import check_rules
from gpufleet.preflight.versions import check_flags
from gpufleet.spec.flags import flag_name
from gpufleet.spec.objects import ModelProfile
from gpufleet.spec.problems import suggest

_IDS = (
    *("flag-unknown", "flag-removed", "flag-too-new", "flag-deprecated", "flag-abbreviated", "flag-value"),
    *("variable-unknown", "variable-removed", "variable-too-new", "variable-value"),
    *("version-unknown", "heads", "memory"),
)


def finding_ids() -> set[str]:
    return {*_IDS, *(rule.id for rule in rules())}


def preflight(profile: ModelProfile, case: Case) -> list[Finding]:
    found = [*check_flags(case.launch, case.catalogue), *check_rules(case)]
    if memory := check_memory(case):
        found.append(replace(memory, hardware=case.launch.hardware))
    kept = [each for each in found if not _is_silenced(each, profile)]
    return [replace(each, profile=profile.name) for each in (*kept, *_strange_ids(profile))]


def upgrade_advice(profile: ModelProfile, case: Case, version: str) -> list[Finding]:
    """What is wrong on that version, and is not already as wrong on the profile's own."""
    moved = dataclasses.replace(case, launch=replace(case.launch, version=version), catalogue=None)
    known = {(each.id, each.field, each.severity) for each in preflight(profile, case) if case.version}
    return [
        replace(each, reason=f"after a move to {version}: {each.reason}")
        for each in preflight(profile, moved)
        if (each.id, each.field, each.severity) not in known and (case.version or _is_about_names(each))
    ]


def _is_about_names(finding: Finding) -> bool:
    return finding.id.startswith(("flag-", "variable-", "version-")) or finding.id == "aiter-mla-heads"


def _is_silenced(finding: Finding, profile: ModelProfile) -> bool:
    """By its id, or by `id:name` for one flag, key or variable."""
    names = {flag_name(str(part)) for part in finding.field[1:]}
    entries = (each.partition(":") for each in profile.preflight.ignore)
    return any(
        id == finding.id and (not colon or flag_name(name.strip()) in names) for id, colon, name in entries
    )


def _strange_ids(profile: ModelProfile) -> Iterator[Finding]:
    for name in (each.partition(":")[0] for each in profile.preflight.ignore):
        if name not in finding_ids():
            yield Finding(
                id="ignore-unknown",
                severity="warning",
                reason=f'no finding has the id "{name}"',
                fix=suggest(name, finding_ids())[2:] or "remove it",
                field=("preflight", "ignore"),
            )
