"""The command and the environment that start a replica's engine, under each runtime."""

from __future__ import annotations

import hashlib
import json
from pathlib import Path

from ..files import Json
from ..site import Site
from .spec import ReplicaSpec, instance_name

_CACHE_IN_CONTAINER = Path("/var/cache/gpufleet")


def start_command(site: Site, spec: ReplicaSpec) -> list[str]:
    """Complete but for the GPUs, whose device files and numbers are only known at each start."""
    if spec["runtime"] == "process":
        return spec["argv"]
    mounts = [{"host": str(site.cache), "path": str(_CACHE_IN_CONTAINER)}, *spec["mounts"]]
    environment = cache_variables(_CACHE_IN_CONTAINER) | spec["env"]
    return [
        *(spec["runtime"], "run", "--rm", "--pull=never"),
        f"--name={instance_name(spec['pool'], spec['name'])}",
        "--network=host",
        "--security-opt=no-new-privileges",
        "--log-driver=none",  # the launcher is the log, and keeps secrets out of it
        f"--shm-size={spec['shmMib']}m",
        *(f"--volume={m['host']}:{m['path']}{':ro' if m.get('readOnly') else ''}" for m in mounts),
        *(f"--env={name}={value}" for name, value in environment.items()),
        *(f"--env={name}" for name in spec["secrets"]),  # by name: the value stays out of the argv
        *spec["containerArgs"],
        f"--entrypoint={spec['argv'][0]}",
        str(spec["image"]),
        *spec["argv"][1:],
    ]


def process_environment(site: Site, spec: ReplicaSpec) -> dict[str, str]:
    return cache_variables(site.cache) | spec["env"] if spec["runtime"] == "process" else {}


def cache_variables(cache: Path) -> dict[str, str]:
    # AITER's JIT folder is left out: a stale lock in a kept one hangs the next start.
    return {
        "HF_HOME": str(cache / "huggingface"),
        "VLLM_CACHE_ROOT": str(cache / "vllm"),
        "TRITON_CACHE_DIR": str(cache / "triton"),
        "PYTHONUNBUFFERED": "1",
    }


def environment_folder(pool_folder: Path, install: Json) -> Path:
    """Named for its contents, so that revisions share one and a rollback finds the old one."""
    wanted = json.dumps({key: value for key, value in install.items() if value}, sort_keys=True)
    return pool_folder / "environments" / hashlib.sha256(wanted.encode()).hexdigest()[:12]


def launcher_command(site: Site, name: str) -> list[str]:
    # -I, because the unit's PYTHONPATH and the like are meant for the engine.
    return [
        *(site.python, "-I", str(site.agent), "launch", f"--replica={site.pool}.{name}"),
        *(f"--root={site.root}", f"--state={site.state}", f"--cache={site.cache}"),
    ]
