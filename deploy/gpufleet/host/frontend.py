"""Runs one HAProxy for each deployment that has a stable address."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import os
import re
import shutil
import signal
import socket
import tempfile
import time
from pathlib import Path

from . import haproxy
from .errors import HostError
from .files import Json, read_json, write_atomically, write_json
from .machine import ProgramError, find_program, read_int, run, was_started_with
from .replicas.spec import instance_name
from .site import Site, remove_if_empty

_HOST = Path("/")
_UNITS = Path("/etc/systemd/system")
_START_SECONDS = 10
_SHAPE = ("listen", "port", "places")  # a change of these takes a reload


def observe_frontends(site: Site) -> list[Json]:
    names = sorted(path.parent.name for path in site.pool_folder.glob("frontends/*/frontend.json"))
    return [Frontend(site, name).observe() for name in names]


def install_haproxy() -> None:
    if find_program(_HOST, "haproxy"):
        return
    try:
        if find_program(_HOST, "apt-get"):
            run(_HOST, "apt-get", "update", timeout=300)
            run(
                _HOST,
                "env",
                "DEBIAN_FRONTEND=noninteractive",
                "apt-get",
                "-y",
                "install",
                "haproxy",
                timeout=600,
            )
        else:
            run(_HOST, "dnf", "-y", "install", "haproxy", timeout=600)
    except HostError as error:
        raise HostError(f"the frontend needs the haproxy package; install it by hand: {error}") from error


def frontend_from_playbook(site: Site, given: Json) -> Json:
    name, listen, port = given["name"], given["listen"], int(given["port"])
    if not re.fullmatch(r"[a-z0-9][a-z0-9-]*", name) or not re.fullmatch(r"[0-9a-fA-F:.]+", listen):
        raise HostError(
            "a frontend's name takes lower-case letters, digits and -, and `listen` an IP address"
        )
    frontend = Frontend(site, name)
    found = frontend.observe()
    # A server keeps its place, so that only those which leave the list are drained.
    servers = {place: at for place, at in (found["servers"] or {}).items() if at in given["servers"]}
    free = (place for n in itertools.count() if (place := f"{name}-{n}") not in (found["servers"] or {}))
    servers |= {next(free): at for at in dict.fromkeys(given["servers"]) if at not in servers.values()}
    wanted = {"deployment": name, "listen": listen, "port": port, "servers": servers, "intact": True}
    changed = found != wanted if given["state"] == "present" else found["port"] is not None
    if changed and not given["check"] and given["state"] == "present":
        install_haproxy()
        frontend.route(listen, port, servers, float(given["drainSeconds"]))
    elif changed and not given["check"]:
        frontend.remove(float(given["drainSeconds"]))
        remove_if_empty(site.pool_folder, site.pool_folder.parent, site.state)
    return {"changed": changed}


class Frontend:
    def __init__(self, site: Site, deployment: str) -> None:
        self._site, self._deployment = site, deployment
        self._folder = site.pool_folder / "frontends" / deployment
        self._config, self._pid_file = self._folder / "haproxy.cfg", self._folder / "haproxy.pid"
        self._unit = _UNITS / f"{instance_name(site.pool, deployment)}.frontend.service"
        self._stored = read_json(self._folder / "frontend.json") or {}

    def observe(self) -> Json:
        told = {key: self._stored.get(key) for key in ("listen", "port", "servers")}
        return {"deployment": self._deployment, **told, "intact": bool(self._stored) and self._is_intact()}

    def route(self, listen: str, port: int, servers: dict[str, str], drain_seconds: float) -> None:
        """Sends new requests to exactly these servers, and waits for the others' open ones."""
        if not find_program(_HOST, "haproxy"):
            raise HostError("the frontend needs haproxy, which is not installed")
        before, live = self._stored, self._live()
        wanted = {
            "version": 1,
            "listen": listen,
            "port": port,
            "servers": servers,
            "addresses": {name: _numeric(address) for name, address in servers.items()},
            "places": max(before.get("places", 0), haproxy.places_for(servers)),
            "socket": before["socket"]
            if before and Path(before["socket"]).parent.exists()
            else self._socket(),
        }
        needs_reload = not self._is_as_written() or any(before.get(key) != wanted[key] for key in _SHAPE)
        # The file comes first: whatever happens next, a restart then routes to nothing that was taken out.
        config = haproxy.configuration(self._deployment, wanted).encode()
        write_atomically(self._config, config)
        self._stored = {**wanted, "sha256": hashlib.sha256(config).hexdigest()}
        write_json(self._folder / "frontend.json", self._stored)
        if live is not None:
            haproxy.steer(wanted["socket"], live, wanted["addresses"])
            haproxy.await_drained(wanted["socket"], live.keys() - servers.keys(), drain_seconds)
        if live is None or needs_reload:
            self._start_or_reload(running=live is not None)

    def remove(self, drain_seconds: float) -> None:
        if (live := self._live()) is not None:
            haproxy.steer(self._stored["socket"], live, {})
            haproxy.await_drained(self._stored["socket"], set(live), drain_seconds)
        if self._site.supervisor != "systemd":
            self._signal(signal.SIGTERM)
        elif self._unit.exists():
            run(_HOST, "systemctl", "disable", "--now", self._unit.name)
            self._unit.unlink()
            run(_HOST, "systemctl", "daemon-reload")
            with contextlib.suppress(ProgramError):  # systemd has already forgotten a unit that ended well
                run(_HOST, "systemctl", "reset-failed", self._unit.name)
        if self._stored:
            shutil.rmtree(Path(self._stored["socket"]).parent, ignore_errors=True)
        shutil.rmtree(self._folder, ignore_errors=True)
        remove_if_empty(self._folder.parent)

    def _live(self) -> dict[str, haproxy.Server] | None:
        try:
            return haproxy.servers(self._stored["socket"]) if self._stored else None
        except OSError:
            return None

    def _is_intact(self) -> bool:
        live = self._live()
        routed = live is not None and {name: each.address for name, each in live.items() if each.is_routed}
        return routed == self._stored["addresses"] and self._is_as_written()

    def _is_as_written(self) -> bool:
        enabled = _UNITS / "multi-user.target.wants" / self._unit.name
        return (
            (self._site.supervisor != "systemd" or enabled.exists())
            and self._config.exists()
            and hashlib.sha256(self._config.read_bytes()).hexdigest() == self._stored.get("sha256")
        )

    def _socket(self) -> str:
        """Somewhere short, since a socket's path has only about 100 bytes."""
        if self._site.supervisor != "systemd":
            return f"{tempfile.mkdtemp(prefix='gpufleet-')}/admin"
        return f"/run/gpufleet-{hashlib.sha256(self._unit.name.encode()).hexdigest()[:12]}/admin"

    def _start_or_reload(self, running: bool) -> None:
        control, before = self._stored["socket"], haproxy.worker_pid(self._stored["socket"])
        if self._site.supervisor == "systemd":
            program = str(find_program(_HOST, "haproxy"))
            write_atomically(self._unit, haproxy.unit(program, self._config, control).encode())
            run(_HOST, "systemctl", "enable", self._unit.name)
            run(_HOST, "systemctl", "reload" if running else "restart", self._unit.name)
        elif running:
            self._signal(signal.SIGUSR2)
        else:
            # -C, because it cannot reload once the folder that it was started in is gone.
            run(_HOST, "haproxy", "-W", "-D", "-C", "/", "-f", str(self._config), "-p", str(self._pid_file))
        deadline = time.monotonic() + _START_SECONDS
        while haproxy.worker_pid(control) in (None, before):
            if time.monotonic() > deadline:
                self._stored["sha256"] = None  # so that the next apply tries again
                write_json(self._folder / "frontend.json", self._stored)
                raise HostError(f"HAProxy did not start on port {self._stored['port']}; is that port free?")
            time.sleep(0.05)

    def _signal(self, number: int) -> None:
        pid = read_int(self._pid_file)
        if pid and was_started_with(pid, self._config):
            os.kill(pid, number)


def _numeric(address: str) -> str:
    """HAProxy takes only numeric addresses while it runs."""
    host, _, port = address.rpartition(":")
    try:
        found = socket.getaddrinfo(host.strip("[]"), int(port), type=socket.SOCK_STREAM)
    except (OSError, ValueError) as error:
        raise HostError(f"the frontend cannot find {address}: {error}") from error
    number = min(found, key=lambda each: each[0] != socket.AF_INET)[4][0]
    return f"[{number}]:{port}" if ":" in str(number) else f"{number}:{port}"
