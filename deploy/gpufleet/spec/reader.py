"""Reads YAML 1.2 into located values.

It builds values from PyYAML's events, because its loaders lose line numbers, let a repeated key win
silently, read `on` and `8000:22` by the rules of YAML 1.1, and put no bound on aliases.
"""

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import yaml

from gpufleet.spec.located import List, Map
from gpufleet.spec.problems import DocumentError, FieldPath, Position, Problem, problem_at

MAX_FILE_BYTES = 4 * 2**20
MAX_DOCUMENT_SIZE = 2**19  # characters, with aliases expanded
MAX_DEPTH = 32

_NODE_SIZE = 4  # what a node counts for, apart from its text
_WORDS = {
    spell(word): value
    for word, value in {"": None, "~": None, "null": None, "true": True, "false": False}.items()
    for spell in (str.lower, str.title, str.upper)
}
_INTEGER = re.compile(r"[-+]?[0-9]{1,18}")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+\.[0-9]*|[0-9]+(?=[eE]))([eE][-+]?[0-9]+)?")
_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")
_PASTED = {
    r"^ *\t": "it is indented with a tab; use spaces",
    r"^ *\xa0|:\xa0": "it holds a no-break space; use a plain one",
    r"^```": "remove the Markdown fence",
}


class _Node(NamedTuple):
    value: Any
    size: int
    depth: int = 0
    spelling: str | None = None


def read_yaml(
    text: str, file: str, problems: list[Problem], max_size: int = MAX_DOCUMENT_SIZE
) -> list[tuple[Any, Position]]:
    """Each document of a file that is not empty. Raises DocumentError where reading cannot go on."""
    try:
        return list(_Reader(text, file, problems, max_size).documents())
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 0
        message = " ".join(filter(None, ["not valid YAML:", error.problem, error.context]))
        raise DocumentError([_pasted_in(text, file, line) or Problem(file, line, "", message)]) from error
    except yaml.reader.ReaderError as error:
        line = text.encode()[: error.position].count(b"\n") + 1
        raise DocumentError([Problem(file, line, "", "holds a control character; remove it")]) from error


def _pasted_in(text: str, file: str, line: int) -> Problem | None:
    """A cause that the eye misses. The parser may notice it only on the next line."""
    for number, content in list(enumerate(text.split("\n", line), start=1))[max(0, line - 2) : line]:
        for pattern, message in _PASTED.items():
            if re.search(pattern, content):
                return Problem(file, number, "", f"not valid YAML: {message}")
    return None


class _Reader:
    def __init__(self, text: str, file: str, problems: list[Problem], max_size: int) -> None:
        self._events: Iterator[Any] = yaml.parse(text, Loader=yaml.CSafeLoader)
        self._file = file
        self._max_size = max_size
        self._problems = problems
        self._anchors: dict[str, _Node] = {}
        self._document_size = 0
        self._file_size = 0

    def documents(self) -> Iterator[tuple[Any, Position]]:
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent):
                self._anchors.clear()
                self._document_size = 0
                first = next(self._events)
                if (value := self._node(first, ()).value) is not None:
                    yield value, self._position(first)

    def _node(self, event: Any, path: FieldPath) -> _Node:
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._fatal(event, f"*{event.anchor} refers to no finished anchor in this document")
            node = self._anchors[event.anchor]
            self._count(event, node.size, len(path) + node.depth)
            return node
        if event.tag not in (None, "tag:yaml.org,2002:str"):
            raise self._fatal(event, f"the tag {event.tag} is not supported; write the plain value")
        size_before = self._document_size
        if isinstance(event, yaml.ScalarEvent):
            self._count(event, _NODE_SIZE + len(event.value), len(path))
            node = self._scalar(event, path)
        else:
            self._count(event, _NODE_SIZE, len(path))
            read = self._map if isinstance(event, yaml.MappingStartEvent) else self._list
            value, depth = read(event, path)
            node = _Node(value, self._document_size - size_before, depth + 1)
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _scalar(self, event: Any, path: FieldPath) -> _Node:
        text: str = event.value
        size = _NODE_SIZE + len(text)
        if _CONTROL.search(text):
            self._report(event, path, "holds a control character; remove it")
        if event.style or event.tag:
            return _Node(text, size)
        return _Node(_plain_value(text), size, spelling=text)

    def _list(self, start: Any, path: FieldPath) -> tuple[List, int]:
        items, depth = List(), 0
        while not isinstance(event := next(self._events), yaml.SequenceEndEvent):
            node = self._node(event, (*path, len(items)))
            items.add(node.value, self._position(event))
            depth = max(depth, node.depth)
        return items, depth

    def _map(self, start: Any, path: FieldPath) -> tuple[Map, int]:
        entries, depth = Map(self._position(start)), 0
        bases: list[Any] = []
        while not isinstance(event := next(self._events), yaml.MappingEndEvent):
            if not isinstance(event, yaml.ScalarEvent):
                raise self._fatal(event, "a key must be text; put a value that starts with {{ in quotes")
            key = event.value
            self._node(event, path)
            node = self._node(next(self._events), (*path, key))
            depth = max(depth, node.depth)
            if key == "<<" and not event.style:
                bases += node.value if isinstance(node.value, list) else [node.value]
            elif key in entries:
                self._report(event, (*path, key), f"repeats the key on line {entries.positions[key].line}")
            else:
                entries.put(key, node.value, self._position(event))
                if node.spelling is not None:
                    entries.spellings[key] = node.spelling
        for base in bases:
            if not isinstance(base, Map):
                raise self._fatal(start, "<< takes a map or a list of maps")
            _fill_from(base, entries)
        return entries, depth

    def _count(self, event: Any, size: int, depth: int) -> None:
        self._document_size += size
        self._file_size += size
        if depth > MAX_DEPTH:
            raise self._fatal(event, f"nested more than {MAX_DEPTH} levels deep")
        if self._document_size > self._max_size:
            limit = self._max_size // 1024
            raise self._fatal(event, f"the document is larger than {limit} KiB with its aliases expanded")
        if self._file_size > 2 * MAX_FILE_BYTES:
            raise self._fatal(event, "the file is too large with its aliases expanded; use extends")

    def _position(self, event: Any) -> Position:
        return Position(self._file, event.start_mark.line + 1)

    def _report(self, event: Any, path: FieldPath, message: str) -> None:
        self._problems.append(problem_at(self._position(event), path, message))

    def _fatal(self, event: Any, message: str) -> DocumentError:
        return DocumentError([problem_at(self._position(event), (), message)])


def _plain_value(text: str) -> Any:
    if text in _WORDS:
        return _WORDS[text]
    if _INTEGER.fullmatch(text):
        return int(text)
    if _FLOAT.fullmatch(text) and math.isfinite(number := float(text)):
        return number
    return text


def _fill_from(base: Map, entries: Map) -> None:
    for key, value in base.items():
        if key not in entries:
            entries.put(key, value, base.positions[key])
            if key in base.spellings:
                entries.spellings[key] = base.spellings[key]
