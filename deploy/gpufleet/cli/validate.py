"""`gpufleet validate`: the schemas, the references and preflight. It contacts no pool."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from gpufleet.cli.common import Format, HardwareName, Names, Offline, Output, Paths, Pools, load, select
from gpufleet.cli.console import err, notice, out, print_json
from gpufleet.model.errors import ExitCode, InputError
from gpufleet.model.finding import Finding
from gpufleet.spec.problems import DocumentError, FieldPath, Problem

if TYPE_CHECKING:
    from gpufleet.spec.fleet import Fleet

UpgradeTo = Annotated[
    str | None,
    typer.Option("--upgrade-to", metavar="VERSION", help="Also report what a move to this vLLM would break."),
]
_STYLES = {"error": "red", "warning": "yellow", "note": "cyan"}


def validate(
    paths: Paths,
    hardware: HardwareName = None,
    upgrade_to: UpgradeTo = None,
    names: Names = None,
    pools: Pools = None,
    offline: Offline = False,
    output: Output = Format.TEXT,
) -> None:
    """Check documents, their flags against vLLM's, and whether their models fit.

    Example: gpufleet validate fleet/ --hardware mi300x
    """
    from gpufleet.cli.candidates import candidates
    from gpufleet.engine.version import parse_version
    from gpufleet.hardware.table import by_name
    from gpufleet.rollout.preflight import inspect

    kind = by_name(hardware) if hardware else None
    if upgrade_to is not None and not parse_version(upgrade_to):
        raise InputError(f"--upgrade-to: {upgrade_to!r} is not a vLLM version such as 0.35.0")
    try:
        fleet = load(paths)
    except DocumentError as error:
        if output is Format.JSON:
            print_json(
                {"valid": False, "problems": [each._asdict() for each in error.problems], "findings": []}
            )
        raise
    chosen = (
        [each.name for goal in select(fleet, names, pools) for each in goal.deployments]
        if names or pools
        else None
    )
    with err.status("Reading the models' metadata"):
        findings = _merged(inspect(list(candidates(fleet, chosen, kind)), offline, upgrade_to))
    if output is Format.JSON:
        _print_as_json(fleet, findings)
    else:
        _print(fleet, findings)
    if any(each.severity == "error" for each in findings):
        raise typer.Exit(ExitCode.BAD_INPUT)


def _merged(findings: Sequence[Finding]) -> list[Finding]:
    """Each is told once, however many deployments share it. Errors come last, nearest the prompt."""
    from msgspec.structs import replace

    distinct = dict.fromkeys(replace(each, deployment=None) for each in findings)
    return sorted(distinct, key=lambda each: -list(_STYLES).index(each.severity))


def _print(fleet: "Fleet", findings: Sequence[Finding]) -> None:
    for finding in findings:
        notice(finding.severity, str(_located(fleet, finding)._replace(field="")), _STYLES[finding.severity])
    if errors := sum(each.severity == "error" for each in findings):
        err.print(f"{errors} error{'s' * (errors > 1)}. To waive one, list its [id] in preflight.ignore.")
    else:
        count = sum(map(len, fleet.sources.values()))
        out.print("1 document is valid" if count == 1 else f"{count} documents are valid")


def _print_as_json(fleet: "Fleet", findings: Sequence[Finding]) -> None:
    from msgspec import to_builtins

    places = [_located(fleet, each) for each in findings]
    pairs = list(zip(findings, places, strict=True))
    problems = [place._asdict() for finding, place in pairs if finding.severity == "error"]
    located = [to_builtins(finding) | {"file": place.file, "line": place.line} for finding, place in pairs]
    print_json({"valid": not problems, "problems": problems, "findings": located})


def _located(fleet: "Fleet", finding: Finding) -> Problem:
    profile = fleet.profiles[str(finding.profile)]
    written = fleet.sources["ModelProfile"][profile.name].section("spec")

    def paths() -> Iterator[FieldPath]:
        section, *names = finding.field
        if names and names[0] not in written.section(section):
            for index, override in written.sections("overrides"):
                if override.section(section).get(names[0]) is not None:
                    yield ("overrides", index, *finding.field)
        yield finding.field

    return fleet.problem(profile, next(paths()), finding.text)
