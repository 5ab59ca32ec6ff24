"""Recognises token events without parsing them, which is most of what makes this client cheap.

A server's token events differ only in their text and in the id and time of their stream. Once two
alike have been parsed, a pattern stands for the rest. Whatever it does not match is parsed in full.
"""

import functools
import itertools
import re
from collections.abc import Iterator

EVENT_END = b"\n\n\r\n"  # of an event that fills an HTTP chunk
_TEXT = re.compile(rb'"(?:text|content|reasoning|reasoning_content)": ?"([^"\\]+)"')
_ID = re.compile(rb'("id": ?")[^"\\]*')
_CREATED = re.compile(rb'("created": ?)\d+')

Shape = tuple[bytes, bytes]


class Patterns:
    def __init__(self, shape: Shape) -> None:
        before, after = map(re.escape, shape)
        before = before.replace(b"\1", rb'[^"]*').replace(b"\2", rb"\d+")
        chunk = rb'[0-9a-fA-F]+\r\n%b(?!")[^"\\\n]*(?:\\.[^"\\\n]*)*%b\n\n\r\n' % (before, after)
        self.is_one_token = re.compile(chunk).fullmatch
        self.leading_tokens = re.compile(b"(?:%b)+" % chunk).match


def patterns_for(line: bytes) -> Patterns | None:
    """For events like this token event. Compiling is slow, so it waits for a shape to come up again."""
    shape = _shape_of(line)
    return _compiled(shape) if shape and next(_sightings(shape)) else None


@functools.lru_cache(maxsize=64)
def _sightings(shape: Shape) -> Iterator[int]:
    return itertools.count()


_compiled = functools.lru_cache(maxsize=64)(Patterns)


def _shape_of(line: bytes) -> Shape | None:
    """The bytes before and after a token event's text, with bytes that JSON cannot hold for id and time."""
    text = _TEXT.search(line)
    if text is None:
        return None
    before = _ID.sub(lambda found: found[1] + b"\1", line[: text.start(1)], 1)
    return _CREATED.sub(lambda found: found[1] + b"\2", before, 1), line[text.end(1) :]
