"""What runs in a pool, and how to reach it."""

from typing import Any, Literal

from gpufleet.model.base import Value
from gpufleet.model.facts import Facts
from gpufleet.model.record import Record

State = Literal["starting", "ready", "hung", "failed", "down", "draining", "unknown"]


class ReplicaStatus(Value, frozen=True, kw_only=True):
    name: str
    deployment: str
    host: str | None
    url: str | None
    state: State
    reason: str = ""
    revision: str | None
    hardware: str
    gpus: int
    pci: tuple[str, ...] = ()  # the addresses of its GPUs, on hosts
    routed: bool  # whether users' requests reach it


class DeploymentStatus(Value, frozen=True, kw_only=True):
    name: str
    pool: str
    revision: str | None  # the last good one
    pinned: str | None = None  # the revision that a rollback chose
    urls: tuple[str, ...] = ()  # its stable addresses
    replicas: tuple[ReplicaStatus, ...] = ()


class PoolStatus(Value, frozen=True, kw_only=True):
    deployments: tuple[DeploymentStatus, ...]
    unreachable: dict[str, str] = {}
    drained: dict[str, str] = {}
    record: Record = Record()


class HostReport(Value, frozen=True, kw_only=True):
    """A host's GPUs and settings, or why they are not known."""

    host: str
    facts: Facts = Facts()
    tuning: dict[str, Any] | None = None  # as host.tuning.observe gives it
    error: str | None = None


class Endpoint(Value, frozen=True, kw_only=True):
    """A replica's API as this machine can reach it."""

    url: str
    model: str
    api_key: str | None = None
    via: Literal["direct", "ssh tunnel", "API server"] = "direct"

    def __repr__(self) -> str:
        return f"Endpoint({self.url}, {self.model}, {self.via})"  # without the key
