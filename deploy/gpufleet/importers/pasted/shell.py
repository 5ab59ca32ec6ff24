"""Follows a script far enough to list its commands, each with its words and environment."""

import operator
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from tree_sitter import Node

from gpufleet.importers.argv import UNKNOWN
from gpufleet.importers.draft import Draft
from gpufleet.importers.pasted.prose import LAUNCH
from gpufleet.importers.pasted.syntax import Statement, text_of, unmarked
from gpufleet.importers.pasted.words import Variables

_MAX_STEPS = 20_000
_SETTING = re.compile(r"(VLLM|[NR]CCL|HSA|HIP|ROCR|CUDA|AITER|(PY)?TORCH|TRITON|HF|OMP|SAFETENSORS)_")
_SEQUENCES = ("program", "pipeline", "subshell", "compound_statement", "do_group", "variable_assignments")
_COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    **{"=": operator.eq, "==": operator.eq, "!=": operator.ne},
    **{f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
}


class Command(NamedTuple):
    words: list[str]
    env: dict[str, str]
    line: int


class Shell:
    def __init__(self, draft: Draft, env: dict[str, str] | None = None) -> None:
        self.commands: list[Command] = []
        self.files: dict[str, str] = {}  # what here-documents write
        self.variables = Variables(draft)
        self.variables.values = {name: [value] for name, value in (env or {}).items()}
        self._exported = dict.fromkeys(env or ())
        self._exports_all = False
        self._draft = draft
        self._line = self._steps = 0

    def follow(self, statements: Iterable[Statement]) -> list[Command]:
        for node, self._line in statements:
            try:
                self._run(node)
            except RecursionError:
                raise self._draft.error("the command is nested too deeply", self._line) from None
        return self.commands

    def unexported_settings(self) -> list[str]:
        """Variables that are meant for the server, but were set in the shell only and never used."""
        passed = {name for command in self.commands for name in command.env}
        reached = {*self._exported, *self.variables.used, *passed}
        return [name for name in self.variables.values if _SETTING.match(name) and name not in reached]

    def _run(self, node: Node) -> bool | None:
        """Whether it succeeds. None if only running it would tell."""
        self._steps += 1
        if self._steps > _MAX_STEPS:
            raise self._draft.error("the script is too long to follow; paste only the commands", self._line)
        handlers: dict[str, Callable[[Node], bool | None]] = {
            "command": self._command,
            "redirected_statement": self._redirected,
            "variable_assignment": self._assign,
            "declaration_command": self._declare,
            "unset_command": self._unset,
            "list": self._list,
            "if_statement": self._if,
            "for_statement": self._for,
            "test_command": self._test,
        }
        if node.type in handlers:
            return handlers[node.type](node)
        if node.type in _SEQUENCES or LAUNCH.search(text_of(node)):
            for child in node.named_children:
                self._run(child)
        elif node.type in ("case_statement", "while_statement") and "=" in text_of(node):
            self._draft.note(f"the {node.type.partition('_')[0]} on line {self._line} is not followed")
        return None

    def _command(self, node: Node, more: Iterable[Node] = ()) -> None:
        env = {
            name: "".join(self.variables.values[name][:1]) for name in self._exported if self._is_plain(name)
        }
        for prefix in (child for child in node.children if child.type == "variable_assignment"):
            value = self.variables.text(prefix.child_by_field_name("value"))
            env[text_of(prefix.child_by_field_name("name"))] = value
        named = [*node.children_by_field_name("name"), *node.children_by_field_name("argument"), *more]
        words = self.variables.words(named)
        if words[:1] == ["set"] and (sign := re.match(r"([-+])[a-z]*a", "".join(words[1:2]))):
            self._exports_all = sign[1] == "-"
        if words:
            self.commands.append(Command(words, env, self._line))

    def _is_plain(self, name: str) -> bool:
        return len(self.variables.values.get(name, ())) == 1  # arrays are never exported

    def _redirected(self, node: Node) -> bool | None:
        body = node.child_by_field_name("body")
        redirects = [child for child in node.children if child.type.endswith("_redirect")]
        redirects += [inner for each in redirects for inner in each.children if inner.type == "file_redirect"]
        targets = [each.children_by_field_name("destination") for each in redirects]
        if any(text_of(words[0]).startswith(("/proc/sys/", "/sys/")) for words in targets if words):
            self._draft.note(f"line {self._line} changes a kernel setting: that belongs in a HostProfile")
        texts = [child for each in redirects for child in each.children if child.type == "heredoc_body"]
        if texts and (written := next(filter(None, targets), None)):
            self.files[self.variables.text(written[0])] = unmarked(text_of(texts[0]))
        if body and body.type == "command":
            # The grammar gives a redirection every word after it, and a shell only the first.
            self._command(body, [word for words in targets for word in words[1:]])
            return None
        return self._run(body) if body else None

    def _assign(self, node: Node) -> bool:
        name, value = text_of(node.child_by_field_name("name")), node.child_by_field_name("value")
        before = self.variables.values.get(name, []) if text_of(node.children[1]) == "+=" else []
        if value and value.type == "array":
            items = [item for item in value.named_children if item.type != "comment"]
            self.variables.assign(name, [*before, *self.variables.words(items)])
        else:
            self.variables.assign(name, ["".join(before[:1]) + self.variables.text(value)])
        if self._exports_all:
            self._exported[name] = None
        return True

    def _declare(self, node: Node) -> bool:
        exports = text_of(node.children[0]) == "export" or "-x" in map(text_of, node.children)
        for child in node.named_children:
            if child.type == "variable_assignment":
                self._assign(child)
                name = text_of(child.child_by_field_name("name"))
            else:
                name, equals, value = self.variables.text(child).partition("=")
                if equals:
                    self.variables.assign(name, [value])
            if exports:
                self._exported[name] = None
        return True

    def _unset(self, node: Node) -> bool:
        for name in map(text_of, node.named_children):
            self.variables.values.pop(name, None)
            self._exported.pop(name, None)
        return True

    def _list(self, node: Node) -> bool | None:
        left, *_, right = node.named_children
        result, needs_success = self._run(left), any(child.type == "&&" for child in node.children)
        # A command that cannot be judged is taken to succeed, as its author expects.
        return self._run(right) if (result is not False) == needs_success else result

    def _if(self, node: Node) -> bool | None:
        kinds = [child.type for child in node.children]
        then = kinds.index("then") if "then" in kinds else 0
        tests = [self._run(child) for child in node.children[:then] if child.is_named]
        holds = tests[-1] if tests else True
        body = [
            child for child in node.children[then:] if child.is_named and not child.type.endswith("_clause")
        ]
        if holds is None:
            holds = any(LAUNCH.search(text_of(child)) for child in body)
            taken = "true" if holds else "false"
            self._draft.note(f"a condition at line {self._line} cannot be judged, and is taken as {taken}")
        if holds:
            for child in body:
                self._run(child)
            return True
        return any(self._if(child) for child in node.children if child.type.endswith("_clause"))

    def _for(self, node: Node) -> None:
        name = text_of(node.child_by_field_name("variable"))
        for value in self.variables.words(node.children_by_field_name("value")):
            self.variables.assign(name, [value])
            for body in node.children_by_field_name("body"):
                self._run(body)

    def _test(self, node: Node) -> bool | None:
        if len(node.named_children) != 1:
            return None
        parts = node.named_children[0].children
        if node.named_children[0].type == "unary_expression" and text_of(parts[0]) in ("-z", "-n"):
            return bool(self._operand(parts[-1])) == (text_of(parts[0]) == "-n")
        if len(parts) != 3 or not (compare := _COMPARISONS.get(text_of(parts[1]))):
            return None
        sides = [self._operand(parts[0]), self._operand(parts[2])]
        if not text_of(parts[1]).startswith("-"):
            return None if "*" in sides[1] else compare(*sides)
        return (
            compare(*map(int, sides)) if all(re.fullmatch(r"-?[0-9]{1,18}", side) for side in sides) else None
        )

    def _operand(self, node: Node) -> str:
        return self.variables.text(node).replace(UNKNOWN, "")
