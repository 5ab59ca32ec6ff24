"""Mistakes that only show once it is known whether a deployment's pool is a Kubernetes one."""

from collections.abc import Iterator

import msgspec

from gpufleet.hardware.table import all_hardware, by_name
from gpufleet.plan.cluster import names
from gpufleet.plan.cluster.counts import counts_by_type
from gpufleet.plan.cluster.offers import catalogue_offer
from gpufleet.plan.cluster.scheduling import Affinity, demands_of
from gpufleet.plan.cluster.template import engine_of, pod_template
from gpufleet.plan.cluster.workload import UNROUTE_SECONDS, Workload
from gpufleet.plan.goal import Wanted
from gpufleet.spec.fleet import Fleet
from gpufleet.spec.objects import ModelDeployment, Pool
from gpufleet.spec.problems import FieldPath, Problem

Mistakes = Iterator[tuple[FieldPath, str]]


def cluster_problems(fleet: Fleet) -> Iterator[Problem]:
    for pool in fleet.pools.values():
        yield from (fleet.problem(pool, *mistake) for mistake in _of_pool(pool))
    for deployment in fleet.deployments.values():
        home, profile = fleet.pools.get(deployment.pool), fleet.profiles.get(deployment.profile)
        if home and profile:
            wanted = Wanted(deployment=deployment, profile=profile)
            mistakes = _on_cluster(home, wanted) if home.kubernetes else _on_hosts(deployment)
            yield from (fleet.problem(deployment, *mistake) for mistake in mistakes)


def _of_pool(pool: Pool) -> Mistakes:
    if pool.kubernetes is None:
        return
    if pool.weight_cache and pool.kubernetes.weight_cache_claim:
        yield ("weightCache",), "does nothing beside kubernetes.weightCacheClaim; remove one of them"
    if pool.mirrors.pip_index:
        yield ("mirrors", "pipIndex"), "does nothing on Kubernetes, where engines come in images"


def _on_hosts(deployment: ModelDeployment) -> Mistakes:
    where = f"needs a Kubernetes pool, and {deployment.pool} is not one"
    if deployment.pod:
        yield ("pod",), where
    if deployment.replicas == "external":
        yield ("replicas",), f"external {where}"
    for name, reference in deployment.secrets.items():
        if reference.kubernetes_secret:
            yield ("secrets", name, "kubernetesSecret"), f"{where}; use env or file"


def _on_cluster(pool: Pool, wanted: Wanted) -> Mistakes:
    deployment = wanted.deployment
    chosen = "where the device plugin chooses the GPUs"
    idle: list[tuple[FieldPath, object, str]] = [
        (("listen",), deployment.listen, "where engines listen on their pod's address"),
        (("frontend",), deployment.frontend, "where the Service is the stable address"),
        (("placement", "gpus"), deployment.placement.gpus, chosen),
        (("placement", "excludeGpus"), deployment.placement.exclude_gpus, chosen),
        (("container", "args"), deployment.container.args, "where pod.patch takes its place"),
    ]
    yield from ((path, f"does nothing on Kubernetes, {why}") for path, value, why in idle if value)
    for section in ("labels", "annotations"):
        for key in deployment.pod.get(section, ()):
            if key.startswith(names.PREFIX):
                yield ("pod", section, key), f"keys under {names.PREFIX} are gpufleet's own"
    named = list(counts_by_type(deployment) or filter(None, [pool.hardware]))
    kinds = [by_name(name) for name in named] or list(all_hardware())
    kinds = [kind for kind in kinds if not wanted.why_not_on(kind)]
    imaged = [kind for kind in kinds if wanted.launch_on(kind).image]
    if len(imaged) < len(kinds) and (named or not imaged):
        yield ("profile",), f"{wanted.profile.name} has no engine.image, and a pod needs one"
    for kind in imaged[:1]:
        yield from _of_pod(Workload(pool, deployment, wanted.launch_on(kind), catalogue_offer(pool, kind)))


def _of_pod(workload: Workload) -> Mistakes:
    field = "affinity"
    try:
        msgspec.convert(workload.settings.affinity, Affinity)
        field = "patch"
        template = pod_template(workload)
        demands = demands_of(template)
        _ = demands.needs
    except ValueError as error:  # msgspec's errors are among them
        yield ("pod", field), f"does not make a pod: {error}".replace("`$", "`")
        return
    if not engine_of(template):
        yield ("pod", "patch"), f"removes the container called {names.ENGINE}"
    needed = UNROUTE_SECONDS + workload.drain_seconds
    if demands.termination_grace_period_seconds <= needed:
        is_patched = demands.termination_grace_period_seconds != workload.grace_seconds
        yield (
            ("pod", *(("patch", "spec") if is_patched else ()), "terminationGracePeriodSeconds"),
            f"would kill open requests: it must be more than {needed} ({UNROUTE_SECONDS} s to unroute "
            f"and {workload.drain_seconds} s to drain); raise it or lower rollout.drainTimeout",
        )
