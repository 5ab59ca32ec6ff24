"""One look at a host's settings: all that planning needs."""

from __future__ import annotations

from pathlib import Path

from ..files import Json
from ..gpus.discover import read_facts
from . import persistence
from . import state as stored
from .knobs import read_settings


def observe(root: Path, state_dir: Path, facts: Json | None = None) -> Json:
    """Only reads. Pass `facts` from `read_facts` where they are at hand, to save reading them twice."""
    facts = facts or read_facts(root)
    state = stored.load(state_dir)
    return {
        "version": 1,
        "bootId": facts["bootId"],
        "settings": read_settings(root, facts),
        "gpus": {
            gpu["pci"]: {
                **{key: gpu.get(key) for key in ("vendor", "deviceId", "product", "arch", "hive")},
                "devices": len(gpu["devices"]),
                "holders": [holder for device in gpu["devices"] for holder in device["holders"]],
            }
            for gpu in facts["gpus"]
        },
        "driverUsers": facts["driverUsers"],
        "bootloaderTool": persistence.bootloader_tool(root),
        "rivalModuleOption": persistence.rival_module_option(root),
        "state": state,
        "persisted": persistence.is_persisted(root, state_dir, state),
    }
