"""Where gpufleet keeps things on a host."""

from __future__ import annotations

import contextlib
import fcntl
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from .errors import HostError
from .files import Json

SYSTEM_STATE = Path("/var/lib/gpufleet")
SYSTEM_CACHE = Path("/var/cache/gpufleet")


@dataclass(frozen=True)
class Site:
    pool: str
    supervisor: str = "systemd"
    state: Path = SYSTEM_STATE
    cache: Path = SYSTEM_CACHE
    root: Path = Path("/")  # under which GPUs and settings are found
    python: str = sys.executable

    @classmethod
    def from_json(cls, given: Json) -> Site:
        paths = {name: Path(given[name]) for name in ("state", "cache", "root") if given.get(name)}
        return cls(given["pool"], given.get("supervisor", "systemd"), **paths)  # type: ignore[arg-type]

    @property
    def agent(self) -> Path:
        return self.state / "agent.pyz"

    @property
    def pool_folder(self) -> Path:
        return self.state / "pools" / self.pool

    def replica_folder(self, name: str) -> Path:
        return self.pool_folder / "replicas" / name

    def replica_folders(self) -> list[Path]:
        """Those of every pool, since pools can share a host."""
        return sorted(spec.parent for spec in self.state.glob("pools/*/replicas/*/replica.json"))

    def require_supervisor(self) -> None:
        if self.supervisor == "systemd" and os.geteuid() != 0:
            raise HostError("managing systemd units needs root; set `become: true` in the Pool")
        if self.supervisor == "systemd" and not has_systemd():
            raise HostError("systemd is not running here")

    @contextlib.contextmanager
    def exclusively(self) -> Iterator[None]:
        """Makes a short read-then-write atomic among the agents on this host."""
        self.state.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(self.state, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)


def has_systemd() -> bool:
    return Path("/run/systemd/system").is_dir()


def remove_if_empty(*folders: Path) -> None:
    for folder in folders:
        with contextlib.suppress(OSError):
            folder.rmdir()
