"""Hosts and GPUs that are out of service."""

from collections import defaultdict
from collections.abc import Iterator

from msgspec.structs import replace

from gpufleet.model.hosts import Host, Observation
from gpufleet.model.plan import Step
from gpufleet.model.record import Record
from gpufleet.plan.goal import Goal
from gpufleet.spec.problems import suggest

DRAINED_BY_HAND = "drained for maintenance"


def with_maintenance(goal: Goal, record: Record) -> Record:
    drained = {host: reason for host, reason in record.drained.items() if host != goal.undrain}
    gpus = defaultdict(
        set, {host: {*each} for host, each in record.quarantined.items() if host != goal.undrain}
    )
    for slot in (slot for each in record.deployments.values() for slot in each.slots):
        if slot.name in goal.quarantine and slot.devices:
            gpus[slot.host].update(device.pci for device in slot.devices)
    return replace(
        record,
        drained=({goal.drain: DRAINED_BY_HAND} if goal.drain else {}) | drained,
        quarantined={host: tuple(sorted(each)) for host, each in gpus.items()},
    )


def as_deployed(goal: Goal, record: Record) -> Goal:
    """Draining a host must not also carry out a change of count or port that has not been applied."""
    deployed = []
    for wanted in goal.deployments:
        stored = record.deployments[wanted.name]
        replicas = "fill" if wanted.deployment.replicas == "fill" else len(stored.slots)
        deployment = replace(wanted.deployment, replicas=replicas, port=stored.port or wanted.deployment.port)
        deployed.append(replace(wanted, deployment=deployment))
    return replace(goal, deployments=tuple(deployed))


def steps(stored: Record, record: Record) -> Iterator[Step]:
    for host in sorted(record.drained.keys() ^ stored.drained.keys()):
        detail = "goes out of service" if host in record.drained else "returns to service"
        yield Step(action="record", subject=host, detail=detail)
    for host in sorted({host for host, _ in record.quarantined.items() ^ stored.quarantined.items()}):
        gpus = " ".join(record.quarantined.get(host) or stored.quarantined[host])
        detail = f"takes {gpus} out of service" if host in record.quarantined else f"gets {gpus} back"
        yield Step(action="record", subject=host, detail=detail)


def unknown_hosts(goal: Goal, observation: Observation, stored: Record) -> Iterator[str]:
    known = {*observation.hosts, *observation.unreachable}
    for wanted in goal.deployments:
        for host in sorted(set(wanted.deployment.placement.hosts) - known):
            yield f'{wanted.name}: placement.hosts: the pool has no host "{host}"{suggest(host, known)}'
    if (named := goal.drain or goal.undrain) and named not in {*known, *stored.drained, *stored.quarantined}:
        yield f'the pool has no host "{named}"{suggest(named, known)}'


def host_warnings(observation: Observation, stored: Record, record: Record) -> Iterator[str]:
    for host, found in observation.hosts.items():
        yield from (f"{host}: {problem}" for problem in found.facts.problems)
        if gpus := record.quarantined.get(host):
            neighbours = ", ".join(_in_hive(found, gpus)) or "no replica"
            yield (
                f"{host}: GPU {' '.join(gpus)} is out of service until `undrain`; "
                f"a reset would stop {neighbours}"
            )
    for who in sorted({host.lock["holder"]["who"] for host in observation.hosts.values() if host.lock}):
        yield f"a run by {who} holds the lock, so this plan can show work that it has in hand"
    for host in sorted(record.drained.keys() & stored.drained.keys()):
        yield f"{host} is left alone until `undrain`: {record.drained[host]}"
    used = {slot.host for each in stored.deployments.values() for slot in each.slots}
    for host in sorted(used - observation.hosts.keys() - observation.unreachable.keys()):
        yield f"{host} has left the inventory with replicas on it; put it back and drain it first"


def _in_hive(host: Host, gpus: tuple[str, ...]) -> list[str]:
    """Resetting one GPU resets all that share its XGMI hive."""
    hives = {gpu.hive for gpu in host.facts.gpus if gpu.pci in gpus and gpu.hive}
    reset = {*gpus, *(gpu.pci for gpu in host.facts.gpus if gpu.hive in hives)}
    return sorted(each.spec.name for each in host.replicas if reset & {ref.pci for ref in each.spec.devices})
