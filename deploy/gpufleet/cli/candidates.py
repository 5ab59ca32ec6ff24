"""The launches that documents describe, as far as they tell without a pool."""

from collections.abc import Collection, Iterator

from gpufleet.cli.console import notice
from gpufleet.engine.resolve import resolve, why_not
from gpufleet.hardware.table import Hardware, all_hardware
from gpufleet.plan.checks import named_hardware
from gpufleet.plan.devices import as_declared
from gpufleet.rollout.preflight import Candidate
from gpufleet.spec.fleet import Fleet
from gpufleet.spec.loadtest import LoadTest
from gpufleet.spec.objects import ModelDeployment, ModelProfile


def candidates(
    fleet: Fleet, chosen: Collection[str] | None, hardware: Hardware | None
) -> Iterator[Candidate]:
    """Those of the chosen deployments, or with None, of every profile."""
    for profile in fleet.profiles.values():
        deployments = [
            each
            for each in fleet.deployments.values()
            if each.profile == profile.name and (chosen is None or each.name in chosen)
        ]
        is_only_a_base = fleet.deployments and fleet.is_base(profile)
        if not deployments and (chosen is not None or is_only_a_base):
            continue
        if hardware and (reason := why_not(profile, hardware)):
            notice("warning", reason, "yellow")
            continue
        for deployment in deployments or (None,):
            yield from _candidates(fleet, profile, deployment, hardware)


def _candidates(
    fleet: Fleet, profile: ModelProfile, deployment: ModelDeployment | None, asked: Hardware | None
) -> Iterator[Candidate]:
    pool = fleet.pools[deployment.pool] if deployment else None
    kinds = [asked] if asked else named_hardware(pool, deployment) if pool and deployment else []
    tests, gating = _load_tests(fleet, deployment)
    for kind in kinds:
        device = as_declared(kind, pool, fleet.host_profiles.get(pool.host_profile or "")) if pool else kind
        yield Candidate(profile, resolve(profile, kind), device, pool, deployment, tests, gating)
    if not kinds:  # any GPU may turn up, so each way in which the overrides resolve is checked
        launches = (resolve(profile, each) for each in all_hardware() if not why_not(profile, each))
        for launch in {each.revision: each for each in launches}.values():
            yield Candidate(profile, launch, None, pool, deployment, tests, gating)


def _load_tests(fleet: Fleet, deployment: ModelDeployment | None) -> tuple[tuple[LoadTest, ...], str | None]:
    """Those that the deployment names. With one profile, `bench` can send any to it."""
    gating = deployment.rollout.gates.load_test if deployment else None
    watching = deployment.monitor.load_test if deployment and deployment.monitor else None
    names = filter(None, [gating, watching])
    is_alone = sum(not fleet.is_base(each) for each in fleet.profiles.values()) == 1
    others = (test for test in fleet.load_tests.values() if is_alone and not fleet.is_base(test))
    tests = {test.name: test for test in (*(fleet.load_tests[name] for name in names), *others)}
    return tuple(tests.values()), gating
