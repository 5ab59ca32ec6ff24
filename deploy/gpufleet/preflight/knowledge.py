"""Rules and advice, kept as data."""

from functools import cache
from pathlib import Path

import msgspec
import yaml

from gpufleet.model.base import Value
from gpufleet.model.finding import Severity


class Condition(Value, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """rules.yaml describes the fields."""

    arch: tuple[str, ...] = ()
    lacks: str | None = None
    since: str | None = None
    before: str | None = None
    or_unknown_version: bool = False
    traits: tuple[str, ...] = ()
    heads_per_gpu_outside: tuple[int, ...] = ()


class Rule(Value, frozen=True, kw_only=True, forbid_unknown_fields=True):
    id: str
    severity: Severity = "warning"
    when: Condition
    field: tuple[str, ...]
    reason: str
    fix: str
    source: str


def _data(name: str) -> object:
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    return yaml.load(Path(__file__).with_name(name).read_bytes(), loader)


@cache
def rules() -> tuple[Rule, ...]:
    return msgspec.convert(_data("rules.yaml"), tuple[Rule, ...])


@cache
def successors() -> dict[str, tuple[str, ...]]:
    """What took the place of a flag, key or variable that vLLM has dropped."""
    return msgspec.convert(_data("successors.yaml"), dict[str, tuple[str, ...]])
