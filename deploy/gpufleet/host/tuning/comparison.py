"""Wanted against observed. Pure, so that the plan and the host reach the same verdict."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from ..errors import HostError
from ..files import Json
from . import cmdline
from .fitting import fit
from .offers import objection
from .settings import KERNEL_ARGS, RESET_METHOD, Key, Values, flatten, in_order, satisfies, show
from .state import FILE, wanted_in

COSTS = {"computePartition": "drain", "memoryPartition": "reload", "kernelArgs": "reboot"}


@dataclass
class Comparison:
    wanted: Values = field(default_factory=dict)
    goals: Values = field(default_factory=dict)  # wanted values, and first-found ones to go back to
    pools: list[str] = field(default_factory=list)
    changes: list[Json] = field(default_factory=list)
    refusals: dict[Key | None, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    needs_record: bool = False  # the stored state, or a file that persists it, is out of date

    def costing(self, *costs: str) -> list[Json]:
        return [change for change in self.changes if change["cost"] in costs]

    def reasons(self) -> list[str]:
        """The refusals as sentences, with GPUs that refuse alike together."""
        alike: dict[tuple[str, str], list[Key | None]] = {}
        for key, refusal in self.refusals.items():
            alike.setdefault((key.name if key else "", refusal), []).append(key)
        return [
            f"{name} of {len(keys)} GPUs {refusal}" if keys[1:] else f"{keys[0] or ''} {refusal}".lstrip()
            for (name, refusal), keys in alike.items()
        ]

    def blockers(self, observed: Json) -> list[Json]:
        """The processes that must be gone first."""
        if self.costing("reload"):
            return list(observed["driverUsers"])
        gpus = (observed["gpus"][change["gpu"]] for change in self.costing("drain"))
        return list({holder["pid"]: holder for gpu in gpus for holder in gpu["holders"]}.values())


def compare(pool: str, wanted: Json, observed: Json) -> Comparison:
    state = observed["state"]
    others = [other for other in state["pools"] if other != pool]
    try:
        values, notes = fit(wanted, observed)
    except HostError as error:
        return Comparison(refusals={None: str(error)})
    if others and not values:
        # The settings stay for as long as any pool wants them.
        return Comparison(pools=others, notes=notes, needs_record=pool in state["pools"])
    refusal = _rival_pool(values, others, observed) or _gpus_gone(observed)
    if refusal:
        return Comparison(refusals={None: refusal})
    result = Comparison(wanted=values, pools=sorted([*others, pool]) if values else [], notes=notes)
    _add_goals(result, observed)
    _add_changes(result, observed)
    result.needs_record = bool(
        result.pools != state["pools"]
        or values != flatten(wanted_in(state))
        or not observed["persisted"]
        or state["failure"]
        or (not values and state["firstFound"])
        or (any(key.gpu for key in values) and state["settledBootId"] != observed["bootId"])
    )
    return result


def present(values: Values, observed: Json) -> Values:
    return {key: value for key, value in values.items() if key.gpu is None or key.gpu in observed["gpus"]}


def _rival_pool(values: Values, others: list[str], observed: Json) -> str | None:
    theirs = present(flatten(wanted_in(observed["state"])), observed)
    if not others or theirs == values:
        return None
    key = next(key for key in in_order({**theirs, **values}) if theirs.get(key) != values.get(key))
    there, here = (show(key.name, side[key]) if key in side else "left alone" for side in (theirs, values))
    return (
        f"pool {', '.join(others)} also tunes this host and wants {key} {there}, not {here}; "
        "give the pools the same settings, or take hostProfile off all but one and apply those first"
    )


def _gpus_gone(observed: Json) -> str | None:
    known = (observed["state"]["firstFound"] or {}).get("gpus")
    if known and not observed["gpus"]:
        return (
            f"none of the {len(known)} tuned GPUs is visible; load the driver, or, if they were taken out, "
            f"remove {FILE} from gpufleet's state folder"
        )
    return None


def _add_goals(result: Comparison, observed: Json) -> None:
    readings = flatten(observed["settings"])
    found = present(flatten(observed["state"]["firstFound"]), observed)
    back = {key: value for key, value in found.items() if value is not None and key not in result.wanted}
    goals = {**back, **result.wanted}
    for key in in_order(goals):
        value = goals[key]
        restoring_method = key == RESET_METHOD and key in back  # removing our option is always possible
        reason = None if restoring_method else objection(key, goals, readings, observed)
        if reason is None:
            result.goals[key] = value
        elif key in back and readings.get(key, {"value": value})["value"] is not None:
            result.notes.append(f"{key} cannot go back to {show(key.name, value)}: {reason}")
        else:
            result.refusals[key] = f"cannot be {show(key.name, value)}: {reason}"


def _add_changes(result: Comparison, observed: Json) -> None:
    readings = flatten(observed["settings"])
    state = observed["state"]
    rebooted = state["stagedBootId"] not in (None, observed["bootId"]) and observed["persisted"]
    stored = flatten(wanted_in(state))
    for key, current, goal in _differences(result, readings, state):
        cost = COSTS.get(key.name, "live" if readings[key].get("writable", True) else "reboot")
        if cost == "reboot" and rebooted and stored.get(key) == result.wanted.get(key):
            if key in result.wanted:
                result.refusals[key] = (
                    f"is still {show(key.name, current)} after a reboot, not {show(key.name, goal)}; "
                    "the host boots from a bootloader entry or initramfs that gpufleet does not reach"
                )
            continue
        change = {"setting": key.name, "gpu": key.gpu, "current": current, "wanted": goal, "cost": cost}
        result.changes.append({**change, "restore": key not in result.wanted})
    if RESET_METHOD in result.wanted and RESET_METHOD not in readings:
        result.notes.append("amdgpu is not loaded; it will get resetMethod when it is")


def _differences(result: Comparison, readings: Values, state: Json) -> list[tuple[Key, Any, Any]]:
    differences = [
        (key, readings[key]["value"], result.goals[key])
        for key in in_order(result.goals)
        if key != KERNEL_ARGS
        and key in readings
        and not satisfies(key, readings[key]["value"], result.goals[key])
    ]
    wanted = result.wanted.get(KERNEL_ARGS, [])
    ours = dict.fromkeys(wanted + state["addedArgs"])
    active = [argument for argument in ours if cmdline.in_effect(readings[KERNEL_ARGS]["value"], argument)]
    if set(active) != set(wanted) and KERNEL_ARGS not in result.refusals:
        differences.append((KERNEL_ARGS, active, wanted))
    return differences
