"""The open requests of one run, and the sockets that carry them."""

import select
import time
from collections import deque
from typing import Any

from .connection import READ_BYTES, STAMP, STAMP_BYTES, Address, Connection, connect_error
from .failure import CUT, RequestError
from .stream import Stream

# Servers close idle connections after a few seconds (vLLM: 5).
_REUSE_SECONDS = 2.0
_SHORT_READ_BYTES = 470  # an event fits, and Python serves it without malloc

Ended = tuple[Stream, RequestError | None]


class Traffic:
    """Times are seconds on the monotonic clock since `origin`."""

    def __init__(self, addresses: list[Address]) -> None:
        self.origin = time.monotonic()
        self.streams: dict[int, Stream] = {}
        self.ended: list[Ended] = []
        self.kernel_stamps = False
        self.sending: set[int] = set()  # the connections whose request has not all gone out
        self._addresses = addresses
        self._idle: list[deque[Connection]] = [deque() for _ in addresses]
        self._has_epoll = hasattr(select, "epoll")
        self._poller: Any = select.epoll() if self._has_epoll else select.poll()
        # For each stream whose next read is likely to be just one token: how to read, tell and record it.
        self._shortcuts: dict[int, tuple[Any, Any, Any]] = {}

    def now(self) -> float:
        return time.monotonic() - self.origin

    def open(self, stream: Stream, reuse: bool) -> None:
        idle = self._idle[stream.target]
        while idle and self.now() - (idle[0].idle_since or 0.0) > _REUSE_SECONDS:
            idle.popleft().socket.close()
        try:
            stream.connection = idle.pop() if idle and reuse else Connection(self._addresses[stream.target])
        except OSError as error:
            self.ended.append((stream, connect_error(error)))
            return
        self.streams[stream.connection.fd] = stream
        self._poller.register(stream.connection.fd, select.POLLIN)
        try:
            self._send(stream.connection, stream.request.data)
        except OSError as error:
            self._lost(stream, error)

    def wait(self, seconds: float) -> list[tuple[int, int]]:
        ready: list[tuple[int, int]] = self._poller.poll(seconds if self._has_epoll else seconds * 1000)
        return ready

    def read(self, ready: list[tuple[int, int]]) -> None:
        """This loop runs once for every token, so it touches as little memory as it can."""
        shortcut_of, unpack = self._shortcuts.get, STAMP.unpack
        wall_to_run = self.now() - time.time()
        for fd, _ in ready:
            try:
                if (shortcut := shortcut_of(fd)) is None:
                    self._read_with_care(self.streams[fd], wall_to_run)
                    continue
                receive, is_one_token, add_stamp = shortcut
                data, ancillary, _, _ = receive(_SHORT_READ_BYTES, STAMP_BYTES)
                if ancillary:
                    seconds, nanoseconds = unpack(ancillary[0][2])
                    stamp = seconds + wall_to_run + nanoseconds * 1e-9
                else:
                    stamp = self.now()
                if is_one_token(data):
                    add_stamp(stamp)
                else:
                    self._deliver(self.streams[fd], data, stamp)
            except BlockingIOError:
                pass
            except (OSError, RequestError) as error:
                self._lost(self.streams[fd], error)

    def end(self, stream: Stream, error: RequestError | None) -> None:
        self._release(stream.connection, stream.target if not error and stream.reply.keep_alive else None)
        self.ended.append((stream, error))

    def close(self) -> None:
        for stream in list(self.streams.values()):
            self._release(stream.connection, None)
        for idle in self._idle:
            while idle:
                idle.pop().socket.close()

    def _read_with_care(self, stream: Stream, wall_to_run: float) -> None:
        connection = stream.connection
        if connection.unsent:
            self._send(connection)
        data, ancillary, _, _ = connection.socket.recvmsg(READ_BYTES, STAMP_BYTES)
        stamp = self.now()
        if ancillary:
            seconds, nanoseconds = STAMP.unpack(ancillary[0][2])
            stamp, self.kernel_stamps = seconds + wall_to_run + nanoseconds * 1e-9, True
        if data and connection.tls:
            data = connection.tls.decrypt(data)
            if connection.tls.waiting:
                self._send(connection)
            if data:
                self._deliver(stream, data, stamp)
            if connection.tls.closed and connection.fd in self.streams:
                self._deliver(stream, b"", stamp)
        else:
            self._deliver(stream, data, stamp)

    def _deliver(self, stream: Stream, data: bytes, stamp: float) -> None:
        connection = stream.connection
        if stream.receive(data, stamp):
            self.end(stream, None)
        elif stream.patterns and stream.timed and not (connection.tls or connection.unsent):
            shortcut = connection.socket.recvmsg, stream.patterns.is_one_token, stream.stamps.append
            self._shortcuts[connection.fd] = shortcut
        else:
            self._shortcuts.pop(connection.fd, None)

    def _send(self, connection: Connection, data: bytes = b"") -> None:
        was_blocked = bool(connection.unsent)
        connection.send(data)
        if connection.unsent or (connection.tls and connection.tls.waiting):
            self.sending.add(connection.fd)
        else:
            self.sending.discard(connection.fd)
        if bool(connection.unsent) != was_blocked:
            self._poller.modify(connection.fd, select.POLLIN | (select.POLLOUT if connection.unsent else 0))

    def _lost(self, stream: Stream, error: OSError | RequestError) -> None:
        connection = stream.connection
        if connection.idle_since is not None and not stream.heard:
            # The server closed a kept connection just as we used it, and never saw the request.
            self._release(connection, None)
            self.open(stream, reuse=False)
        elif isinstance(error, RequestError):
            self.end(stream, error)
        elif connection.established and not (connection.tls and connection.tls.waiting):
            self.end(stream, RequestError(CUT, str(error)))
        else:
            self.end(stream, connect_error(error))

    def _release(self, connection: Connection, keep_for: int | None) -> None:
        del self.streams[connection.fd]
        self.sending.discard(connection.fd)
        self._shortcuts.pop(connection.fd, None)
        self._poller.unregister(connection.fd)
        if keep_for is None or connection.unsent:
            connection.socket.close()
        else:
            connection.idle_since = self.now()
            self._idle[keep_for].append(connection)
