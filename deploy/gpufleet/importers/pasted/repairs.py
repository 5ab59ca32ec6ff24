"""Undoes what a diff, a log or another shell has done to a command."""

import json
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress

_DIFF_HEADER = re.compile(r"@@ -\d|```diff\s*$")
_MARKED_LINE = re.compile(r"[-+]\s")
_FLAG = re.compile(r"--[A-Za-z]|-[A-Za-z]\w{0,2}([\s=.]|$)")
_ADDED_COMMAND = re.compile(r"\++\s*(export \w+=|(\w+=\S* )*+(vllm (serve|bench)|(docker|podman) run) )")
_BARE_JSON = re.compile(r'(?<=\s)--?[A-Za-z][\w.-]*+(?:=|[ \t]++)(?=[{\[]\s*+")')
_MOST_JSON_FLAGS = 50
# cmd.exe's caret, and PowerShell's backtick where it closes no span.
_OTHER_CONTINUATION = re.compile(r"(?<=\s)[\^`]\s*$")


def with_backslash(line: str) -> str:
    return _OTHER_CONTINUATION.sub(r"\\", line) if line.count("`") < 2 else line


def new_side(lines: list[str]) -> Iterator[str]:
    """A diff as it reads once applied. Removed lines become comments, so that line numbers hold."""
    in_diff = False
    has_header = any(map(_DIFF_HEADER.match, lines))
    for before, line in zip(["", *lines], lines, strict=False):
        is_continued = before.rstrip().endswith("\\")
        if (
            _DIFF_HEADER.match(before)
            or _ADDED_COMMAND.match(line)
            or (is_continued and _MARKED_LINE.match(line))
        ):
            in_diff = True
        in_diff = in_diff and line[:1] in " +-"
        if not in_diff or (not has_header and _FLAG.match(line)):  # `set -x` starts a line with + too
            yield line
        else:
            yield "#" if line.startswith("-") else line.lstrip("+")


def with_json_quoted(text: str) -> str:
    """Logs and `ps` print a flag's JSON bare, and a shell would take the quotes out of it."""
    for found in reversed(list(_BARE_JSON.finditer(text))[:_MOST_JSON_FLAGS]):
        before, start = text[: found.end()], found.end()
        if before.count("'") % 2 or before.count('"') % 2:
            continue
        with suppress(ValueError, RecursionError):
            end = json.JSONDecoder().raw_decode(text, start)[1]
            if "$" not in text[start:end]:
                text = before + shlex.quote(text[start:end]) + text[end:]
    return text
