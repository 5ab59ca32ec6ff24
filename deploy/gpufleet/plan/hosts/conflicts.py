"""Finds what would stop a replica from starting, before anything is changed."""

from collections.abc import Iterator, Mapping, Sequence

from gpufleet.model.hosts import Observation
from gpufleet.model.record import Slot
from gpufleet.plan.hosts.changes import Start

_HIGHEST_PORT = 65535


def port_conflicts(
    starts: Sequence[Start], slots: Mapping[str, Sequence[Slot]], observation: Observation
) -> Iterator[str]:
    """`slots` are those that each deployment of the pool will have."""
    owners: dict[tuple[str, int], list[str]] = {}
    for slot in (slot for each in slots.values() for slot in each):
        owners.setdefault((slot.host, slot.port), []).append(slot.name)
    ours = set()
    for host in observation.hosts.values():
        for replica in host.replicas:
            spec = replica.spec
            if spec.pool != observation.pool:
                owners.setdefault((host.name, spec.port), []).append(f"{spec.name} of pool {spec.pool}")
            elif replica.state != "down":
                ours.add((host.name, spec.port))
    for slot in (start.wanted.slot for start in starts):
        where, fix = f"{slot.name} needs port {slot.port} on {slot.host}", "choose another `port`"
        if others := [name for name in owners[slot.host, slot.port] if name != slot.name]:
            yield f"{where}, and so does {others[0]}; {fix}"
        elif slot.port > _HIGHEST_PORT:
            yield f"{where}, which does not exist; {fix}"
        elif slot.port in observation.hosts[slot.host].ports and (slot.host, slot.port) not in ours:
            yield f"{where}, where another program listens; stop it or {fix}"


def launch_conflicts(starts: Sequence[Start], observation: Observation) -> Iterator[str]:
    deployed = {
        (host, replica.spec.deployment, name)
        for (host, _), replica in observation.own_replicas().items()
        for name in replica.fingerprints
    }
    for start in starts:
        deployment, host, launch = start.wanted.deployment, start.wanted.slot.host, start.wanted.intent.launch
        runtime = start.wanted.intent.runtime
        for name, ref in launch.secrets.items():
            if name not in observation.fingerprints[deployment] and (host, deployment, name) not in deployed:
                yield f"{deployment}: the secret {name} is neither here nor on {host}; {ref.remedy}"
        if runtime != "process" and not launch.image:
            yield f"{deployment}: {runtime} needs engine.image for {launch.hardware}; set one"
        if runtime == "process" and observation.supervisor == "supervisord":
            for mount in (mount for mount in launch.mounts if mount.target != mount.host):
                yield f"{deployment}: supervisord cannot mount {mount.host} elsewhere; drop its `path`"
