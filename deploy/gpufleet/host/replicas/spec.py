"""All that a host needs to run one replica, and the files that hold it."""

from __future__ import annotations

from pathlib import Path
from typing import TypedDict, cast

from ..files import Json, read_json, write_json

SPEC_VERSION = 1

# Time for an engine to exit after its last request, and then for the launcher to clear up.
EXIT_SECONDS = 10
CLEAN_UP_SECONDS = 20


class ReplicaSpec(TypedDict):
    version: int
    pool: str
    deployment: str
    name: str
    runtime: str  # podman, docker or process
    argv: list[str]
    env: dict[str, str]
    secrets: list[str]  # names only
    image: str | None
    install: Json | None
    mounts: list[Json]
    shmMib: int
    containerArgs: list[str]
    devices: list[Json]  # PCI address and partition
    listen: str
    port: int
    scheme: str
    servedModel: str
    startSeconds: float
    drainSeconds: int
    drainsOnSigterm: bool
    intent: Json | None  # what the planner made this from; the host only keeps it


def read_spec(folder: Path) -> ReplicaSpec | None:
    return cast("ReplicaSpec | None", read_json(folder / "replica.json", SPEC_VERSION))


def write_spec(folder: Path, spec: ReplicaSpec) -> None:
    write_json(folder / "replica.json", dict(spec))


def read_secrets(folder: Path) -> dict[str, str]:
    values: dict[str, str] = (read_json(folder / "secrets.json") or {}).get("values", {})
    return values


def write_secrets(folder: Path, values: dict[str, str]) -> None:
    if values:
        write_json(folder / "secrets.json", {"version": 1, "values": values}, mode=0o600)
    else:
        (folder / "secrets.json").unlink(missing_ok=True)


def instance_name(pool: str, name: str) -> str:
    """Of the unit and of the container. A dot keeps it unambiguous, since names cannot hold one."""
    return f"gpufleet-{pool}.{name}"


def stop_seconds(spec: ReplicaSpec) -> int:
    return spec["drainSeconds"] + EXIT_SECONDS + CLEAN_UP_SECONDS


def loopback_for(listen: str) -> str:
    """Where the host itself reaches an engine that listens on this address."""
    return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(listen, listen)


def local_url(spec: ReplicaSpec) -> str:
    return url_of(spec["scheme"], loopback_for(spec["listen"]), spec["port"])


def url_of(scheme: str, address: str, port: int) -> str:
    return f"{scheme}://[{address}]:{port}" if ":" in address else f"{scheme}://{address}:{port}"
