"""One request, from its first byte out to its last byte in."""

from array import array

from .connection import LINUX, Connection
from .events import Events
from .failure import MALFORMED, RequestError, excerpt
from .reply import Reply
from .requests import Request
from .shape import EVENT_END, Patterns
from .task import Task

_ERROR_BODY_BYTES = 400


class Stream:
    connection: Connection

    def __init__(self, task: Task, number: int, target: int, request: Request, timed: bool) -> None:
        self.number, self.target, self.request = number, target, request
        self.timed = timed  # whether every token gets a time of its own
        self.start = self.queue_time = 0.0
        self.reply = Reply()
        self.events = Events(task.chat, keep_text=task.detailed)
        self.stamps = self.events.stamps
        self.heard = False
        self._dozing = False
        self._error_body = b""
        self.patterns: Patterns | None = None  # set only while the next byte starts a chunk and an event

    def receive(self, data: bytes, stamp: float) -> bool:
        """Take one read, which is empty at the end of the connection. True when the reply is whole."""
        reply = self.reply
        if data:
            self.heard = True
        else:
            reply.feed_eof()
        position = 0
        while position < len(data) and not reply.complete:
            if self.patterns and (tokens := self.patterns.leading_tokens(data, position)):
                end = tokens.end()
                self.stamps += array("d", [stamp]) * data.count(EVENT_END, position, end)
            else:
                found = data.find(EVENT_END, position)
                end = len(data) if found < 0 else found + len(EVENT_END)
                self._parse(data[position:end], stamp)
            position = end
        if reply.status not in (0, 200) and (reply.complete or len(self._error_body) > _ERROR_BODY_BYTES):
            raise RequestError(f"http_{reply.status}", excerpt(self._error_body) or "no body")
        if reply.complete:
            self.events.finish(stamp)
        elif not self.timed and self.stamps and not (self._dozing or reply.keep_alive) and LINUX:
            self._dozing = True
            self.connection.wake_only_when_full()
        return reply.complete

    def check_length(self) -> None:
        # Generous, because extra fields of the body can ask for several answers at once.
        if len(self.stamps) > 16 * self.request.output_len + 4096:
            raise RequestError(MALFORMED, f"the stream runs on far past {self.request.output_len} tokens")

    def _parse(self, data: bytes, stamp: float) -> None:
        reply, events = self.reply, self.events
        body = reply.feed(data)
        if reply.status == 200:
            events.feed(body, stamp)
            self.patterns = events.patterns if reply.between_chunks and not events.partial_line else None
        else:
            self._error_body += body
