"""What a pool remembers. It is stored on the pool itself, so that every operator sees the same."""

from collections.abc import Collection
from typing import Any, Literal

import msgspec

from gpufleet.model.base import Value
from gpufleet.model.errors import FleetError
from gpufleet.model.gates import GateResult
from gpufleet.model.launch import Launch
from gpufleet.model.tuning import Settings

RECORD_VERSION = 1

Verdict = Literal["in-progress", "good", "failed", "inconclusive", "superseded"]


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

    def __or__(self, other: "Pins") -> "Pins":
        return Pins(images=self.images | other.images, commits=self.commits | other.commits)

    def of(self, launches: Collection[Launch]) -> "Pins":
        images, models = {each.image for each in launches}, {each.model for each in launches}
        return Pins(
            images={name: digest for name, digest in self.images.items() if name in images},
            commits={name: commit for name, commit in self.commits.items() if name in models},
        )

    def contradict(self, other: "Pins") -> bool:
        return self | other != other | self


class Attempt(Value, frozen=True, kw_only=True):
    """One entry of a history."""

    revision: str
    started_at: str
    by: str
    documents: str | None = None  # a digest of all that bears on the verdict
    verdict: Verdict = "in-progress"
    reason: str | None = None
    gates: tuple[GateResult, ...] = ()
    waived: str | None = None  # why no gate ran
    undone: bool = False  # what ran before has been restored

    @property
    def is_rejected(self) -> bool:
        return self.verdict in ("failed", "inconclusive")

    @property
    def is_unsettled(self) -> bool:
        """Whether it may have left something half done."""
        return self.verdict == "in-progress" or (self.is_rejected and not self.undone)


class Rollout(Attempt, frozen=True, kw_only=True):
    launches: dict[str, Launch]  # by hardware
    pins: Pins = Pins()
    source: str | None = None  # a digest of what the documents said of the revision
    replicas: dict[str, int] = {}  # by hardware, when it last ran
    passed: tuple[str, ...] = ()  # the GPU types on which it may take users' requests

    def holds(self, launch: Launch, pins: Pins) -> bool:
        """Whether it rolled out this very launch on that launch's GPU type."""
        own = self.launches.get(launch.hardware)
        return bool(own and own.revision == launch.revision and not self.pins.of([own]).contradict(pins))


class SettingsTrial(Attempt, frozen=True, kw_only=True):
    """A HostProfile on the first host of a kind."""

    host: str
    hardware: str
    previous: Settings = Settings()


class Pin(Value, frozen=True, kw_only=True):
    """A revision that a rollback chose. It holds until the documents describe some new revision."""

    revision: str
    sources: tuple[str, ...]  # a controller's documents can differ from those of whoever rolled back


class DeploymentRecord(Value, frozen=True, kw_only=True):
    history: tuple[Rollout, ...] = ()  # oldest first
    pins: Pins = Pins()
    pinned: Pin | None = None
    frontends: tuple[str, ...] = ()  # on hosts: those that may run its HAProxy
    port: int | None = None  # on hosts: the port from which the slots count
    slots: tuple[Slot, ...] = ()  # on hosts
    objects: tuple[str, ...] = ()  # on Kubernetes: Kind/name of everything that gpufleet made

    @property
    def latest(self) -> Rollout | None:
        return self.history[-1] if self.history else None

    @property
    def is_unsettled(self) -> bool:
        return self.latest is not None and self.latest.is_unsettled

    @property
    def last_good(self) -> Rollout | None:
        return next((rollout for rollout in reversed(self.history) if rollout.verdict == "good"), None)


class Record(Value, frozen=True, kw_only=True):
    version: int = RECORD_VERSION
    number: int = 0  # rises with each write; among copies, the highest wins
    deployments: dict[str, DeploymentRecord] = {}
    drained: dict[str, str] = {}  # each host that is out of service, and why
    quarantined: dict[str, tuple[str, ...]] = {}  # by host, the PCI addresses that are out of placement
    settings: tuple[SettingsTrial, ...] = ()  # oldest first
    tuned: tuple[str, ...] = ()  # on Kubernetes: the nodes that may hold settings to give back


def parse_record(stored: dict[str, Any], where: str) -> Record:
    if stored.get("version") != RECORD_VERSION:
        raise FleetError(f"{where}: the pool's record was written by a newer gpufleet; upgrade this one")
    try:
        return msgspec.convert(stored, Record)
    except msgspec.ValidationError as error:
        raise FleetError(f"{where}: the pool's record is damaged: {error}") from error
