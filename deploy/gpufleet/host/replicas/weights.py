"""Fetches a replica's models with its engine's own Python, while the old replica still serves."""

from __future__ import annotations

import os
import shutil
import subprocess
from pathlib import Path

from ..errors import HostError
from ..site import Site
from .command import environment_folder, process_environment, start_command
from .spec import ReplicaSpec

_FETCH_SECONDS = 12 * 3600
_NO_SUCH_PROGRAM = (126, 127)


def fetch_weights(site: Site, spec: ReplicaSpec, arguments: list[str], secrets: dict[str, str]) -> None:
    python = _python_of(site, spec)
    if python is None:
        return
    job: ReplicaSpec = {**spec, "name": f"{spec['name']}.fetch-{os.getpid()}", "argv": [python, *arguments]}
    site.cache.mkdir(parents=True, exist_ok=True)
    try:
        done = subprocess.run(
            start_command(site, job),
            env={**os.environ, **process_environment(site, job), **secrets},
            cwd="/",
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=_FETCH_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise HostError(f"the weights were not fetched in {_FETCH_SECONDS // 3600} hours") from None
    if done.returncode and done.returncode not in _NO_SUCH_PROGRAM:
        said = done.stderr.strip().rpartition("\n")[2] or f"the fetch ended with status {done.returncode}"
        for value in secrets.values():
            said = said.replace(value, "[secret]")
        raise HostError(said[:600])


def _python_of(site: Site, spec: ReplicaSpec) -> str | None:
    """None where it cannot be told, or would not see the engine's folders. The engine then fetches."""
    if spec["runtime"] != "process":
        return "python3"
    if any(mount["host"] != mount["path"] for mount in spec["mounts"]):
        return None
    if spec["install"]:
        return str(environment_folder(site.pool_folder, spec["install"]) / "bin/python")
    program = shutil.which(spec["argv"][0], path=spec["env"].get("PATH"))
    if program is None or Path(program).name.startswith("python"):
        return program
    with Path(program).open("rb") as script:
        interpreter = os.fsdecode(script.readline(500)).strip().removeprefix("#!").rpartition(" ")[2]
    is_python = Path(interpreter).name.startswith("python")
    return shutil.which(interpreter, path=spec["env"].get("PATH")) if is_python else None
