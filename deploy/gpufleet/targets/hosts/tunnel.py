"""Finds the way from this machine to a port on a host."""

import functools
import ipaddress
import shlex
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from gpufleet.host.replicas.ports import accepts
from gpufleet.model.errors import FleetError, TransientError
from gpufleet.model.retry import retry_transient
from gpufleet.targets.hosts.ansible import KEEP_ALIVE
from gpufleet.targets.hosts.transport import Login, was_dropped

_OPEN_SECONDS = 30


def ssh_command(login: Login, config: str | None) -> tuple[str, ...]:
    options = {"-F": config, "-p": login.port, "-l": login.user, "-i": login.key}
    given = (word for flag, value in options.items() if value for word in (flag, value))
    return ("ssh", *KEEP_ALIVE, "-o", "BatchMode=yes", *given, *shlex.split(login.args), "--", login.host)


def host_address(ssh: tuple[str, ...]) -> str:
    """What an alias from the SSH configuration stands for."""
    return _resolved(ssh).get("hostname", ssh[-1])


def is_direct(ssh: tuple[str, ...], address: str, port: int) -> bool:
    """Behind a jump host or a forwarded port, the same address can be some other machine from here."""
    behind_proxy = {"proxyjump", "proxycommand"} & _resolved(ssh).keys()
    return not behind_proxy and not _is_loopback(address) and accepts(address, port)


@contextmanager
def tunnel(ssh: tuple[str, ...], address: str, port: int) -> Iterator[int]:
    """Gives a port on this machine's loopback that leads to an address as the host sees it."""
    with ExitStack() as opened:
        yield retry_transient(lambda: opened.enter_context(_forwarded(ssh, address, port)))()


@contextmanager
def _forwarded(ssh: tuple[str, ...], address: str, port: int) -> Iterator[int]:
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        local_port: int = placeholder.getsockname()[1]
    options = ["-N", "-o", "ExitOnForwardFailure=yes", "-o", "ControlPath=none"]
    command = [ssh[0], *options, "-L", f"127.0.0.1:{local_port}:[{address}]:{port}", *ssh[1:]]
    with tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=errors, start_new_session=True)
        try:
            deadline = time.monotonic() + _OPEN_SECONDS
            while not accepts("127.0.0.1", local_port):
                if process.poll() is not None or time.monotonic() > deadline:
                    errors.seek(0)
                    said = errors.read().strip() or "timed out"
                    failure = TransientError if was_dropped(said) else FleetError
                    raise failure(f"{ssh[-1]}: no SSH tunnel to port {port}: {said}")
                time.sleep(0.05)
            yield local_port
        finally:
            process.terminate()
            process.wait()


@functools.cache
def _resolved(ssh: tuple[str, ...]) -> dict[str, str]:
    shown = subprocess.run([ssh[0], "-G", *ssh[1:]], stdin=subprocess.DEVNULL, capture_output=True, text=True)
    return {key: value for key, _, value in (line.partition(" ") for line in shown.stdout.splitlines())}


def _is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return address == "localhost"
