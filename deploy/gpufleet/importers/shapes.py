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
    """MAD and vLLM read YAML 1.1, where a bare yes, no, on or off is a boolean."""
    return {key: _YAML_1_1_WORDS.get(values.spellings.get(key, "").lower(), values[key]) for key in values}


def _without_nulls(data: Any) -> Any:
    if isinstance(data, dict):
        return {key: _without_nulls(value) for key, value in data.items() if value is not None}
    if isinstance(data, list):
        return [_without_nulls(item) for item in data if item is not None]
    return data
