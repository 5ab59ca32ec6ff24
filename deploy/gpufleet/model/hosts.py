"""What is observed on the hosts of an SSH or local pool."""

from typing import Any, NamedTuple

from gpufleet.model.base import Value
from gpufleet.model.facts import Facts
from gpufleet.model.launch import Launch
from gpufleet.model.record import DeviceRef, Record
from gpufleet.model.status import State

LOCAL_HOST = "localhost"
CANARY_SUFFIX = "-canary"  # where a replica's name has its number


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


class Running(NamedTuple):
    """A replica that `apply` made, in whatever state, with its host."""

    host: str
    replica: Replica

    @property
    def name(self) -> str:
        return self.replica.spec.name

    @property
    def key(self) -> tuple[str, str]:
        return self.host, self.name

    @property
    def launch(self) -> Launch:
        assert self.replica.spec.intent
        return self.replica.spec.intent.launch

    @property
    def is_canary(self) -> bool:
        return self.name.endswith(CANARY_SUFFIX)


class FrontendState(Value, frozen=True, kw_only=True):
    deployment: str
    listen: str
    port: int
    servers: dict[str, str]  # address and port by replica
    intact: bool  # it runs, with these routes and no edit


class Host(Value, frozen=True, kw_only=True):
    name: str
    facts: Facts
    tuning: dict[str, Any]
    record: Record | None = None
    lock: dict[str, Any] | None = None
    ports: frozenset[int] = frozenset()
    replicas: tuple[Replica, ...] = ()  # of every pool that uses the host
    frontends: tuple[FrontendState, ...] = ()
    address: str | None = None  # as SSH finds it; looked up only for frontends


class Observation(Value, frozen=True, kw_only=True):
    pool: str
    supervisor: str
    hosts: dict[str, Host]
    outsiders: dict[str, Host] = {}  # frontends' hosts that are not in the pool's group
    unreachable: dict[str, str] = {}
    fingerprints: dict[str, dict[str, str]] = {}  # by deployment, of the secrets that this machine has

    @property
    def record(self) -> Record:
        copies = (host.record for _, host in sorted(self.hosts.items()) if host.record)
        return max(copies, key=lambda record: record.number, default=Record())

    @property
    def machines(self) -> dict[str, Host]:
        return self.hosts | self.outsiders

    def running(self, deployment: str | None = None) -> list[Running]:
        return [
            Running(host, replica)
            for (host, _), replica in sorted(self.own_replicas().items())
            if replica.spec.intent and deployment in (None, replica.spec.deployment)
        ]

    def own_replicas(self) -> dict[tuple[str, str], Replica]:
        """By host and name."""
        return {
            (host.name, replica.spec.name): replica
            for host in self.hosts.values()
            for replica in host.replicas
            if replica.spec.pool == self.pool
        }
