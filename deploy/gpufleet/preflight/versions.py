"""Chooses the catalogues for a launch's vLLM, and keeps as errors only what they make certain."""

from collections.abc import Iterator

from msgspec.structs import replace

from gpufleet.engine.catalogue import Catalogue, catalogues_around, nearest_catalogues, number_of, releases
from gpufleet.engine.version import Version, engine_version
from gpufleet.model.finding import Finding
from gpufleet.model.launch import Launch
from gpufleet.preflight.flags import check_against


def check_flags(launch: Launch, own: Catalogue | None) -> Iterator[Finding]:
    version = engine_version(launch)
    if own:
        yield from check_against(own, launch)
    elif version and (around := catalogues_around(version)):
        yield from _agreed(version, around, launch)
    else:
        yield from _unknown(version, launch)


def doubted(finding: Finding, why: str = "") -> Finding:
    severity = "warning" if finding.severity == "error" else finding.severity
    return replace(finding, severity=severity, reason=finding.reason + (f"; {why}" if why else ""))


def _agreed(version: Version, around: list[Catalogue], launch: Launch) -> Iterator[Finding]:
    """A release between two catalogues has whatever both have, and lacks whatever both lack."""
    results = [{each.field: each for each in check_against(catalogue, launch)} for catalogue in around]
    # Patch releases change little, so what only another minor version objects to is not worth a word.
    minor = [
        r
        for r, each in zip(results, around, strict=True)
        if number_of(each.version)[:2] == version.number[:2]
    ]
    for field, finding in {key: each for result in minor for key, each in result.items()}.items():
        alike = [field in result and result[field].severity == finding.severity for result in results]
        if not all(alike):
            differing = around[alike.index(False)].version
            yield doubted(finding, f"{differing} differs, and {version} has no catalogue of its own")
        elif not version.is_release:
            yield doubted(finding, "an unreleased build may differ")
        elif len(around) > 1:
            sides = f"{version} lies between {around[0].version} and {around[1].version}, which agree"
            yield replace(finding, reason=f"{finding.reason}; {sides}")
        else:
            yield finding


def _unknown(version: Version | None, launch: Launch) -> Iterator[Finding]:
    is_ancient = version is not None and version.number < number_of(releases()[0])
    (nearest,) = nearest_catalogues(version)
    why = f"vLLM {version} is unknown to this gpufleet" if version else "the vLLM version is unknown"
    checked = "not checked" if is_ancient else f"only compared with {nearest.version}"
    yield Finding(
        id="version-unknown",
        severity="note",
        reason=f"{why}, so flags and variables are {checked}",
        fix="make its catalogue with `gpufleet flags`" if version else "set engine.version, or pin the image",
        field=("engine",),
    )
    if not is_ancient:
        yield from map(doubted, check_against(nearest, launch))
