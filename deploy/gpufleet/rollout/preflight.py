"""Gathers what preflight needs to know of some launches, and runs it."""

import dataclasses
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial

from msgspec.structs import replace

from gpufleet.engine.command import as_text
from gpufleet.hardware.table import Hardware
from gpufleet.model.errors import InputError
from gpufleet.model.finding import Finding
from gpufleet.model.launch import Launch
from gpufleet.plan.goal import Goal
from gpufleet.preflight.case import Case, draft_of
from gpufleet.preflight.run import preflight, upgrade_advice
from gpufleet.preflight.values import json_flag
from gpufleet.preflight.versions import doubted
from gpufleet.rollout.driver import Driver, Proposal
from gpufleet.spec.loadtest import LoadTest
from gpufleet.spec.objects import ModelDeployment, ModelProfile, Pool
from gpufleet.targets.catalogues import read_catalogue
from gpufleet.targets.models.library import Request, look_up
from gpufleet.targets.secrets import available_secrets

_MODELS_AT_ONCE = 4


@dataclass(frozen=True)
class Candidate:
    """A launch, with as much of its setting as is known."""

    profile: ModelProfile
    launch: Launch
    hardware: Hardware | None = None  # with the memory of one device
    pool: Pool | None = None
    deployment: ModelDeployment | None = None
    load_tests: tuple[LoadTest, ...] = ()
    gating_test: str | None = None


def inspect(candidates: Sequence[Candidate], offline: bool, upgrade_to: str | None = None) -> list[Finding]:
    requests = [_requests(each) for each in candidates]
    distinct = list(dict.fromkeys(request for own in requests for request in own))
    with ThreadPoolExecutor(_MODELS_AT_ONCE) as pool:
        models = dict(zip(distinct, pool.map(partial(look_up, offline=offline), distinct), strict=True))
    findings, catalogue = [], cache(read_catalogue)
    for candidate, own in zip(candidates, requests, strict=True):
        profile, deployment = candidate.profile, candidate.deployment
        case = Case(
            launch=candidate.launch,
            hardware=candidate.hardware,
            models={request.model: models[request] for request in own},
            catalogue=catalogue(profile.preflight.catalogue) if profile.preflight.catalogue else None,
            load_tests=candidate.load_tests,
            gating_test=candidate.gating_test,
        )
        found = preflight(profile, case) + (upgrade_advice(profile, case, upgrade_to) if upgrade_to else [])
        findings += [replace(each, deployment=deployment.name if deployment else None) for each in found]
    return list(dict.fromkeys(findings))


def _requests(candidate: Candidate) -> list[Request]:
    launch, deployment = candidate.launch, candidate.deployment
    own = Request(
        model=launch.model,
        revision=as_text(launch.args.get("revision") or "main"),
        mirror=launch.env.get("HF_ENDPOINT")
        or (candidate.pool.mirrors.hub_endpoint if candidate.pool else None),
        token=_token(deployment) if deployment else None,
        mounts=launch.mounts,
        with_weights=candidate.hardware is not None,
    )
    draft, revision = draft_of(launch), json_flag(launch.args, "speculative-config").get("revision")
    if draft and candidate.hardware:
        return [own, own._replace(model=draft, revision=as_text(revision or "main"))]
    return [own]


def _token(deployment: ModelDeployment) -> str | None:
    try:
        return available_secrets(deployment).get("HF_TOKEN")
    except InputError:  # whoever only validates need not be able to read the secrets
        return None


def propose(driver: Driver, goal: Goal) -> Proposal:
    """The driver's proposal with preflight's findings. What only removes, moves or replays is not checked."""
    proposal = driver.propose(goal)
    if goal.destroy is not None or goal.drain or goal.rollback is not None:
        return proposal
    plan = proposal.plan
    candidates = [
        Candidate(
            wanted.profile,
            launch,
            proposal.devices.get(wanted.name, {}).get(hardware),
            goal.pool,
            wanted.deployment,
            load_tests=(wanted.load_test,) if wanted.load_test else (),
            gating_test=wanted.load_test.name if wanted.load_test and not goal.skip_gates else None,
        )
        for wanted in goal.deployments
        for hardware, launch in proposal.launches.get(wanted.name, {}).items()
        if not wanted.replay
    ]
    # What already runs must stay open to repair, even if a newer gpufleet finds fault with it.
    changing = {step.deployment for step in plan.steps if step.action in ("create", "update", "gate")}
    is_tuning = any(step.action == "tune" for step in plan.steps)
    findings = tuple(
        each if each.deployment in changing or (is_tuning and each.memory) else doubted(each)
        for each in inspect(candidates, goal.offline)
    )
    plan = replace(
        plan,
        findings=findings,
        warnings=(*plan.warnings, *(each.text for each in findings if each.severity == "warning")),
        blockers=(*plan.blockers, *(each.text for each in findings if each.severity == "error")),
    )
    return dataclasses.replace(proposal, plan=plan)
