"""Answers one request from gpufleet: a list of operations, done in order until one fails."""

from __future__ import annotations

import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import lock, machine, tuning
from .errors import HostError
from .files import Json, read_json, write_atomically, write_json
from .frontend import Frontend, frontend_from_playbook, install_haproxy, observe_frontends
from .gpus.discover import read_facts
from .replicas import lifecycle, prepare
from .replicas.environment import remove_unused_environments
from .replicas.observe import await_replicas, observe_replicas
from .replicas.playbook import ensure_replica
from .replicas.ports import listening_ports
from .replicas.spec import read_secrets
from .replicas.supervisors import supervisor_of
from .replicas.weights import fetch_weights
from .site import Site, remove_if_empty
from .tuning.playbook import tune_from_playbook

PROTOCOL_VERSION = 1


@dataclass(frozen=True)
class Call:
    site: Site
    token: str | None  # of the pool's lock
    secrets: dict[str, dict[str, str]]  # by deployment
    archive: bytes  # this package, for the units that need it later


def handle(request: Json, secrets: dict[str, dict[str, str]], archive: bytes) -> Json:
    call = Call(Site.from_json(request["site"]), request.get("token"), secrets, archive)
    results: list[Any] = []
    try:
        if request["version"] != PROTOCOL_VERSION:
            raise HostError(f"this agent speaks version {PROTOCOL_VERSION} only")
        for operation in request["operations"]:
            name = operation["op"]
            if name in WRITES:
                lock.renew(call.site, call.token)
            results.append({**UNGUARDED, **WRITES}[name](call, operation))
    except (HostError, OSError) as error:
        return {"version": PROTOCOL_VERSION, "results": results, "error": str(error)}
    return {"version": PROTOCOL_VERSION, "results": results, "error": None}


def _observe(call: Call, operation: Json) -> Json:
    site = call.site
    site.require_supervisor()
    facts = read_facts(site.root)
    return {
        "facts": facts,
        "tuning": tuning.observe(site.root, site.state, facts),
        "record": _stored_record(site),
        "lock": lock.current_lock(site),
        "ports": listening_ports(),
        "replicas": observe_replicas(site, operation["examine"], operation["nonce"]),
        "frontends": observe_frontends(site),
    }


def _facts(call: Call, operation: Json) -> Json:
    facts = read_facts(call.site.root)
    return {"facts": facts, "tuning": tuning.observe(call.site.root, call.site.state, facts)}


def _booted(call: Call, operation: Json) -> str | None:
    """The boot's id, once the unit that restores the settings has had its turn."""
    jobs = machine.run(Path("/"), "systemctl", "list-jobs", "--no-legend", "gpufleet-tuning.service")
    return None if "gpufleet-tuning" in jobs else machine.boot_id(call.site.root)


def _wait(call: Call, operation: Json) -> Json:
    return await_replicas(call.site, operation["names"], operation["seconds"])


def _logs(call: Call, operation: Json) -> Json:
    """Waits up to `seconds` for something new."""
    supervisor, cursors = supervisor_of(call.site), operation["cursors"]
    deadline = time.monotonic() + operation["seconds"]
    while True:
        found = {name: supervisor.log(name, operation["lines"], cursor) for name, cursor in cursors.items()}
        if any(lines for lines, _ in found.values()) or time.monotonic() >= deadline:
            return found
        time.sleep(0.5)


def _power(call: Call, operation: Json) -> float | None:
    """The mean of the GPUs' summed draw."""
    deadline, totals = time.monotonic() + operation["seconds"], []
    while True:
        watts = {gpu["pci"]: gpu.get("powerWatts") for gpu in read_facts(call.site.root)["gpus"]}
        readings = [reading for pci in operation["gpus"] if (reading := watts.get(pci)) is not None]
        if len(readings) < len(operation["gpus"]):
            return None
        totals.append(float(sum(readings)))
        if time.monotonic() >= deadline:
            return sum(totals) / len(totals)
        time.sleep(0.25)


def _throttling(call: Call, operation: Json) -> str | None:
    """Running into its power cap is what a busy GPU does, and does not count."""
    deadline = time.monotonic() + operation["seconds"]
    while True:
        for gpu in read_facts(call.site.root)["gpus"]:
            reasons = [reason for reason in gpu.get("throttling") or () if reason != "power"]
            if reasons and gpu["pci"] in operation["gpus"]:
                return f"{gpu['pci']}: {', '.join(reasons)}"
        if time.monotonic() >= deadline:
            return None
        time.sleep(0.5)


def _api_key(call: Call, operation: Json) -> str | None:
    return read_secrets(call.site.replica_folder(operation["name"])).get("VLLM_API_KEY")


def _route(call: Call, operation: Json) -> None:
    if operation["install"]:
        install_haproxy()
    Frontend(call.site, operation["deployment"]).route(
        operation["listen"], operation["port"], operation["servers"], operation["drainSeconds"]
    )


def _unroute(call: Call, operation: Json) -> None:
    Frontend(call.site, operation["deployment"]).remove(operation["drainSeconds"])


