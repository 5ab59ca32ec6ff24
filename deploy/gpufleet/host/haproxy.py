"""HAProxy's configuration, its unit and its control socket.

Every replica that a deployment may get has a place in the configuration, so that a rollout needs no reload.
A reload would close clients' idle connections, or leave them with a worker that has the old routes.
"""

from __future__ import annotations

import csv
import re
import socket
import time
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from .errors import HostError
from .files import Json

_PLACES_AT_A_TIME = 64
_BACKEND = "engines"


class Server(NamedTuple):
    address: str
    is_routed: bool
    requests: int


def places_for(names: Collection[str]) -> int:
    numbers = (name.rpartition("-")[2] for name in names)
    highest = max((int(number) for number in numbers if number.isdecimal()), default=0)
    return (highest // _PLACES_AT_A_TIME + 1) * _PLACES_AT_A_TIME


def configuration(deployment: str, frontend: Json) -> str:
    names = (f"{deployment}-{number}" for number in [*range(frontend["places"]), "canary"])
    places = "\n".join(
        f"    server {n} {frontend['addresses'].get(n, '127.0.0.1:1 disabled')}" for n in names
    )
    as_root = "    user nobody\n" if frontend["socket"].startswith("/run/") else ""
    return f"""\
# Written by gpufleet. The next apply undoes any edit.
global
    stats socket '{frontend["socket"]}' mode 600 level admin
    log stdout format raw daemon notice
{as_root}
defaults
    mode http
    log global
    option http-no-delay
    timeout connect 5s
    timeout http-request 30s
    timeout http-keep-alive 5m
    # A reply that is not streamed, or a request in the engine's queue, is silent for as long as it takes.
    timeout client 6h
    timeout server 6h

frontend api
    bind {frontend["listen"]}:{frontend["port"]}
    # vLLM's API key does not guard its other routes, and /invocations among them generates text.
    http-request deny deny_status 404 unless {{ path_beg /v1/ }}
    http-request deny deny_status 404 if {{ path -i -m sub /.. %2e }}
    default_backend {_BACKEND}

backend {_BACKEND}
    balance leastconn
    # vLLM closes an idle connection after 5 s, which would now and then lose a request sent on it.
    option http-server-close
    option abortonclose
    option forwardfor
    option redispatch 1
    retries 3
    option httpchk GET /health
    # A busy engine is slow to answer.
    timeout check 20s
    default-server check inter 2s fall 3 rise 1
{places}
"""


def unit(program: str, config: Path, control: str) -> str:
    return f"""\
# Written by gpufleet. The next apply undoes any edit.
[Unit]
Description=HAProxy in front of {config.parent.name}
Wants=network-online.target
After=network-online.target
StartLimitIntervalSec=0

[Service]
Type=notify
RuntimeDirectory={Path(control).parent.name}
ExecStart={program} -Ws -f {config}
ExecReload=/bin/kill -USR2 $MAINPID
KillMode=mixed
SuccessExitStatus=143
Restart=always
RestartSec=1

[Install]
WantedBy=multi-user.target
"""


def servers(control: str) -> dict[str, Server]:
    rows = csv.DictReader(_command(control, "show stat -1 4 -1").splitlines())
    return {
        row["svname"]: Server(row["addr"], not row["status"].startswith(("MAINT", "DRAIN")), int(row["scur"]))
        for row in rows
    }


def steer(control: str, live: dict[str, Server], addresses: dict[str, str]) -> None:
    """Adds before it takes out, so that there is never less to route to than at the end."""
    for name in sorted(addresses.keys() & live.keys()):
        host, _, port = addresses[name].rpartition(":")
        if live[name].address != addresses[name]:
            _command(control, f"set server {_BACKEND}/{name} addr {host.strip('[]')} port {port}")
        if not live[name].is_routed:
            _command(control, f"set server {_BACKEND}/{name} state ready")
    for name in sorted(live.keys() - addresses.keys()):
        if live[name].is_routed:
            _command(control, f"set server {_BACKEND}/{name} state maint")
    routed = {name: each.address for name, each in servers(control).items() if each.is_routed}
    if routed != {name: address for name, address in addresses.items() if name in live}:
        raise HostError(f"HAProxy did not take its new routes, and has {routed}")


def await_drained(control: str, names: Collection[str], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline and any(v.requests for k, v in servers(control).items() if k in names):
        time.sleep(0.1)


def worker_pid(control: str) -> str | None:
    try:
        found = re.search(r"^Pid: (\d+)", _command(control, "show info"), re.MULTILINE)
    except OSError:
        return None
    return found[1] if found else None


def _command(control: str, line: str) -> str:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(10)
        connection.connect(control)
        connection.sendall(f"{line}\n".encode())
        with connection.makefile(encoding="utf-8") as reply:
            return reply.read()
