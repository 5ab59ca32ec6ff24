"""Loads documents, checks them, and gives them as typed objects."""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from gpufleet.spec import references, schema
from gpufleet.spec.extends import base_of, merge_extends
from gpufleet.spec.flags import normalise_profile
from gpufleet.spec.hostprofile import HostProfile
from gpufleet.spec.loadtest import LoadTest
from gpufleet.spec.located import Map
from gpufleet.spec.objects import ModelDeployment, ModelProfile, Pool
from gpufleet.spec.problems import DocumentError, FieldPath, Problem, problem_at, suggest
from gpufleet.spec.schema import KINDS
from gpufleet.spec.sources import read_documents
from gpufleet.spec.sweep import Sweep, normalise_sweep

Document = ModelProfile | HostProfile | Pool | ModelDeployment | LoadTest | Sweep
D = TypeVar("D", bound=Document)
ByKind = dict[str, dict[str, Map]]

# Fields that name a file on this machine, relative to the document in which they are written.
_LOCAL_PATHS: dict[str, list[tuple[str, ...]]] = {
    "Pool": [("ssh", "inventory"), ("ssh", "config"), ("kubernetes", "kubeconfig")],
    "LoadTest": [("datasetPath",)],
    "ModelProfile": [("preflight", "catalogue")],
    "ModelDeployment": [("rollout", "gates", "answers", "lmEval", "includePath")],
}


@dataclass(frozen=True)
class Fleet:
    """Every usable document, by name. A base that is incomplete by itself is not among them."""

    profiles: dict[str, ModelProfile]
    host_profiles: dict[str, HostProfile]
    pools: dict[str, Pool]
    deployments: dict[str, ModelDeployment]
    load_tests: dict[str, LoadTest]
    sweeps: dict[str, Sweep]
    sources: ByKind
    extended: Collection[tuple[str, str | None]]  # the kind and name of each base

    def is_base(self, document: Document) -> bool:
        return (type(document).__name__, document.name) in self.extended

    def problem(self, document: Document, path: FieldPath, message: str) -> Problem:
        return self.sources[type(document).__name__][document.name].problem(("spec", *path), message)


def load_fleet(paths: Sequence[str], hardware: Collection[str], problems: list[Problem]) -> Fleet:
    """The documents that have no mistake. The others' mistakes are added to `problems`."""
    written = _index(paths, problems)
    if not problems and not any(written.values()):
        raise DocumentError([Problem(", ".join(paths), 0, "", "no documents; `gpufleet init` writes some")])
    merged = {kind: merge_extends(kind, written[kind], problems) for kind in KINDS}
    extended = {(kind, base_of(document)) for kind in KINDS for document in written[kind].values()}
    used = {
        (target, name)
        for kind in KINDS
        for document in merged[kind].values()
        for _, target, name in references.references_of(kind, document)
    }
    usable: ByKind = {kind: {} for kind in KINDS}
    for kind in KINDS:
        for name, document in merged[kind].items():
            found = [
                *schema.schema_problems(kind, document),
                *references.dangling_references(kind, document, written),
                *references.unknown_hardware(document, hardware),
            ]
            lacking = list(schema.completeness_problems(kind, document))
            is_base = (kind, name) in extended and (kind, name) not in used
            problems += found if is_base else found + lacking
            if not found and not lacking:
                usable[kind][name] = document
    return Fleet(
        profiles=_build(ModelProfile, usable),
        host_profiles=_build(HostProfile, usable),
        pools=_build(Pool, usable),
        deployments=_build(ModelDeployment, usable),
        load_tests=_build(LoadTest, usable),
        sweeps=_build(Sweep, usable),
        sources=merged,
        extended=extended,
    )


def _index(paths: Sequence[str], problems: list[Problem]) -> ByKind:
    written: ByKind = {kind: {} for kind in KINDS}
    for document, position in read_documents(paths, problems):
        if not isinstance(document, Map):
            message = "not a document: expected apiVersion, kind, metadata and spec"
            problems.append(problem_at(position, (), message))
            continue
        kind, name = document.get("kind"), document.section("metadata").get("name")
        if not isinstance(kind, str) or kind not in KINDS:
            what = "is missing" if kind is None else "unknown kind"
            problems.append(document.problem(("kind",), what + suggest(str(kind or ""), KINDS)))
        elif not isinstance(name, str):
            problems += schema.schema_problems(kind, document)
        elif name in written[kind]:
            first = written[kind][name].position
            message = f'a {kind} named "{name}" is already at {first.file}:{first.line}'
            problems.append(document.problem(("metadata", "name"), message))
        else:
            written[kind][name] = document
            if kind == "ModelProfile":
                problems += normalise_profile(document.section("spec"))
            elif kind == "Sweep":
                problems += normalise_sweep(document.section("spec"))
    return written


def _build(cls: type[D], usable: ByKind) -> dict[str, D]:
    kind = cls.__name__
    return {
        name: msgspec.convert({"name": name, **_fields(kind, document.section("spec"))}, cls)
        for name, document in usable[kind].items()
    }


def _fields(kind: str, spec: Map) -> dict[str, Any]:
    fields: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(spec))
    for *parents, key in _LOCAL_PATHS.get(kind, []):
        source, target = spec, fields
        for parent in parents:
            source = source.section(parent)
            target = target[parent] if source else {}
        if key in source:
            target[key] = _local_path(source, key)
    if fields.get("hardware"):
        fields["hardware"] = fields["hardware"].lower()
    if isinstance(fields.get("replicas"), dict):
        fields["replicas"] = {name.lower(): count for name, count in fields["replicas"].items()}
    secrets = spec.section("secrets")
    fields["secretFiles"] = {name: _local_path(ref, "file") for name, ref in secrets.items() if "file" in ref}
    return fields


def _local_path(source: Map, key: str) -> str:
    folder = Path(source.positions[key].file).parent
    return str((folder / os.path.expanduser(source[key])).absolute())  # noqa: PTH111 (never raises)
