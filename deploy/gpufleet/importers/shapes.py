"""Checks the shape of another project's data, and says where it is wrong."""

import re
from typing import Any, TypeVar

import msgspec

from gpufleet.importers.draft import Draft
from gpufleet.spec.located import Map
from gpufleet.spec.problems import Problem
from gpufleet.spec.reader import read_yaml

T = TypeVar("T")
Scalar = str | int | float | bool

_MAX_SIZE = 2**21  # with aliases expanded; a master config is larger than any document of ours
_YAML_1_1_WORDS = {"yes": True, "on": True, "no": False, "off": False}


def parse_yaml(text: str, draft: Draft) -> Any:
    """The file's one document."""
    problems: list[Problem] = []
    documents = read_yaml(text, draft.source, problems, max_size=_MAX_SIZE)
    if problems:
        raise draft.error(f"{problems[0].field}: {problems[0].message}", problems[0].line)
    if len(documents) > 1:
        raise draft.error("holds several YAML documents; import one at a time", documents[1][1].line)
    return documents[0][0] if documents else None


def shaped(data: Any, shape: type[T], draft: Draft, what: str) -> T:
    """A key with no value counts as absent."""
    try:
        return msgspec.convert(_without_nulls(data), shape)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at `$")
        path = tuple(re.findall(r"\w[\w-]*", place.partition("[")[0]))
        line = data.locate(path).line if isinstance(data, Map) else 0
        where = f" at {place.strip('.`').replace('[...]', '.*')}" if place else ""
        raise draft.error(f"{what}: {problem[:1].lower()}{problem[1:]}{where}", line) from None


def as_pyyaml_reads(values: Map) -> dict[str, Any]:
    """MAD and vLLM read YAML 1.1, where a bare yes, no, on or off is a boolean, and 12e3456 is text."""
    return {key: _as_yaml_1_1(values[key], values.spellings.get(key, "")) for key in values}


def _as_yaml_1_1(value: Any, spelling: str) -> Any:
    if re.fullmatch(r"0[0-9]+|[0-9]+[eE][0-9]+", spelling):  # the start of a commit, not a number
        return spelling
    return _YAML_1_1_WORDS.get(spelling.lower(), value)


def _without_nulls(data: Any) -> Any:
    if isinstance(data, dict):
        kept = {key: _without_nulls(value) for key, value in data.items() if value is not None}
        spellings = data.spellings if isinstance(data, Map) else {}
        # Version 0.10 is not the number 0.1.
        return kept | {key: spellings[key] for key in kept if key.endswith("_version") and key in spellings}
    if isinstance(data, list):
        return [_without_nulls(item) for item in data if item is not None]
    return data
