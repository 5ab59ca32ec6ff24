"""Reads the values of flags and variables as vLLM will."""

import contextlib
import re
from collections.abc import Mapping
from typing import Any

import msgspec

from gpufleet.engine.catalogue import ValueType
from gpufleet.engine.command import as_text

_SIZE = re.compile(r"(\d{1,18}(?:\.\d{1,9})?)([kmgt])|(\d{1,18})([KMGT])")
_SIZE_IN_JSON = re.compile(r'("(?:[^"\\]|\\.)*+"?)|\b\d{1,18}(?:\.\d{1,9})?[kmgtKMGT]\b')

EXPECTED: dict[ValueType, str] = {
    "integer": "a whole number",
    "number": "a number",
    "size": "a whole number, or one like 8k",
    "length": "a whole number, one like 8k, or auto",
    "json": "a map, or JSON in quotes",
}


def has_type(text: str, kind: ValueType) -> bool:
    if kind == "json":
        return from_json(text) is not None or text == "null"
    if kind == "length" and text.lower() == "auto":
        return True
    if kind in ("size", "length") and _SIZE.fullmatch(text):
        return True
    try:
        float(text) if kind == "number" else int(text)
    except ValueError:
        return False
    return True


def size_of(value: Any) -> int | None:
    """A positive whole number, where 8k is 8000 and 8K is 8192."""
    text = as_text(value).strip()
    if found := _SIZE.fullmatch(text):
        base, unit = (1000, found[2]) if found[2] else (1024, found[4].lower())
        return int(float(found[1] or found[3]) * base ** ("kmgt".index(unit) + 1)) or None
    return int(text) or None if re.fullmatch(r"[0-9]{1,18}", text) else None


def number_in(value: Any) -> float | None:
    """A number that is neither negative nor absurd."""
    with contextlib.suppress(ValueError):
        if 0 <= (number := float(as_text(value))) < 1e18:
            return number
    return None


def from_json(text: str) -> Any:
    """None for what is not JSON. vLLM allows a bare 8k within it."""
    plain = _SIZE_IN_JSON.sub(lambda found: found[1] or str(size_of(found[0]) or 0), text)
    try:
        return msgspec.json.decode(plain)
    except (ValueError, RecursionError):
        return None


def json_flag(args: Mapping[str, Any], name: str) -> dict[str, Any]:
    """A flag's object, whether it is written as a map, as JSON or as `name.key: value`."""
    dotted: dict[str, Any] = {}
    for flag, value in args.items():
        if flag.startswith(f"{name}."):
            for key in reversed(flag.removesuffix("+").split(".")[1:32]):
                parsed = from_json(value) if isinstance(value, str) else None
                value = {key: value if parsed is None else parsed}  # noqa: PLW2901
            dotted = merged(dotted, value)
    whole = from_json(as_text(args.get(name)))
    return dotted or (whole if isinstance(whole, dict) else {})  # vLLM lets dotted keys replace the whole


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    result = dict(base)
    for key, value in changes.items():
        both = isinstance(value, dict) and isinstance(result.get(key), dict)
        result[key] = merged(result[key], value) if both else value
    return result


def is_on(env: Mapping[str, str], name: str, default: bool = False) -> bool:
    return env[name].strip().lower() in ("1", "true") if name in env else default


def shown(value: Any) -> str:
    """A user's value, short and on one line."""
    text = as_text(value)
    return repr(text if len(text) <= 60 else f"{text[:57]}...")
