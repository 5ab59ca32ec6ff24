"""What is observed on the hosts of an SSH or local pool."""

from typing import Any

from gpufleet.model.base import Value
from gpufleet.model.facts import Facts
from gpufleet.model.launch import Launch
from gpufleet.model.record import DeviceRef, Record
from gpufleet.model.status import State


class Intent(Value, frozen=True, kw_only=True):
    """What a replica was made from. A replica restarts when this, its port or its devices change."""

    launch: Launch
    runtime: str
    listen: str
    drain_seconds: int
    weight_cache: str | None = None
    image_pin: str | None = None
    commit: str | None = None


class StoredReplica(Value, frozen=True, kw_only=True):
    pool: str
    deployment: str
    name: str
    port: int
    devices: tuple[DeviceRef, ...]
    intent: Intent | None = None  # absent when a user's own playbook made the replica


class Condition(Value, frozen=True, kw_only=True):
    state: State = "unknown"
    reason: str = ""
    log: tuple[str, ...] = ()
    intact: bool = True  # its unit is enabled, and as gpufleet wrote it
    crashes: int = 0


class Replica(Condition, frozen=True, kw_only=True):
    spec: StoredReplica
    fingerprints: dict[str, str] = {}  # of its secrets


class Host(Value, frozen=True, kw_only=True):
    name: str
    facts: Facts
    tuning: dict[str, Any]
    record: Record | None = None
    lock: dict[str, Any] | None = None
    ports: frozenset[int] = frozenset()
    replicas: tuple[Replica, ...] = ()  # of every pool that uses the host


class Observation(Value, frozen=True, kw_only=True):
    pool: str
    supervisor: str
    hosts: dict[str, Host]
    unreachable: dict[str, str] = {}
    fingerprints: dict[str, dict[str, str]] = {}  # by deployment, of the secrets that this machine has

    @property
    def record(self) -> Record:
        copies = (host.record for _, host in sorted(self.hosts.items()) if host.record)
        return max(copies, key=lambda record: record.number, default=Record())

    def own_replicas(self) -> dict[tuple[str, str], Replica]:
        """By host and name."""
        return {
            (host.name, replica.spec.name): replica
            for host in self.hosts.values()
            for replica in host.replicas
            if replica.spec.pool == self.pool
        }
