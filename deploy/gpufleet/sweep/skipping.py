"""Asks preflight which runs of a Sweep are certain to fail."""

from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from gpufleet.hardware.table import Hardware
from gpufleet.plan.devices import as_declared
from gpufleet.plan.sweep import Configuration, Run
from gpufleet.rollout.preflight import Candidate, inspect
from gpufleet.spec.fleet import Fleet
from gpufleet.spec.hostprofile import HostOverride, HostProfile
from gpufleet.spec.objects import Pool
from gpufleet.spec.sweep import Sweep


def vetted_runs(
    sweep: Sweep, configurations: Sequence[Configuration], fleet: Fleet, hardware: Hardware, offline: bool
) -> list[tuple[Configuration, Run, str | None]]:
    """Each run in order, with the reason to skip it, if there is one."""
    pool = fleet.pools[sweep.pool] if sweep.pool else Pool(name=sweep.name)
    candidates: dict[str, Candidate] = {}
    runs = []
    for number, each in enumerate(configurations):
        device = as_declared(hardware, pool, _host_profile(each, fleet, pool, hardware))
        for run in each.runs:
            test = run.workload.get("loadTest")
            # Findings are told apart by their profile's name, and one call looks each model up once.
            key = f"{number}/{test}"
            candidates[key] = Candidate(
                replace(each.profile, name=key),
                each.launch,
                device,
                pool,
                load_tests=(fleet.load_tests[test],) if test else (),
                gating_test=test,
            )
            runs.append((each, run, key))
    reasons: dict[str | None, str] = {}
    for finding in inspect(list(candidates.values()), offline):
        if finding.severity == "error":
            reasons.setdefault(finding.profile, f"{finding.reason} [{finding.id}]")
    return [(each, run, reasons.get(key)) for each, run, key in runs]


def _host_profile(configuration: Configuration, fleet: Fleet, pool: Pool, hardware: Hardware) -> HostProfile:
    """The pool's, with the matrix's settings as its last override."""
    base = fleet.host_profiles.get(pool.host_profile or "", HostProfile(name=pool.name))
    settings = {name: value for name, value in configuration.host.items() if value is not None}
    last = msgspec.convert({"when": {"vendor": hardware.vendor}, **settings}, HostOverride)
    return replace(base, overrides=(*base.overrides, last))
