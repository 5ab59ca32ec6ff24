"""What a pool remembers. It is stored on the pool itself, so that every operator sees the same."""

from typing import Any, Literal

import msgspec

from gpufleet.model.base import Value
from gpufleet.model.errors import FleetError
from gpufleet.model.launch import Launch

RECORD_VERSION = 1

Verdict = Literal["in-progress", "good", "failed", "superseded"]


class DeviceRef(Value, frozen=True, kw_only=True, order=True):
    """Names a device in a way that survives reboots, unlike its index or its render node."""

    pci: str
    partition: int = 0


class Slot(Value, frozen=True, kw_only=True):
    """A replica's place on a host."""

    name: str
    host: str
    port: int
    hardware: str
    devices: tuple[DeviceRef, ...] = ()


class Pins(Value, frozen=True, kw_only=True):
    """What each image and each hub model stood for when it was first used."""

    images: dict[str, str] = {}
    commits: dict[str, str] = {}


class Rollout(Value, frozen=True, kw_only=True):
    revision: str
    launches: dict[str, Launch]  # by hardware
    pins: Pins = Pins()
    started_at: str
    by: str
    verdict: Verdict = "in-progress"
    reason: str | None = None


class DeploymentRecord(Value, frozen=True, kw_only=True):
    history: tuple[Rollout, ...] = ()  # oldest first
    pins: Pins = Pins()
    port: int | None = None  # on hosts: the port from which the slots count
    slots: tuple[Slot, ...] = ()  # on hosts
    objects: tuple[str, ...] = ()  # on Kubernetes: Kind/name of everything that gpufleet made

    @property
    def last_good(self) -> Rollout | None:
        return next((rollout for rollout in reversed(self.history) if rollout.verdict == "good"), None)


class Record(Value, frozen=True, kw_only=True):
    version: int = RECORD_VERSION
    number: int = 0  # rises with each write; among copies, the highest wins
    deployments: dict[str, DeploymentRecord] = {}
    drained: dict[str, str] = {}  # each host that is out of service, and why
    tuned: tuple[str, ...] = ()  # on Kubernetes: the nodes that may hold settings to give back


def parse_record(stored: dict[str, Any], where: str) -> Record:
    if stored.get("version") != RECORD_VERSION:
        raise FleetError(f"{where}: the pool's record was written by a newer gpufleet; upgrade this one")
    try:
        return msgspec.convert(stored, Record)
    except msgspec.ValidationError as error:
        raise FleetError(f"{where}: the pool's record is damaged: {error}") from error
