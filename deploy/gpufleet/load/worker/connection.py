"""A non-blocking connection, plain or TLS, whose reads carry the kernel's time of arrival."""

import contextlib
import errno
import os
import socket
import ssl
import struct
import sys
from typing import Any
from urllib.parse import urlsplit

from .failure import CLIENT_LIMIT, CONNECT, RequestError
from .task import Target

LINUX = sys.platform == "linux"
READ_BYTES = 120_000  # under the size at which malloc turns to mmap
STAMP = struct.Struct("@ll")
STAMP_BYTES = socket.CMSG_SPACE(STAMP.size)
_SO_TIMESTAMPNS = 35  # Linux; the socket module has no name for it
_OUR_LIMITS = (errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL, errno.ENOBUFS, errno.ENOMEM)


class Address:
    """Where a target is. It is found once, by connecting, since a name may have addresses that are dead."""

    def __init__(self, target: Target) -> None:
        parts = urlsplit(target.url)
        self.host = parts.hostname or ""
        self.tls = tls_context(target.insecure) if parts.scheme == "https" else None
        with socket.create_connection((self.host, parts.port or (443 if self.tls else 80)), 10) as probe:
            self.family, self.peer = probe.family, probe.getpeername()


def tls_context(insecure: bool) -> ssl.SSLContext:
    context = ssl.create_default_context()
    if insecure:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    return context


def connect_error(error: OSError) -> RequestError:
    return RequestError(CLIENT_LIMIT if error.errno in _OUR_LIMITS else CONNECT, str(error))


class Connection:
    def __init__(self, address: Address) -> None:
        self.socket = socket.socket(address.family)
        self.socket.setblocking(False)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if LINUX:
            with contextlib.suppress(OSError):  # a sandbox may lack it; reads are then stamped as they return
                self.socket.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMPNS, 1)
        if (code := self.socket.connect_ex(address.peer)) not in (0, errno.EINPROGRESS):
            self.socket.close()
            raise OSError(code, os.strerror(code))
        self.fd = self.socket.fileno()
        self.established = False
        self.idle_since: float | None = None
        self.unsent = b""
        self.tls = _Tls(address) if address.tls else None

    def send(self, data: bytes = b"") -> None:
        """Send what the socket takes now, and keep the rest in `unsent`."""
        self.unsent += self.tls.encrypt(data) if self.tls else data
        if self.unsent:
            try:
                self.unsent = self.unsent[self.socket.send(self.unsent) :]
                self.established = True
            except OSError as error:
                if error.errno not in (errno.EAGAIN, errno.ENOTCONN):
                    raise

    def wake_only_when_full(self) -> None:
        """Leave tokens in the kernel until there are many or the server closes."""
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, READ_BYTES // 2)


class _Tls:
    """TLS kept apart from the socket, because reading through an SSLSocket loses the kernel's stamps."""

    def __init__(self, address: Address) -> None:
        assert address.tls
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._session: Any = address.tls.wrap_bio(
            self._incoming, self._outgoing, server_hostname=address.host
        )
        self.waiting = b""  # held back until the handshake is done
        self.closed = False

    def encrypt(self, data: bytes) -> bytes:
        self.waiting += data
        with contextlib.suppress(ssl.SSLWantReadError):
            while self.waiting:
                self.waiting = self.waiting[self._session.write(self.waiting) :]
        return self._outgoing.read()

    def decrypt(self, data: bytes) -> bytes:
        self._incoming.write(data)
        plain = b""
        with contextlib.suppress(ssl.SSLWantReadError):
            while not self.closed and (self._incoming.pending or self._session.pending()):
                part = self._session.read(READ_BYTES)
                plain, self.closed = plain + part, not part
        return plain
