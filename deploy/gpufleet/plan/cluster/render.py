"""A pool's objects with no cluster to ask: for review, Argo CD or Flux. They hold no state and no secret."""

from collections.abc import Iterator, Sequence

from gpufleet.hardware.table import Hardware, by_name
from gpufleet.host.files import Json
from gpufleet.model.errors import InputError
from gpufleet.plan.cluster import objects
from gpufleet.plan.cluster.counts import counts_by_type, objection, spread
from gpufleet.plan.cluster.offers import catalogue_offer
from gpufleet.plan.cluster.workload import Workload
from gpufleet.plan.goal import Goal, Wanted
from gpufleet.spec.objects import Pool


def render_objects(goal: Goal, hardware: Sequence[Hardware]) -> list[Json]:
    deployments = sorted(goal.deployments, key=lambda wanted: wanted.name)
    return [item for wanted in deployments for item in _objects(goal.pool, wanted, hardware)]


def _objects(pool: Pool, wanted: Wanted, hardware: Sequence[Hardware]) -> Iterator[Json]:
    deployment = wanted.deployment
    counts = _counts(wanted, hardware)
    total = None if deployment.replicas == "external" else sum(count or 0 for count in counts.values())
    yield objects.service_object(pool, deployment)
    yield objects.budget_object(pool, deployment, total)
    for name, count in sorted(counts.items()):
        kind = by_name(name)
        workload = Workload(pool, deployment, wanted.launch_on(kind), catalogue_offer(pool, kind))
        # Nothing is known of spare GPUs, and stopping first is the order that always finishes.
        strategy = objects.update_strategy(objects.batch_size(deployment, total), int(kind.vendor == "cpu"))
        yield objects.deployment_object(workload, count, strategy)


def _counts(wanted: Wanted, hardware: Sequence[Hardware]) -> dict[str, int | None]:
    replicas, given = wanted.deployment.replicas, counts_by_type(wanted.deployment)
    if replicas == "fill":
        raise InputError(f"{wanted.name}: `replicas: fill` depends on the nodes; give a count to render it")
    kinds = [by_name(name) for name in given] if given else hardware
    objections = {kind.name: objection(wanted, kind) for kind in kinds}
    usable = sorted(name for name, reason in objections.items() if not reason)
    if not usable or (given and len(usable) < len(given)):
        reasons = (
            "; ".join(filter(None, objections.values())) or "set hardware in the Pool, or pass --hardware"
        )
        raise InputError(f"{wanted.name}: {reasons}")
    if isinstance(replicas, int):
        given = spread(replicas, {}, dict.fromkeys(usable, replicas))
    return dict(given) if given else dict.fromkeys(usable)
