"""The flags and variables of vLLM's releases. scripts/make_catalogues.py writes releases.json."""

from functools import cache
from pathlib import Path
from typing import Literal

import msgspec

from gpufleet.engine.version import Number, Version
from gpufleet.model.base import Value

Section = Literal["flags", "variables"]
ValueType = Literal["integer", "number", "size", "length", "json"]


class Entry(Value, frozen=True, kw_only=True):
    """A flag, a key of a flag's JSON (`compilation-config.mode`), or a variable."""

    takes: Literal["nothing", "one", "optional", "several"] = "one"
    type: ValueType | None = None
    choices: tuple[str, ...] = ()  # any other is refused
    names: tuple[str, ...] = ()  # those built in; a plugin can add more
    keys: Literal["open", "closed"] | None = None  # where listed: whether the parser lets others pass
    deprecated: bool = False
    default: float | None = None


class Catalogue(Value, frozen=True, kw_only=True):
    """What survey.py prints."""

    format: Literal[1]
    version: str
    flags: dict[str, Entry]
    variables: dict[str, Entry]


Spans = dict[str, list[tuple[str, str, Entry]]]  # by name: the first and last release with that entry


class _Releases(Value, frozen=True, kw_only=True):
    releases: list[str]
    flags: Spans
    variables: Spans


@cache
def _shipped() -> _Releases:
    return msgspec.json.decode(Path(__file__).with_name("releases.json").read_bytes(), type=_Releases)


def releases() -> list[str]:
    """Oldest first."""
    return _shipped().releases


@cache
def number_of(release: str) -> Number:
    major, minor, patch = map(int, release.split("."))
    return major, minor, patch


@cache
def catalogue_of(release: str) -> Catalogue:
    def entries(spans: Spans) -> dict[str, Entry]:
        return {
            name: entry
            for name, stretches in spans.items()
            for first, last, entry in stretches
            if number_of(first) <= number_of(release) <= number_of(last)
        }

    shipped = _shipped()
    return Catalogue(
        format=1, version=release, flags=entries(shipped.flags), variables=entries(shipped.variables)
    )


def catalogues_around(version: Version) -> list[Catalogue]:
    """The release's own, or else its neighbours on both sides. None for a version outside the range."""
    older = [each for each in releases() if number_of(each) < version.number]
    same = [each for each in releases() if number_of(each) == version.number]
    newer = [each for each in releases() if number_of(each) > version.number]
    if same and version.is_release:
        return [catalogue_of(same[0])]
    return list(map(catalogue_of, older[-1:] + same + newer[:1])) if same or (older and newer) else []


def nearest_catalogues(version: Version | None) -> list[Catalogue]:
    """Never empty: with no better knowledge, the oldest or the newest has to do."""
    is_ancient = version is not None and version.number < number_of(releases()[0])
    around = catalogues_around(version) if version else []
    return around or [catalogue_of(releases()[0 if is_ancient else -1])]


def releases_with(section: Section, name: str) -> list[str]:
    spans = (_shipped().flags if section == "flags" else _shipped().variables).get(name, [])
    return [
        release
        for release in releases()
        if any(number_of(first) <= number_of(release) <= number_of(last) for first, last, _ in spans)
    ]
