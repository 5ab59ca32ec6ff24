"""Tuning for the gpufleet_tuning role, which has no pool and so takes no pool's lock."""

from __future__ import annotations

import re
from typing import Any

from ..files import Json, write_atomically
from ..site import Site, remove_if_empty
from . import state as stored
from .settings import EVERY_GPU
from .verbs import apply

TRUE_WORDS = ("1", "1.0", "on", "t", "true", "y", "yes")


def tune_from_playbook(site: Site, operation: Json, archive: bytes) -> Json:
    """Keeps the agent on the host for as long as the boot unit needs it."""
    wanted, check = _wanted(operation), operation["check"]
    result = apply(site.root, site.state, site.pool, wanted, check=True)
    if check or not result["changed"]:
        return result
    site.require_supervisor()
    try:
        # Replicas run the agent too: theirs is not swapped for the role's, which may be older.
        if not (site.agent.exists() and site.replica_folders()):
            write_atomically(site.agent, archive)
        return apply(site.root, site.state, site.pool, wanted, python=site.python)
    finally:
        if not (stored.load(site.state)["pools"] or site.replica_folders()):
            site.agent.unlink(missing_ok=True)
            remove_if_empty(site.state)


def _wanted(operation: Json) -> Json:
    gpus = {EVERY_GPU: _settings(operation["everyGpu"])}
    for gpu in operation["gpus"]:
        own = _settings({name: value for name, value in gpu.items() if name != "pci"})
        gpus.setdefault(gpu["pci"].lower(), {}).update(own)
    return {"host": _settings(operation["host"]), "gpus": gpus}


def _settings(variables: Json) -> Json:
    return {
        re.sub(r"_(.)", lambda found: found[1].upper(), name): _typed(name, value)
        for name, value in variables.items()
    }


def _typed(name: str, value: Any) -> Any:
    """An argument spec checks a variable but does not convert it, and an INI inventory gives text."""
    if value is None:
        return None
    if name == "numa_balancing":
        return str(value).strip().lower() in TRUE_WORDS
    if name in ("power_cap_watts", "determinism_clock_mhz"):
        return int(float(value))
    if name == "kernel_args":
        # Ansible would split text at commas, which occur inside kernel arguments.
        return value.split() if isinstance(value, str) else [str(item) for item in value]
    return str(value).lower()
