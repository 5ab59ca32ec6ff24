"""What can be asked of a host: apply, confirm, boot and reboot."""

from __future__ import annotations

import sys
from pathlib import Path

from .. import machine
from ..errors import HostError
from ..files import Json
from . import cmdline
from . import state as stored
from .comparison import Comparison, compare, present
from .convergence import BUSY_SECONDS, Converger, attempts, in_use
from .observation import observe
from .persistence import persist
from .settings import KERNEL_ARGS, RESET_METHOD, flatten, nest

AMD_VENDOR = "0x1002"


def apply(
    root: Path,
    state_dir: Path,
    pool: str,
    wanted: Json,
    *,
    trial: bool = False,
    check: bool = False,
    python: str = sys.executable,
) -> Json:
    """Brings the host to `wanted`, and what is no longer wanted back to how it was found.

    With `trial` the settings stay on trial until `confirm`. With `check` nothing is written.
    `python` is the host's interpreter, for the boot unit.
    """
    observed, plan = _checked(root, state_dir, pool, wanted, wait=not check)
    state = observed["state"]
    changed = plan.needs_record or bool(plan.costing("live", "drain", "reload"))
    pending = plan.costing("reboot")
    if changed and not check:
        if plan.pools and not plan.wanted:
            stored.save(state_dir, {**state, "pools": plan.pools})
        else:
            state["python"] = state["python"] or python
            pending = _carry_out(root, state_dir, pool, plan, observed)
    if plan.wanted and not (trial or check):
        changed = confirm(state_dir)["changed"] or changed
    return {
        "version": 1,
        "changed": changed,
        "changes": plan.changes,
        "pendingReboot": pending,
        "notes": plan.notes,
    }


def confirm(state_dir: Path) -> Json:
    """The settings on trial become the last good ones."""
    state = stored.load(state_dir)
    changed = state["onTrial"] is not None and not state["failure"]
    if changed:
        stored.save(state_dir, {**state, "lastGood": state["onTrial"], "onTrial": None})
    return {"version": 1, "changed": changed}


def boot(root: Path, state_dir: Path) -> Json:
    """Writes the stored settings again. A GPU that has vanished does not hold up the others."""
    state = stored.load(state_dir)
    wanted = flatten(stored.wanted_in(state))
    if not wanted:
        return {"version": 1}
    failures = []
    try:
        _boot_gpus(root, state_dir, state)
        state["settledBootId"] = machine.boot_id(root)
    except HostError as error:
        failures.append(str(error))
    for key in (key for key in wanted if key.gpu is None):
        try:
            Converger(root).converge({key: wanted[key]})
        except HostError as error:
            failures.append(str(error))
    state["failure"] = "; ".join(failures) or None
    stored.save(state_dir, state)
    if failures:
        raise HostError(state["failure"])
    return {"version": 1}


def reboot(root: Path) -> Json:
    """Reboots in two seconds, so that the answer gets out. The host is back when its boot id differs."""
    timer = ("--on-active=2s", "--timer-property=AccuracySec=100ms")
    answer = {"version": 1, "bootId": machine.boot_id(root)}
    machine.run(root, "systemd-run", *timer, "systemctl", "reboot")
    return answer


def _checked(root: Path, state_dir: Path, pool: str, wanted: Json, wait: bool) -> tuple[Json, Comparison]:
    for _ in attempts(BUSY_SECONDS):
        observed = observe(root, state_dir)
        plan = compare(pool, wanted, observed)
        if plan.refusals:
            raise HostError("; ".join(plan.reasons()))
        if not (wait and plan.blockers(observed)):
            return observed, plan
    raise in_use(plan.blockers(observed))


def _carry_out(root: Path, state_dir: Path, pool: str, plan: Comparison, observed: Json) -> list[Json]:
    """Returns the changes that wait for a reboot."""
    state = observed["state"]
    _record(plan, observed)
    stored.save(state_dir, state)
    try:
        Converger(root).converge(plan.goals)
        persist(root, state_dir, state)
    except (HostError, OSError) as error:
        stored.save(state_dir, {**state, "failure": str(error)})
        raise HostError(str(error)) from error
    # Asked afresh, because a reload of the driver can have settled or undone the reset method.
    pending = compare(pool, nest(plan.wanted), observe(root, state_dir)).costing("reboot")
    if plan.wanted:
        _retire(plan, observed, pending)
        stored.save(state_dir, {**state, "failure": None, "settledBootId": observed["bootId"]})
    else:
        stored.forget(state_dir)
    return pending


def _record(plan: Comparison, observed: Json) -> None:
    """Notes what is about to change, so that it can be undone after a crash too."""
    state, readings = observed["state"], flatten(observed["settings"])
    found = {key: readings.get(key, {}).get("value") for key in plan.wanted if key != KERNEL_ARGS}
    state["firstFound"] = nest({**found, **flatten(state["firstFound"])})
    if observed["bootloaderTool"] != "grubby":  # which can tell better, from the boot entry
        known = readings[KERNEL_ARGS]["value"] + state["addedArgs"]
        arguments = plan.wanted.get(KERNEL_ARGS, [])
        state["addedArgs"] += [one for one in arguments if not cmdline.is_present(known, one)]
    if not stored.wanted_in(state)["gpus"]:
        state["settledBootId"] = observed["bootId"]  # this boot had nothing to bring back
    if plan.costing("reboot"):
        state["stagedBootId"] = observed["bootId"]
    if plan.wanted != flatten(stored.wanted_in(state)):
        state["onTrial"] = nest(plan.wanted)
    state["pools"] = plan.pools or state["pools"]
    state["failure"] = "the last apply was interrupted"


def _retire(plan: Comparison, observed: Json, pending: list[Json]) -> None:
    """Forgets first-found values that are back in place."""
    state = observed["state"]
    waiting = {change["setting"] for change in pending}
    found = flatten(state["firstFound"])
    for key in present(found, observed):
        if key not in plan.wanted and not (key == RESET_METHOD and key.name in waiting):
            del found[key]
    state["firstFound"] = nest(found)
    if KERNEL_ARGS.name not in waiting:
        state["addedArgs"] = [one for one in state["addedArgs"] if one in plan.wanted.get(KERNEL_ARGS, [])]


def _boot_gpus(root: Path, state_dir: Path, state: Json) -> None:
    gpus = stored.wanted_in(state)["gpus"]
    if not gpus:
        return
    is_amd = any(machine.read(root / f"sys/bus/pci/devices/{pci}/vendor") == AMD_VENDOR for pci in gpus)
    if is_amd and not (root / "sys/module/amdgpu").exists():
        machine.run(root, "modprobe", "amdgpu")  # AMD's guides blacklist it, to be loaded after boot
    converger = Converger(root)
    converger.wait_for(set(gpus))
    observed = observe(root, state_dir, converger.facts)
    wanted = nest(present(flatten({"gpus": gpus}), observed))
    plan = compare("", wanted, {**observed, "state": {**state, "pools": []}})
    if plan.refusals:
        raise HostError("; ".join(plan.reasons()))
    converger.converge(plan.wanted)
