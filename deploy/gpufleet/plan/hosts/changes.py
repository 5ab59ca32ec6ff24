"""Compares one replica as it should be with what runs."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

from gpufleet.engine.failures import explain_exit
from gpufleet.model.base import Value
from gpufleet.model.hosts import Intent, Replica
from gpufleet.model.plan import Change, Step
from gpufleet.model.record import DeviceRef
from gpufleet.plan.diff import launch_changes, value_changes
from gpufleet.plan.hosts.replicas import Assignment


class Start(Value, frozen=True, kw_only=True):
    """A replica to bring to ready. With the action `wait` it is already on its way."""

    action: Literal["create", "update", "restart", "wait"]
    wanted: Assignment
    found: Replica | None = None
    reason: str = ""
    changes: tuple[Change, ...] = ()

    @property
    def interrupts_service(self) -> bool:
        return self.found is not None and self.found.state == "ready"

    def step(self) -> Step:
        slot, launch = self.wanted.slot, self.wanted.intent.launch
        where = (
            f"{len(slot.devices)} x {slot.hardware} ({_gpus(slot.devices)})"
            if slot.devices
            else slot.hardware
        )
        created = f"port {slot.port}, {where}, revision {launch.revision}"
        return Step(
            action=self.action,
            subject=slot.name,
            deployment=self.wanted.deployment,
            host=slot.host,
            detail=created if self.action == "create" else self.reason,
            changes=self.changes,
        )


class Removal(Value, frozen=True, kw_only=True):
    host: str
    found: Replica
    reason: str
    covers: bool = False  # it serves until the rest of its deployment has been replaced

    @property
    def key(self) -> tuple[str, str]:
        return self.host, self.found.spec.name

    def step(self) -> Step:
        spec = self.found.spec
        return Step(
            action="remove", subject=spec.name, deployment=spec.deployment, host=self.host, detail=self.reason
        )


def compare(wanted: Assignment, found: Replica | None, fingerprints: Mapping[str, str]) -> Start | None:
    """None where nothing is to be done."""
    launch = wanted.intent.launch
    if found is None or found.spec.intent is None:
        return Start(action="create", wanted=wanted, found=found, changes=launch_changes(None, launch))
    old, new = found.spec.intent, wanted.intent
    changes = launch_changes(old.launch, launch) + value_changes(
        _settings(old, new, found.spec.port, found.spec.devices),
        _settings(new, old, wanted.slot.port, wanted.slot.devices),
    )
    if changes:
        revisions = dict.fromkeys([old.launch.revision, launch.revision])
        return Start(
            action="update", wanted=wanted, found=found, reason=" -> ".join(revisions), changes=changes
        )
    stale = sorted(name for name, value in fingerprints.items() if found.fingerprints.get(name) != value)
    if reason := _why_restart(found, [name for name in stale if name in launch.secrets]):
        return Start(action="restart", wanted=wanted, found=found, reason=reason)
    if found.state == "starting":
        return Start(action="wait", wanted=wanted, found=found, reason="it is still starting")
    return None


def _why_restart(found: Replica, stale_secrets: list[str]) -> str | None:
    if found.state not in ("ready", "starting", "unknown"):  # unknown is an engine that was put to sleep
        return f"{found.state}: {explain_exit(found.reason, found.log)}"
    if not found.intact:
        return "its unit was edited or disabled"
    return f"the secret {', '.join(stale_secrets)} has changed" if stale_secrets else None


def _settings(intent: Intent, other: Intent, port: int, devices: Iterable[DeviceRef]) -> dict[str, Any]:
    # A pin is news only where both sides have one for the same name; otherwise the name's change says it all.
    same_image = intent.launch.image == other.launch.image and other.image_pin
    same_model = intent.launch.model == other.launch.model and other.commit
    return {
        "runtime": intent.runtime,
        "listen": intent.listen,
        "port": port,
        "devices": " ".join(f"{ref.pci}/{ref.partition}" for ref in devices) or None,
        "drainTimeout": f"{intent.drain_seconds}s",
        "weightCache": intent.weight_cache,
        "image digest": intent.image_pin if same_image else None,
        "model commit": intent.commit if same_model else None,
    }


def _gpus(devices: tuple[DeviceRef, ...]) -> str:
    names = [
        ref.pci.removeprefix("0000:") + (f"/{ref.partition}" if ref.partition else "") for ref in devices
    ]
    return " ".join(names)
