"""Parses shell text with tree-sitter's Bash grammar, within a budget."""

import re
from typing import NamedTuple

import tree_sitter_bash
from tree_sitter import Language, Node
from tree_sitter import Parser as TreeSitter

from gpufleet.importers.argv import UNKNOWN
from gpufleet.importers.draft import Draft

MAX_STATEMENT_BYTES = 32 * 1024
_MAX_PARSED_BYTES = 2**20  # an unfinished statement is parsed again with each further line
_MAX_HEREDOCS = 16

# A shell would read <your token> as two redirections. Characters of private use keep it one word.
_PLACEHOLDER = re.compile(r"(?<!<)<[A-Za-z]([\w ./:-]{0,60}\w)?>")
_MARKS = "\ue000\ue001\ue002"
_GAP = "\ue004"  # UNKNOWN, in the script of a `bash -c`: the parser takes no NUL
MARKED = re.compile("\ue000[^\ue001]{0,64}\ue001")


class Statement(NamedTuple):
    node: Node
    line: int


class Parser:
    def __init__(self, draft: Draft) -> None:
        self._parser = TreeSitter(Language(tree_sitter_bash.language()))
        self._draft = draft
        self._parsed = 0

    def parse(self, text: str, line: int) -> Statement | None:
        """None if the text is not complete, valid shell."""
        source = f"{text}\n".replace(UNKNOWN, _GAP).encode()
        self._parsed += len(source) + 64
        if len(source) > MAX_STATEMENT_BYTES or text.count("<<") > _MAX_HEREDOCS:
            raise self._draft.error(f"the command is too long: over {MAX_STATEMENT_BYTES // 1024} KiB", line)
        if self._parsed > _MAX_PARSED_BYTES:
            raise self._draft.error("there is too much shell text here; paste only the commands", line)
        root = self._parser.parse(source).root_node
        return None if root.has_error else Statement(root, line)


def mark_placeholders(text: str) -> str:
    return _PLACEHOLDER.sub(lambda found: found[0].translate(str.maketrans("<> ", _MARKS)), text)


def unmarked(text: str) -> str:
    return text.translate(str.maketrans(_MARKS + _GAP, "<> " + UNKNOWN))


def text_of(node: Node | None) -> str:
    return (node.text or b"").decode(errors="replace").replace(_GAP, UNKNOWN) if node else ""
