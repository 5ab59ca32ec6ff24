"""What must change on one host for it to match its HostProfile."""

from typing import Any, Literal

from gpufleet.host.tuning.settings import show
from gpufleet.model.base import Value
from gpufleet.model.facts import Holder

Cost = Literal["live", "drain", "reload", "reboot"]
COSTS: tuple[Cost, ...] = ("live", "drain", "reload", "reboot")


class Settings(Value, frozen=True, kw_only=True):
    """Values by setting, for the host and for each PCI address. Empty means "as first found"."""

    host: dict[str, Any] = {}
    gpus: dict[str, dict[str, Any]] = {}


class SettingChange(Value, frozen=True, kw_only=True):
    setting: str  # as a HostProfile spells it
    gpu: str | None = None
    current: Any
    wanted: Any
    cost: Cost
    restore: bool = False  # back to the value first found


class HostTuning(Value, frozen=True, kw_only=True):
    wanted: Settings = Settings()
    changes: tuple[SettingChange, ...] = ()
    refusals: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    blockers: tuple[Holder, ...] = ()  # processes that must be gone first; our own replicas are among them
    needs_record: bool = False  # the host's stored state, or a file that persists it, is out of date
    may_reboot: bool = False
    on_trial: bool = False
    last_good: Settings | None = None
    failure: str | None = None  # of the last apply or boot

    @property
    def needs_apply(self) -> bool:
        """False once only a reboot is missing."""
        return self.needs_record or any(change.cost != "reboot" for change in self.changes)

    @property
    def needs_drain(self) -> bool:
        """Of every replica on the host: on older drivers any GPU process blocks every GPU."""
        return any(change.cost in ("drain", "reload") for change in self.changes)

    @property
    def needs_reboot(self) -> bool:
        return any(change.cost == "reboot" for change in self.changes)

    @property
    def cost(self) -> Cost | None:
        return max((change.cost for change in self.changes), key=COSTS.index, default=None)

    def describe(self) -> list[str]:
        """One line for each change, with GPUs that change alike together."""
        alike: dict[tuple[str, str], list[str | None]] = {}
        for change in self.changes:
            current, wanted = (show(change.setting, value) for value in (change.current, change.wanted))
            cost = "driver reload" if change.cost == "reload" else change.cost
            remark = f"{cost}, as first found" if change.restore else cost
            alike.setdefault((f"{change.setting}: {current} -> {wanted}", remark), []).append(change.gpu)
        return [f"{change}{_where(gpus)} ({remark})" for (change, remark), gpus in alike.items()]


def _where(gpus: list[str | None]) -> str:
    if len(gpus) > 1:
        return f" on {len(gpus)} GPUs"
    return f" on {gpus[0]}" if gpus[0] else ""
