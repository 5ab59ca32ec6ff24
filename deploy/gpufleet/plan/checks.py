"""Loads documents and finds every mistake that shows without contacting a pool."""

from collections.abc import Iterator, Sequence

from gpufleet.engine.resolve import resolve, why_not
from gpufleet.hardware.table import Hardware, all_hardware, by_name
from gpufleet.model.hosts import LOCAL_HOST
from gpufleet.plan.cluster.checks import cluster_problems
from gpufleet.spec.flags import CHOOSING_GPUS, GPU_MASKS
from gpufleet.spec.fleet import Fleet, load_fleet
from gpufleet.spec.objects import ModelDeployment, Pool
from gpufleet.spec.problems import DocumentError, Problem


def checked_fleet(paths: Sequence[str]) -> Fleet:
    fleet, problems = examined_fleet(paths)
    if problems:
        raise DocumentError(problems)
    return fleet


def examined_fleet(paths: Sequence[str]) -> tuple[Fleet, list[Problem]]:
    problems: list[Problem] = []
    fleet = load_fleet(paths, [each.name for each in all_hardware()], problems)
    for deployment in fleet.deployments.values():
        if deployment.pool in fleet.pools and deployment.profile in fleet.profiles:
            problems += _deployment_problems(fleet, deployment, fleet.pools[deployment.pool])
            problems += _frontend_problems(fleet, deployment, fleet.pools[deployment.pool])
    return fleet, [*problems, *cluster_problems(fleet)]


def named_hardware(pool: Pool, deployment: ModelDeployment) -> list[Hardware]:
    """The GPU types that the documents give a deployment. With none, they are discovered."""
    if isinstance(deployment.replicas, dict):
        return [by_name(name) for name in deployment.replicas]
    return [by_name(pool.hardware)] if pool.hardware else []


def _deployment_problems(fleet: Fleet, deployment: ModelDeployment, pool: Pool) -> Iterator[Problem]:
    profile = fleet.profiles[deployment.profile]
    runtime = hosts.runtime if (hosts := pool.ssh or pool.local) else None
    for hardware in named_hardware(pool, deployment):
        if hardware.name != (pool.hardware or hardware.name) or (
            hardware.name == "cpu" and not pool.hardware
        ):
            message = f"pool {pool.name} needs `hardware: {hardware.name}`, or for GPUs no `hardware` at all"
            yield fleet.problem(deployment, ("replicas", hardware.name), message)
        elif reason := why_not(profile, hardware):
            yield fleet.problem(deployment, ("profile",), reason)
        elif runtime in ("podman", "docker") and not resolve(profile, hardware).image:
            message = f"{profile.name} has no engine.image, which {runtime} in pool {pool.name} needs"
            yield fleet.problem(deployment, ("profile",), message)
    if pool.hardware == "cpu":
        if deployment.replicas == "fill":
            yield fleet.problem(deployment, ("replicas",), f"fill counts GPUs, and pool {pool.name} has none")
        if deployment.placement.gpus:
            yield fleet.problem(deployment, ("placement", "gpus"), f"pool {pool.name} has no GPUs")
    for name in sorted(deployment.secrets.keys() & GPU_MASKS):
        yield fleet.problem(deployment, ("secrets", name), CHOOSING_GPUS)
    for name in sorted(deployment.secrets.keys() & profile.env.keys()):
        yield fleet.problem(
            deployment, ("secrets", name), f"is also in the env of {profile.name}; remove it there"
        )


def _frontend_problems(fleet: Fleet, deployment: ModelDeployment, pool: Pool) -> Iterator[Problem]:
    if deployment.frontend and pool.ssh and not deployment.frontend.hosts:
        yield fleet.problem(
            deployment, ("frontend",), "needs `hosts`: the inventory's hosts that run HAProxy"
        )
    if deployment.frontend and pool.local and set(deployment.frontend.hosts) - {LOCAL_HOST}:
        yield fleet.problem(
            deployment, ("frontend", "hosts"), "a local pool has this machine only; remove it"
        )
