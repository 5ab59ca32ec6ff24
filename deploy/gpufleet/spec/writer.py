"""Writes YAML that every reader takes the same way."""

import re
from collections.abc import Iterable
from typing import Any

import yaml

# PyYAML leaves these bare, and Go's readers then see a boolean or a number.
_AMBIGUOUS = re.compile(r"[yYnN]|[-+.]?[0-9][0-9a-fA-FoxX_.+-]*")


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        style = '"' if _AMBIGUOUS.fullmatch(text) else "|" if "\n" in text else None
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


class Inline(dict[str, Any]):
    """A map that compact YAML has on one line."""


class _CompactDumper(_Dumper):
    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, indentless=False)

    def represent_inline(self, entries: Inline) -> yaml.MappingNode:
        return self.represent_mapping("tag:yaml.org,2002:map", entries, flow_style=True)

    def represent_items(self, items: list[Any]) -> yaml.SequenceNode:
        is_short = len(str(items)) <= 90 and not any(isinstance(item, dict) for item in items)
        return self.represent_sequence("tag:yaml.org,2002:seq", items, flow_style=is_short)


_Dumper.add_representer(str, _Dumper.represent_text)
_CompactDumper.add_representer(Inline, _CompactDumper.represent_inline)
_CompactDumper.add_representer(list, _CompactDumper.represent_items)


def write_yaml(documents: Iterable[Any], *, compact: bool = False) -> str:
    """`compact` lays documents out as a person would."""
    dumper = _CompactDumper if compact else _Dumper
    return yaml.dump_all(
        documents, Dumper=dumper, sort_keys=False, explicit_start=True, allow_unicode=True, width=2**20
    )
