"""Reads the server-sent events of one completion, and decides which are tokens as vLLM 0.35 does."""

import json
from array import array
from typing import Any

from .failure import CUT, EMPTY, ERROR_EVENT, MALFORMED, RequestError, excerpt
from .shape import Patterns, patterns_for

MAX_LINE_BYTES = 1 << 20
_OUTPUT_FIELDS = ("content", "reasoning", "reasoning_content", "tool_calls", "function_call")


class Events:
    def __init__(self, chat: bool, keep_text: bool = False) -> None:
        self.stamps = array("d")
        self.texts: list[str] | None = [] if keep_text else None
        self.input_tokens: int | None = None
        self.output_tokens: int | None = None
        self.patterns: Patterns | None = None
        self.partial_line = b""
        self._chat = chat
        self._ended = False

    def feed(self, body: bytes, stamp: float) -> None:
        lines = (self.partial_line + body).split(b"\n")
        self.partial_line = lines.pop()
        for line in filter(None, lines):
            self._read_line(line, stamp)
        if len(self.partial_line) > MAX_LINE_BYTES:
            raise RequestError(MALFORMED, f"a line of the stream is longer than {MAX_LINE_BYTES >> 20} MiB")

    def finish(self, stamp: float) -> None:
        """Raise unless the stream, which has ended, was a whole answer."""
        rest = self.partial_line
        if rest.startswith(b"data:"):
            try:
                self._read_line(rest, stamp)
            except RequestError as error:
                raise RequestError(CUT if error.cause == MALFORMED else error.cause, str(error)) from None
        if not self.stamps:
            raise RequestError(EMPTY, f"the reply held no token event. {excerpt(rest)}".strip())
        if not self._ended:
            raise RequestError(CUT, "the stream ended with neither a finish reason nor [DONE]")

    def _read_line(self, line: bytes, stamp: float) -> None:
        payload = line[5:].strip() if line.startswith(b"data:") else b""
        if payload == b"[DONE]":
            self._ended = True
        elif payload:
            try:
                self._read_event(json.loads(payload.decode(errors="replace")), line, stamp)
            except (ValueError, TypeError, AttributeError, LookupError, RecursionError):
                raise RequestError(MALFORMED, f"an event cannot be read: {excerpt(payload)}") from None

    def _read_event(self, event: dict[str, Any], line: bytes, stamp: float) -> None:
        choice = (event.get("choices") or [None])[0]
        finish = choice and choice.get("finish_reason")
        if event.get("error") or event.get("object") == "error" or finish in ("error", "abort"):
            raise RequestError(ERROR_EVENT, excerpt(json.dumps(event.get("error") or event).encode()))
        if usage := event.get("usage"):
            self.input_tokens = _count(usage.get("prompt_tokens"))
            self.output_tokens = _count(usage.get("completion_tokens"))
        if choice is None:
            return
        self._ended = self._ended or bool(finish)
        delta = (choice.get("delta") or {}) if self._chat else {}
        if self._chat and not _carries_output(delta):
            return
        self.stamps.append(stamp)
        if self.texts is not None:
            self.texts.append(str(delta.get("content") or choice.get("text") or ""))
        elif not (finish or usage):
            self.patterns = patterns_for(line) or self.patterns


def _carries_output(delta: dict[str, Any]) -> bool:
    # A token can decode to nothing; the opening event also has no content, but it has a role.
    return any(map(delta.get, _OUTPUT_FIELDS)) or (delta.get("content") == "" and "role" not in delta)


def _count(value: Any) -> int | None:
    if value is not None and not (isinstance(value, int) and 0 <= value < 1 << 31):
        raise ValueError(value)
    return value