def _lock(call: Call, operation: Json) -> None:
    call.site.require_supervisor()
    lock.acquire(
        call.site,
        str(call.token),
        operation["holder"],
        operation.get("replacing"),
        operation.get("preempt", False),
    )
    number = (_stored_record(call.site) or {}).get("number", 0)
    if operation.get("recordNumber", number) != number:
        raise HostError("another run has changed the pool since this plan was made; run it again")


def _unlock(call: Call, operation: Json) -> None:
    lock.release(call.site, str(call.token))


def _record(call: Call, operation: Json) -> None:
    write_json(call.site.pool_folder / "record.json", operation["record"])


def _prepare(call: Call, operation: Json) -> Json:
    spec, model = operation["spec"], operation.get("hubModel")
    if operation.get("refresh"):
        prepare.refresh_image(spec)
    found = {"image": prepare.prepare_replica(call.site, spec, operation.get("pipIndex")), "commit": None}
    if model:
        token = _secrets(call, operation).get("HF_TOKEN")
        found["commit"] = prepare.current_commit(call.site, spec, model, token, operation["offline"])
    if operation.get("fetch"):
        spec["env"] |= {"HF_HUB_OFFLINE": "1"} if operation["offline"] else {}
        fetch_weights(call.site, spec, operation["fetch"], _secrets(call, operation))
    return found


def _start(call: Call, operation: Json) -> None:
    _install_agent(call)
    lifecycle.start_replica(call.site, operation["spec"], _secrets(call, operation))


def _stop(call: Call, operation: Json) -> None:
    lifecycle.stop_replicas(call.site, operation["names"])


def _remove(call: Call, operation: Json) -> None:
    lifecycle.remove_replicas(call.site, operation["names"])


def _tune(call: Call, operation: Json) -> Json:
    site, check = call.site, operation.get("check", False)
    if not check:
        _install_agent(call)
    return tuning.apply(
        site.root,
        site.state,
        site.pool,
        operation["wanted"],
        trial=operation.get("trial", False),
        check=check,
    )


def _reboot(call: Call, operation: Json) -> Json:
    return tuning.reboot(call.site.root)


def _tidy(call: Call, operation: Json) -> None:
    remove_unused_environments(call.site, operation["keep"])


def _forget(call: Call, operation: Json) -> None:
    """Removes the pool's last traces, and the agent unless something else here needs it."""
    site = call.site
    shutil.rmtree(site.pool_folder)
    remove_if_empty(site.pool_folder.parent)
    if not site.pool_folder.parent.exists():
        if not tuning.observe(site.root, site.state)["state"]["pools"]:
            site.agent.unlink(missing_ok=True)
        # Only what gpufleet made: the user may have chosen a folder that holds more.
        for name in ("huggingface", "triton", "uv", "vllm") if operation["purge"] else ():
            shutil.rmtree(site.cache / name, ignore_errors=True)
        remove_if_empty(site.cache, site.state)


def _replica_from_playbook(call: Call, operation: Json) -> Json:
    secrets = {name: str(value) for name, value in call.secrets["replica"].items()}
    result = ensure_replica(call.site, operation, secrets, lambda: _install_agent(call))
    if result["changed"] and not any(call.site.pool_folder.glob("*")) and not operation["check"]:
        _forget(call, {"purge": False})
    return result


def _stored_record(site: Site) -> Json | None:
    return read_json(site.pool_folder / "record.json")


def _secrets(call: Call, operation: Json) -> dict[str, str]:
    spec = operation["spec"]
    return lifecycle.secrets_for(call.site, spec, call.secrets.get(spec["deployment"], {}))


def _install_agent(call: Call) -> None:
    if not call.site.agent.exists() or call.site.agent.read_bytes() != call.archive:
        write_atomically(call.site.agent, call.archive)


Operation = Callable[[Call, Json], Any]

UNGUARDED: dict[str, Operation] = {
    "observe": _observe,
    "facts": _facts,
    "booted": _booted,
    "wait": _wait,
    "logs": _logs,
    "power": _power,
    "throttling": _throttling,
    # A user's own playbook has no pool lock to show.
    "tuneFromPlaybook": lambda call, operation: tune_from_playbook(call.site, operation, call.archive),
    "replicaFromPlaybook": _replica_from_playbook,
    "frontendFromPlaybook": lambda call, operation: frontend_from_playbook(call.site, operation),
    "lock": _lock,
    "unlock": _unlock,
}
# Each of these first proves that the caller still holds the lock.
WRITES: dict[str, Operation] = {
    "renew": lambda call, operation: None,
    "record": _record,
    "prepare": _prepare,
    "start": _start,
    "stop": _stop,
    "remove": _remove,
    "tune": _tune,
    "confirm": lambda call, operation: tuning.confirm(call.site.state),
    "reboot": _reboot,
    "apiKey": _api_key,
    "route": _route,
    "unroute": _unroute,
    "tidy": _tidy,
    "forget": _forget,
}
