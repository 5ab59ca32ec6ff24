"""Which TCP ports are taken on this host."""

from __future__ import annotations

import socket
from pathlib import Path

from ..machine import read

_LISTEN = "0A"


def listening_ports() -> list[int]:
    """Read rather than tried: old vLLM binds with SO_REUSEPORT, and would share a port without a word."""
    tables = (read(Path("/proc/net") / name) or "" for name in ("tcp", "tcp6"))
    rows = (line.split() for table in tables for line in table.splitlines()[1:])
    return sorted({int(row[1].rpartition(":")[2], 16) for row in rows if row[3] == _LISTEN})


def accepts(address: str, port: int) -> bool:
    try:
        socket.create_connection((address, port), timeout=1).close()
    except OSError:
        return False
    return True
