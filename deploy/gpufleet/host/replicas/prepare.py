"""Fetches and checks what a replica needs, before anything is stopped for it."""

from __future__ import annotations

import json
import os
import shutil
from pathlib import Path

from .. import hub
from ..errors import HostError
from ..files import Json
from ..machine import ProgramError, find_program, run
from ..site import Site
from .command import cache_variables
from .environment import build_environment
from .spec import ReplicaSpec

_HOST = Path("/")
_PULL_SECONDS = 3 * 3600


def prepare_replica(site: Site, spec: ReplicaSpec, pip_index: str | None) -> str | None:
    """Returns what the image now stands for: its digest, or its id if it came from no registry."""
    for mount in spec["mounts"]:
        if not Path(mount["host"]).exists():
            raise HostError(
                f"{mount['host']} does not exist; the profile mounts it or takes its model from it"
            )
    if spec["runtime"] != "process":
        return _fetch_image(spec["runtime"], str(spec["image"]))
    if spec["install"]:
        build_environment(site, spec["install"], pip_index)
    elif not _command_exists(spec):
        raise HostError(
            f"{spec['argv'][0]} is not installed here; give its path in engine.command, or set engine.install"
        )
    return None


def refresh_image(spec: ReplicaSpec) -> None:
    if spec["runtime"] != "process" and not str(spec["image"]).startswith("localhost/"):
        run(_HOST, spec["runtime"], "pull", "--quiet", str(spec["image"]), timeout=_PULL_SECONDS)


def current_commit(site: Site, spec: ReplicaSpec, model: str, token: str | None, offline: bool) -> str | None:
    env = {**os.environ, **cache_variables(site.cache), **spec["env"]}
    offline = offline or env.get("HF_HUB_OFFLINE", "").lower() in ("1", "true", "yes", "on")
    online = None if offline else hub.model_commit(model, env.get("HF_ENDPOINT"), token)
    return online or hub.cached_commit(model, Path(env["HF_HOME"]))


def _command_exists(spec: ReplicaSpec) -> bool:
    program = spec["argv"][0]
    mounted = any(Path(program).is_relative_to(mount["path"]) for mount in spec["mounts"])
    return mounted or shutil.which(program, path=spec["env"].get("PATH")) is not None


def _fetch_image(runtime: str, image: str) -> str:
    if find_program(_HOST, runtime) is None:
        raise HostError(f"{runtime} is not installed; install it, or choose another runtime in the Pool")
    try:
        found = _inspect(runtime, image)
    except ProgramError:
        if image.startswith("sha256:"):
            raise HostError(
                f"the image {image[:19]} was first used from a host's own store and is not here; "
                "load it, or run `apply --refresh`"
            ) from None
        run(_HOST, runtime, "pull", "--quiet", image, timeout=_PULL_SECONDS)
        found = _inspect(runtime, image)
    digests = [name.partition("@")[2] for name in found.get("RepoDigests") or []]
    if digests and not image.startswith("localhost/"):
        return str(found["Digest"] if found.get("Digest") in digests else digests[0])
    return f"id:{found['Id'].removeprefix('sha256:')}"


def _inspect(runtime: str, image: str) -> Json:
    found: Json = json.loads(run(_HOST, runtime, "image", "inspect", image))[0]
    return found
