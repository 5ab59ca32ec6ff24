"""Says why a vLLM lacks a flag, a key or a variable, and what to write instead."""

from collections.abc import Collection

from gpufleet.engine.catalogue import Catalogue, Section, number_of, releases, releases_with
from gpufleet.engine.version import parse_version
from gpufleet.model.finding import Finding, Severity
from gpufleet.preflight.knowledge import successors
from gpufleet.spec.problems import nearest

_FORK = "for a fork, give the profile its own catalogue (gpufleet flags --help)"


def spelled(name: str) -> str:
    flag, _, key = name.partition(".")
    return name if name.startswith("VLLM_") else f"{key} in --{flag}" if key else f"--{name}"


def lacking(
    section: Section,
    name: str,
    catalogue: Catalogue,
    siblings: Collection[str],
    severity: Severity,
    field: tuple[str, ...],
) -> Finding:
    """`siblings` are the names that a typo could have meant."""
    version = parse_version(catalogue.version)
    number = version.number if version else number_of(releases()[-1])
    having = releases_with(section, name)
    earlier = [each for each in having if number_of(each) < number]
    later = [each for each in having if number_of(each) > number]
    reason = f"vLLM {catalogue.version} has no {spelled(name[:100])}"
    if earlier:
        kind, fix = "removed", _replacement(name, catalogue)
        reason += f": it was last seen in {earlier[-1]}" + (f", and is back in {later[0]}" if later else "")
    elif later:
        kind, fix = "too-new", f"remove it, or move to vLLM {later[0]}"
        reason += f": it is first seen in {later[0]}"
    else:
        # Only the last part counts, or any two keys of one flag would look alike.
        by_tail = {each.rpartition(".")[2].removeprefix("VLLM_"): each for each in siblings}
        match = nearest(name.rpartition(".")[2].removeprefix("VLLM_"), by_tail)
        advice = f"did you mean {spelled(by_tail[match])}? If not, remove it" if match else "remove it"
        kind, fix = "unknown", f"{advice}; {_FORK}"
    return Finding(id=f"{section[:-1]}-{kind}", severity=severity, reason=reason, fix=fix, field=field)


def _replacement(name: str, catalogue: Catalogue) -> str:
    present = [
        each for each in successors().get(name, ()) if each in catalogue.flags or each in catalogue.variables
    ]
    return f"use {' and '.join(map(spelled, present))} instead" if present else "remove it"
