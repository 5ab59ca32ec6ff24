"""Turns a launch into vLLM's argv, environment and mounts."""

import json
import re
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any

from gpufleet.engine.catalogue import nearest_catalogues
from gpufleet.engine.version import engine_version
from gpufleet.model.launch import Launch, Mount
from gpufleet.spec.objects import Mirrors
from gpufleet.spec.units import mebibytes

_LIST_AS_JSON = {"allowed-headers", "allowed-methods", "allowed-origins"}
_LIST_BY_REPEATING = {"middleware"}


def intended_argv(launch: Launch) -> list[str]:
    """The command line as the profile gives it."""
    flags = (
        flag_words(name, value)
        for name, value in launch.args.items()
        if value is not False or not _is_off_unless_given(launch, name)
    )
    return [*launch.command, launch.model, *(word for words in flags for word in words)]


def _is_off_unless_given(launch: Launch, name: str) -> bool:
    """Whether this vLLM has the switch without a --no- form. Most gained theirs in 0.9."""
    return any(
        name in each.flags and each.flags[name].takes == "nothing" and f"no-{name}" not in each.flags
        for each in nearest_catalogues(engine_version(launch))
    )


def serving_argv(
    launch: Launch, *, listen: str, port: int, drain_seconds: int, commit: str | None = None
) -> list[str]:
    """The command line with the flags that gpufleet adds."""
    added: dict[str, Any] = {"host": listen, "port": port}
    if commit:
        added["revision"] = commit
    if drains_on_sigterm(launch):
        added["shutdown-timeout"] = drain_seconds
    flags = (flag_words(name, value) for name, value in added.items() if name not in launch.args)
    return [*intended_argv(launch), *(word for words in flags for word in words)]


def flag_words(name: str, value: Any) -> Iterator[str]:
    if isinstance(value, bool) and "." not in name:
        yield f"--{name}" if value else f"--no-{name}"
    elif isinstance(value, list) and name in _LIST_BY_REPEATING:
        for item in value:
            yield from flag_words(name, item)
    elif isinstance(value, list) and name not in _LIST_AS_JSON and "." not in name:
        yield from (f"--{name}", *map(as_text, value))
    elif re.match(r"-(?![\d.]+$)", as_text(value)):
        yield f"--{name}={as_text(value)}"  # on its own, the value would be read as a flag
    else:
        yield from (f"--{name}", as_text(value))


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def drains_on_sigterm(launch: Launch) -> bool:
    """Only where it is certain, because a flag that vLLM lacks stops it from starting."""
    version = engine_version(launch)
    return bool(version) and all("shutdown-timeout" in each.flags for each in nearest_catalogues(version))


def follows_hub(launch: Launch) -> bool:
    """Whether the model is a hub id whose commit the profile leaves open."""
    return not launch.model_is_folder and "revision" not in launch.args


def served_model(launch: Launch) -> str:
    names = launch.args.get("served-model-name", launch.model)
    return as_text(names[0] if isinstance(names, list) else names)


def url_scheme(launch: Launch) -> str:
    return "https" if "ssl-certfile" in launch.args else "http"


def serving_env(launch: Launch, mirrors: Mirrors) -> dict[str, str]:
    return ({"HF_ENDPOINT": mirrors.hub_endpoint} if mirrors.hub_endpoint else {}) | launch.env


def all_mounts(launch: Launch) -> tuple[Mount, ...]:
    """The profile's mounts, and the model's folder unless one of them already holds it."""
    covered = any(PurePosixPath(launch.model).is_relative_to(mount.target) for mount in launch.mounts)
    if launch.model_is_folder and not covered:
        return (*launch.mounts, Mount(host=launch.model, read_only=True))
    return launch.mounts


def shared_memory_mib(launch: Launch) -> int:
    """Workers talk through /dev/shm, and a container's default of 64 MiB stops them at start."""
    if launch.container.shm_size:
        return mebibytes(launch.container.shm_size)
    return 1024 * (max(16, 2 * launch.gpus) if launch.gpus > 1 else 2)
