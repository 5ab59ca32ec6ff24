"""Shares a deployment's replicas among GPU types."""

from collections.abc import Iterable, Mapping

from gpufleet.hardware.table import Hardware, by_name
from gpufleet.host.files import Json
from gpufleet.plan.cluster import names
from gpufleet.plan.goal import Wanted
from gpufleet.spec.objects import ModelDeployment


def counts_by_type(deployment: ModelDeployment) -> dict[str, int] | None:
    """The document's own map, if it has one, with each type under its main name."""
    replicas = deployment.replicas
    return (
        {by_name(name).name: count for name, count in replicas.items()}
        if isinstance(replicas, dict)
        else None
    )


def full_count(live: Json | None) -> int:
    """A Deployment's replicas, with those whose GPUs a canary has taken."""
    noted = names.dig(live, "metadata", "annotations", names.FULL_COUNT)
    return int(noted or names.dig(live, "spec", "replicas") or 0)


def running_counts(workloads: Iterable[Json]) -> dict[str, int]:
    stable = (item for item in workloads if names.label(item, names.TRACK) == names.STABLE)
    return {names.label(item, names.HARDWARE) or "": full_count(item) for item in stable}


def objection(wanted: Wanted, hardware: Hardware) -> str | None:
    """Why the profile cannot run in a pod on this hardware."""
    if reason := wanted.why_not_on(hardware):
        return reason
    if not wanted.launch_on(hardware).image:
        return f"{wanted.profile.name} has no engine.image for {hardware.name}, and a pod needs one"
    return None


def spread(total: int, current: Mapping[str, int], limits: Mapping[str, int]) -> dict[str, int]:
    """Replicas stay on their type while they fit there. New ones go where there is most room."""
    counts = {name: current.get(name, 0) for name in limits}

    def room(name: str) -> int:
        return limits[name] - counts[name]

    while sum(counts.values()) > total:
        counts[min((name for name in counts if counts[name]), key=room)] -= 1
    while sum(counts.values()) < total:
        counts[max(counts, key=room)] += 1
    while room(crowded := min(counts, key=room)) < 0 < room(roomy := max(counts, key=room)):
        counts[crowded] -= 1
        counts[roomy] += 1
    return counts
