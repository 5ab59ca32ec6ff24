"""Checks what a schema cannot: names that point to other documents or to hardware."""

import functools
from collections.abc import Collection, Iterator, Mapping

from gpufleet.spec.located import Map
from gpufleet.spec.problems import FieldPath, Problem, suggest

# For each kind, the fields that name another document, and that document's kind.
_REFERENCES = {
    "ModelDeployment": {
        "profile": "ModelProfile",
        "pool": "Pool",
        "monitor.loadTest": "LoadTest",
        "rollout.gates.loadTest": "LoadTest",
    },
    "Pool": {"hostProfile": "HostProfile"},
    "Sweep": {"profiles": "ModelProfile", "pool": "Pool", "loadTest": "LoadTest"},
}


def references_of(kind: str, document: Map) -> Iterator[tuple[FieldPath, str, str]]:
    """Each field that names a document, with that document's kind and name."""
    for field, target in _REFERENCES.get(kind, {}).items():
        *parents, key = path = ("spec", *field.split("."))
        yield from _names(path, target, functools.reduce(Map.section, parents, document).get(key))
    for index, exclusion in document.section("spec").sections("exclude"):
        for key, target in (("profile", "ModelProfile"), ("loadTest", "LoadTest")):
            yield from _names(("spec", "exclude", index, key), target, exclusion.get(key))


def _names(path: FieldPath, target: str, value: object) -> Iterator[tuple[FieldPath, str, str]]:
    if isinstance(value, str):
        yield path, target, value
    elif isinstance(value, list):
        yield from (((*path, i), target, name) for i, name in enumerate(value) if isinstance(name, str))


def dangling_references(kind: str, document: Map, names: Mapping[str, Collection[str]]) -> Iterator[Problem]:
    for path, target, name in references_of(kind, document):
        if name not in names[target]:
            hint = suggest(name, names[target]) or "; add its file to the command line"
            yield document.problem(path, f'no {target} is named "{name}"{hint}')


def unknown_hardware(document: Map, known: Collection[str]) -> Iterator[Problem]:
    for path, name in _hardware_names(document.section("spec")):
        if isinstance(name, str) and name.lower() not in known:
            yield document.problem(("spec", *path), f"unknown hardware{suggest(name, known)}")


def _hardware_names(spec: Map) -> Iterator[tuple[FieldPath, object]]:
    yield ("hardware",), spec.get("hardware")
    for name in spec.section("replicas"):
        yield ("replicas", name), name
    matches: list[tuple[FieldPath, Map]] = [(("requires",), spec.section("requires"))]
    matches += [(("overrides", i, "when"), item.section("when")) for i, item in spec.sections("overrides")]
    matches += [(("exclude", i), item) for i, item in spec.sections("exclude")]
    for path, match in matches:
        names = match.get("gpu")
        yield from (((*path, "gpu"), each) for each in (names if isinstance(names, list) else [names]))
