"""The two programs that can keep a replica's launcher running."""

from __future__ import annotations

import contextlib
import os
import shlex
import signal
import subprocess
import time
from pathlib import Path
from typing import Protocol

from ..errors import HostError
from ..files import write_atomically
from ..machine import read_int, run, was_started_with
from ..site import Site
from .command import launcher_command
from .spec import ReplicaSpec, stop_seconds
from .unit import render_unit, unit_name

_HOST = Path("/")
_UNITS = Path("/etc/systemd/system")
_MAX_LOG_BYTES = 20 * 2**20


class Supervisor(Protocol):
    def definition(self, name: str) -> Path:
        """The file that `start` writes."""

    def start(self, spec: ReplicaSpec) -> None: ...

    def stop(self, spec: ReplicaSpec) -> None:
        """Returns once the replica has ended and will not come back."""

    def conditions(self, names: list[str]) -> dict[str, tuple[bool, bool]]:
        """For each replica: whether it is being kept running, and whether it is set to last."""

    def log(self, name: str, lines: int, cursor: str | None) -> tuple[list[str], str | None]:
        """The last lines, or all that came after a cursor; and the next cursor."""


def supervisor_of(site: Site) -> Supervisor:
    return Systemd(site) if site.supervisor == "systemd" else Supervisord(site)


class Systemd:
    def __init__(self, site: Site) -> None:
        self._site = site

    def definition(self, name: str) -> Path:
        return _UNITS / unit_name(self._site.pool, name)

    def start(self, spec: ReplicaSpec) -> None:
        unit = self.definition(spec["name"])
        write_atomically(unit, render_unit(self._site, spec).encode())
        run(_HOST, "systemctl", "enable", "--now", unit.name)

    def stop(self, spec: ReplicaSpec) -> None:
        unit = self.definition(spec["name"])
        # A unit whose file somebody removed can still be running.
        if self.conditions([spec["name"]])[spec["name"]][0]:
            run(_HOST, "systemctl", "stop", unit.name, timeout=2 * stop_seconds(spec))
        (_UNITS / "multi-user.target.wants" / unit.name).unlink(missing_ok=True)
        unit.unlink(missing_ok=True)
        run(_HOST, "systemctl", "daemon-reload")
        with contextlib.suppress(HostError):  # systemd has already forgotten a unit that ended well
            run(_HOST, "systemctl", "reset-failed", unit.name)

    def conditions(self, names: list[str]) -> dict[str, tuple[bool, bool]]:
        if not names:
            return {}
        units = [unit_name(self._site.pool, name) for name in names]
        shown = run(_HOST, "systemctl", "show", "--property=ActiveState,UnitFileState", *units)
        states = [dict(line.split("=", 1) for line in block.splitlines()) for block in shown.split("\n\n")]
        return {
            name: (state["ActiveState"] not in ("inactive", "failed"), state["UnitFileState"] == "enabled")
            for name, state in zip(names, states)
        }

    def log(self, name: str, lines: int, cursor: str | None) -> tuple[list[str], str | None]:
        start = f"--after-cursor={cursor}" if cursor else f"--lines={lines}"
        unit = f"--unit={unit_name(self._site.pool, name)}"
        output = run(_HOST, "journalctl", unit, start, "--output=cat", "--all", "--quiet", "--show-cursor")
        found = output.splitlines()
        if found and found[-1].startswith("-- cursor: "):
            cursor = found.pop().removeprefix("-- cursor: ")
        return found, cursor


class Supervisord:
    """One supervisord for each replica: it then needs no control socket, only a signal."""

    def __init__(self, site: Site) -> None:
        self._site = site

    def definition(self, name: str) -> Path:
        return self._site.replica_folder(name) / "supervisord.conf"

    def start(self, spec: ReplicaSpec) -> None:
        definition = self.definition(spec["name"])
        write_atomically(definition, self._configuration(spec).encode())
        command = [self._site.python, "-I", "-m", "supervisor.supervisord", "-c", str(definition)]
        done = subprocess.run(
            command,
            env=self._environment(),
            cwd="/",
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        deadline = time.monotonic() + 10
        while not done.returncode and not self._pid(spec["name"]) and time.monotonic() < deadline:
            time.sleep(0.02)
        if not self._pid(spec["name"]):
            raise HostError(f"supervisord did not start: {done.stderr.strip()[-300:]}")

    def stop(self, spec: ReplicaSpec) -> None:
        if pid := self._pid(spec["name"]):
            os.kill(pid, signal.SIGTERM)
            deadline = time.monotonic() + 2 * stop_seconds(spec)
            while self._runs(pid, spec["name"]):
                if time.monotonic() > deadline:
                    raise HostError(f"supervisord (pid {pid}) did not end")
                time.sleep(0.05)

    def conditions(self, names: list[str]) -> dict[str, tuple[bool, bool]]:
        return {name: (self._pid(name) is not None, True) for name in names}

    def log(self, name: str, lines: int, cursor: str | None) -> tuple[list[str], str | None]:
        path = self._site.replica_folder(name) / "engine.log"
        if not path.exists():
            return [], cursor
        with path.open("rb") as file:
            stat = os.fstat(file.fileno())
            inode, _, offset = (cursor or "").partition(":")
            start = file.seek(int(offset) if inode == str(stat.st_ino) else 0)
            content = file.read()
        whole_lines = content[: content.rfind(b"\n") + 1]
        found = whole_lines.decode(errors="replace").splitlines()
        return found if cursor else found[
            max(0, len(found) - lines) :
        ], f"{stat.st_ino}:{start + len(whole_lines)}"

    def _environment(self) -> dict[str, str]:
        """The user's own, which in a GPU cloud's container holds the driver's paths, less Ansible's part."""
        # Without cached bytecode vLLM takes minutes longer to start.
        dropped = ("ANSIBLE_", "_ANSIBLE_", "AWX_", "SSH_ASKPASS", "PYTHONDONTWRITEBYTECODE")
        return {name: value for name, value in os.environ.items() if not name.startswith(dropped)}

    def _pid(self, name: str) -> int | None:
        pid = read_int(self._site.replica_folder(name) / "supervisord.pid")
        return pid if pid and self._runs(pid, name) else None

    def _runs(self, pid: int, name: str) -> bool:
        return was_started_with(pid, self.definition(name))

    def _configuration(self, spec: ReplicaSpec) -> str:
        command = shlex.join(launcher_command(self._site, spec["name"])).replace("%", "%%")
        return f"""\
# Written by gpufleet. The next apply undoes any edit.
[supervisord]
pidfile=%(here)s/supervisord.pid
logfile=%(here)s/supervisord.log
logfile_maxbytes=1MB
logfile_backups=0
childlogdir=%(here)s

[program:{spec["name"]}]
command={command}
autorestart=true
startsecs=0
stopwaitsecs={stop_seconds(spec)}
killasgroup=true
redirect_stderr=true
stdout_logfile=%(here)s/engine.log
stdout_logfile_maxbytes={_MAX_LOG_BYTES}
stdout_logfile_backups=2
"""
