"""Expands shell words as Bash would in an empty environment. No command is ever run for its output."""

import codecs
import operator
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from tree_sitter import Node

from gpufleet.importers.argv import UNKNOWN
from gpufleet.importers.draft import Draft
from gpufleet.importers.pasted.syntax import MARKED, MAX_STATEMENT_BYTES, text_of, unmarked

_EXPANSIONS = ("simple_expansion", "expansion", "command_substitution", "arithmetic_expansion")
_ARITHMETIC: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.floordiv,
    "%": operator.mod,
}
_NEXT_WORD = "\ue003"  # between the items of "${array[@]}"
_MAX_EXPANDED = 2**22


class _Piece(NamedTuple):
    text: str
    splits: bool = False


class Variables:
    def __init__(self, draft: Draft) -> None:
        self.values: dict[str, list[str]] = {}  # a plain variable is an array of one
        self.unset: dict[str, None] = {}  # those that were used and never given
        self.used: set[str] = set()
        self._draft = draft
        self._expanded = 0

    def words(self, nodes: Iterable[Node]) -> list[str]:
        words = []
        for node in nodes:
            pieces = list(self._pieces(node))
            joined = "".join(re.sub(r"\s+", _NEXT_WORD, text) if splits else text for text, splits in pieces)
            keeps_empty = not any(splits for _, splits in pieces) and "[@]" not in text_of(node)
            words += [word for word in self._bounded(joined).split(_NEXT_WORD) if word or keeps_empty]
        return words

    def text(self, node: Node | None) -> str:
        """One value, as on the right of an assignment."""
        pieces = self._pieces(node) if node else ()
        return self._bounded("".join(piece.text for piece in pieces).replace(_NEXT_WORD, " "))

    def assign(self, name: str, values: list[str]) -> None:
        self._bounded(" ".join(values))
        self.values[name] = values

    def _bounded(self, text: str) -> str:
        self._expanded += len(text)
        if len(text) > MAX_STATEMENT_BYTES or self._expanded > _MAX_EXPANDED:
            raise self._draft.error("its variables expand to too much text; paste only the commands")
        return text

    def _pieces(self, node: Node) -> Iterator[_Piece]:
        text = text_of(node)
        if node.type in ("concatenation", "command_name", "translated_string"):
            for child in node.children:
                yield from self._pieces(child)
        elif node.type == "raw_string":
            yield _Piece(unmarked(text[1:-1]))
        elif node.type == "ansi_c_string":
            escaped = unmarked(text[2:-1]).encode("latin-1", "backslashreplace")
            yield _Piece(
                codecs.decode(escaped, "unicode_escape", "replace").encode(errors="replace").decode()
            )
        elif node.type == "string":
            yield _Piece(UNKNOWN if MARKED.fullmatch(text[1:-1]) else "".join(self._quoted(node)))
        elif node.type in _EXPANSIONS:
            yield _Piece(self._bounded(self._expansion(node)), splits=True)
        else:
            yield _Piece(re.sub(r"\\(.)", r"\1", MARKED.sub(UNKNOWN, text)))

    def _quoted(self, node: Node) -> Iterator[str]:
        source, done = node.text or b"", 1
        for child in node.children:
            if child.type in _EXPANSIONS:
                own = child.text or b""  # it can start with the string's own spaces
                yield _unescaped(source[done : child.end_byte - node.start_byte - len(own.lstrip())])
                yield self._bounded(self._expansion(child))
                done = child.end_byte - node.start_byte
        yield _unescaped(source[done:-1])

    def _expansion(self, node: Node) -> str:
        if node.type == "command_substitution":
            self._draft.note("what $(...) prints is not known, because nothing is run")
            return UNKNOWN
        if node.type == "arithmetic_expansion":
            number = self._number(node)
            return UNKNOWN if number is None else str(number)
        parts = node.children[1:-1] if node.type == "expansion" else node.children[1:]
        target = re.fullmatch(r"(\w+|[@*])(?:\[([@*]|[0-9]{1,4})])?", text_of(parts[0]) if parts else "")
        if not target:
            return UNKNOWN
        name, items = target[1], self.values.get(target[1])
        self.used.add(name)
        if items is None:
            value = None
        elif target[2] in ("@", "*"):
            value = _NEXT_WORD.join(items)
        else:
            value = "".join(items[int(target[2] or 0) :][:1])
        return self._operated(name, value, text_of(parts[1]) if parts[1:] else "", parts[2:])

    def _operated(self, name: str, value: str | None, sign: str, operand: list[Node]) -> str:
        is_set = bool(value) if sign.startswith(":") else value is not None
        if sign in (":+", "+"):
            return "".join(map(self.text, operand)) if is_set else ""
        if sign in (":-", "-", ":=", "=") and not is_set:
            value = "".join(map(self.text, operand))
            if sign.endswith("="):
                self.values[name] = [value]
        if value is None:
            self.unset[name] = None
            return UNKNOWN
        if sign == "##" and list(map(text_of, operand)) == ["*/"]:
            return value.rpartition("/")[2]
        return value if sign.lstrip(":") in ("-", "=", "?") or not sign else UNKNOWN

    def _number(self, node: Node) -> int | None:
        parts = node.children
        if node.type in ("arithmetic_expansion", "parenthesized_expression") and len(parts) == 3:
            return self._number(parts[1])
        if node.type == "binary_expression" and len(parts) == 3:
            left, sign, right = self._number(parts[0]), text_of(parts[1]), self._number(parts[2])
            if left is None or right is None or sign not in _ARITHMETIC or (sign in "/%" and not right):
                return None
            return result if abs(result := _ARITHMETIC[sign](left, right)) < 2**63 else None
        text = self._expansion(node) if node.type in ("expansion", "simple_expansion") else text_of(node)
        text = "".join(self.values.get(text, [text]))
        return int(text) if re.fullmatch(r"-?[0-9]{1,18}", text) else None


def _unescaped(quoted: bytes) -> str:
    return unmarked(re.sub(r'\\([$`"\\])', r"\1", quoted.decode(errors="replace")))
