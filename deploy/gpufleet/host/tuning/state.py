"""What a host remembers about its settings."""

from __future__ import annotations

from pathlib import Path

from ..files import Json, read_json, write_json
from ..machine import boot_id

FILE = "tuning.json"


def blank() -> Json:
    return {
        "version": 1,
        "pools": [],  # that want these settings
        "firstFound": None,
        "lastGood": None,
        "onTrial": None,
        "failure": None,  # why the last apply or boot did not finish
        "settledBootId": None,  # the last boot in which the GPUs reached their settings
        "stagedBootId": None,  # the boot in which the module option or kernel arguments were written
        "addedArgs": [],  # kernel arguments that the host did not have before
        "rebuilds": [],  # boot images that lag behind their sources
        "python": None,  # runs the boot unit
    }


def load(state_dir: Path) -> Json:
    return {**blank(), **(read_json(state_dir / FILE) or {})}


def save(state_dir: Path, state: Json) -> None:
    write_json(state_dir / FILE, state)


def forget(state_dir: Path) -> None:
    (state_dir / FILE).unlink(missing_ok=True)


def wanted_in(state: Json) -> Json:
    return state["onTrial"] or state["lastGood"] or {"host": {}, "gpus": {}}


def boot_failure(root: Path, state_dir: Path) -> str | None:
    """Why no engine may start: the GPUs have not reached their settings since the host booted."""
    state = load(state_dir)
    if not wanted_in(state)["gpus"] or state["settledBootId"] == boot_id(root):
        return None
    reason = state["failure"] or "gpufleet-tuning.service has not run"
    return f"the GPUs have not had their settings since this boot: {reason}"
