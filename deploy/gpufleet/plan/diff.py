"""The differences between two launches, down to one flag or one key of a flag's JSON."""

from collections.abc import Iterator, Mapping
from typing import Any

from gpufleet.engine.command import as_text
from gpufleet.model.launch import Launch
from gpufleet.model.plan import Change


def launch_changes(before: Launch | None, after: Launch) -> tuple[Change, ...]:
    return value_changes(before.intent if before else {}, after.intent)


def value_changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> tuple[Change, ...]:
    old, new = dict(_leaves(before)), dict(_leaves(after))
    return tuple(
        Change(field=field, before=old.get(field), after=new.get(field))
        for field in {**old, **new}
        if old.get(field) != new.get(field)
    )


def _leaves(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in values.items():
        if isinstance(value, dict) and value:
            yield from _leaves(value, "--" if prefix + name == "args" else f"{prefix}{name}.")
        elif value is not None:
            yield prefix + name, as_text(value)
