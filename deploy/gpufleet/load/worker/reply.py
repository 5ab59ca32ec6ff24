"""Takes the HTTP/1.1 framing off one reply, however its bytes are split."""

import re

from .failure import CUT, MALFORMED, RequestError, excerpt

MAX_HEAD_BYTES = 65536
_STATUS_LINE = re.compile(rb"HTTP/1\.([01]) (\d{3})\b")


class Reply:
    def __init__(self) -> None:
        self.status = 0
        self.keep_alive = False
        self.complete = False
        self._chunked = False
        self._in_trailers = False
        self._left: int | None = None  # of the body or the chunk; None reads until the connection closes
        self._pending = b""

    @property
    def between_chunks(self) -> bool:
        return self._chunked and not (self._left or self._pending or self._in_trailers)

    def feed(self, data: bytes) -> bytes:
        """The part of the body that `data` holds."""
        data, self._pending = self._pending + data, b""
        while not self.status:
            head, found, rest = data.partition(b"\r\n\r\n")
            if not b"HTTP/".startswith(data[:5]):
                raise RequestError(MALFORMED, f"the reply is not HTTP: {excerpt(data[:40])}")
            if not found:
                self._keep(data)
                return b""
            self._read_head(head)
            data = rest
        if self._chunked:
            return self._dechunk(data)
        if self._left is not None:
            data = data[: self._left]
            self._left -= len(data)
            self.complete = not self._left
        return data

    def feed_eof(self) -> None:
        if not self.status or self._left is not None:
            raise RequestError(CUT, "the connection closed before the reply had ended")
        self.complete = True

    def _keep(self, data: bytes) -> None:
        if len(data) > MAX_HEAD_BYTES:
            raise RequestError(MALFORMED, f"an HTTP header is longer than {MAX_HEAD_BYTES} bytes")
        self._pending = data

    def _read_head(self, head: bytes) -> None:
        match = _STATUS_LINE.match(head)
        lines = (line.partition(b":") for line in head.lower().split(b"\r\n")[1:])
        headers = {name: value.strip() for name, _, value in lines}
        length = headers.get(b"content-length")
        if not match or not (length is None or (length.isdigit() and len(length) < 20)):
            raise RequestError(MALFORMED, f"the HTTP header cannot be read: {excerpt(head)}")
        if int(match[2]) < 200:  # an interim reply; the real one follows
            return
        self.status = int(match[2])
        self._chunked = b"chunked" in headers.get(b"transfer-encoding", b"")
        self._left = 0 if self._chunked or self.status == 204 else int(length) if length else None
        closes = b"close" in headers.get(b"connection", b"") or self._left is None
        self.keep_alive = match[1] == b"1" and not closes

    def _dechunk(self, data: bytes) -> bytes:
        left = self._left or 0
        parts = [data[:left]]
        position, size = left, len(data)
        while position < size and not self.complete:
            if not self._in_trailers and data.startswith(b"\r\n", position):  # the end of the last chunk
                position += 2
            end = data.find(b"\n", position) + 1
            if not end:
                self._keep(data[position:])
                break
            line, position = data[position:end], end
            if self._in_trailers:
                self.complete = line == b"\r\n"
            elif length := _chunk_length(line):
                position += length
                parts.append(data[end:position])
            else:
                self._in_trailers = True
        self._left = max(0, position - size)
        return b"".join(parts)


def _chunk_length(line: bytes) -> int:
    try:
        if (length := int(line.partition(b";")[0], 16)) >= 0:
            return length
    except ValueError:
        pass
    raise RequestError(MALFORMED, f"expected the length of an HTTP chunk, not: {excerpt(line)}")
