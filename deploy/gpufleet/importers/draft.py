"""The documents of one import as they grow, and the notes on what they could not hold."""

import re
from dataclasses import dataclass, field
from typing import Any

from gpufleet.importers.secrets import redact
from gpufleet.model.errors import InputError
from gpufleet.spec import schema
from gpufleet.spec.flags import normalise_profile
from gpufleet.spec.problems import DocumentError, Problem
from gpufleet.spec.reader import read_yaml
from gpufleet.spec.writer import Inline, write_yaml

MAX_DOCUMENTS = 2000
_LONGEST_NAME = 40

Spec = dict[str, Any]


@dataclass(frozen=True)
class Choices:
    """What the command line says."""

    variants: tuple[str, ...] = ()
    strategy: str | None = None
    features: tuple[str, ...] = ()
    model: str | None = None
    pool: str | None = None
    overlay: str | None = None


@dataclass
class Draft:
    source: str
    choices: Choices = Choices()
    documents: list[Spec] = field(default_factory=list)
    notes: dict[str, None] = field(default_factory=dict)  # a set that keeps its order
    _names: set[tuple[str, str]] = field(default_factory=set)

    def note(self, text: str) -> None:
        self.notes[_printable(text)] = None

    def error(self, message: str, line: int = 0) -> InputError:
        return InputError(_printable(str(Problem(self.source, line, "", message))))

    def add(self, kind: str, stem: str, spec: Spec, *, suffix: str = "", about: Spec | None = None) -> str:
        """Adds a document and returns its name. `about` becomes its annotations."""
        if len(self.documents) >= MAX_DOCUMENTS:
            raise self.error(f"gives more than {MAX_DOCUMENTS} documents; split it, or choose with --model")
        name, number = _name(stem, suffix), 1
        while (kind, name) in self._names:
            number += 1
            name = _name(stem, f"{suffix}-{number}")
        self._names.add((kind, name))
        annotations = {f"gpufleet/{key}": value for key, value in present(about or {}).items()}
        metadata = {"name": name, "annotations": annotations} if annotations else Inline(name=name)
        self.documents.append(
            {"apiVersion": "gpufleet/v1", "kind": kind, "metadata": metadata, "spec": present(spec)}
        )
        return name

    def text(self) -> str:
        """The documents as YAML, checked as `validate` will read them."""
        ordered = sorted(self.documents, key=lambda document: schema.KINDS.index(document["kind"]))
        return "".join(map(self._checked, ordered))

    def _checked(self, document: Spec) -> str:
        kind, text = document["kind"], write_yaml([document], compact=True)
        problems: list[Problem] = []
        try:
            ((read, _),) = read_yaml(text, "", problems)
            if kind == "ModelProfile":
                problems += normalise_profile(read.section("spec"))
            problems += schema.schema_problems(kind, read)
        except DocumentError as error:
            problems += error.problems
        if problems:
            what = ": ".join(filter(None, [problems[0].field.removeprefix("spec."), problems[0].message]))
            raise self.error(f"cannot make the {kind} {document['metadata']['name']}: {what}")
        return text


def present(fields: Spec) -> Spec:
    """The fields that say something."""
    return {key: value for key, value in fields.items() if value not in (None, "", [], {})}


def one_or_more(values: list[Any]) -> Any:
    return values[0] if len(values) == 1 else values


def model_stem(model: str) -> str:
    return model.rstrip("/").rpartition("/")[2]


def _name(stem: str, suffix: str) -> str:
    """The suffix tells siblings apart, so it is the stem that gets cut."""
    stem, suffix = _slug(stem), _slug(suffix)[-_LONGEST_NAME // 2 :].lstrip("-")
    stem = stem if stem[:1].isalpha() else f"model-{stem}"
    room = _LONGEST_NAME - len(suffix) - bool(suffix)
    words = stem.split("-")
    while len("-".join(words)) > room and len(words) > 3:
        del words[max(range(1, len(words)), key=lambda index: (words[index].isalpha(), len(words[index])))]
    return f"{'-'.join(words)[:room].rstrip('-')}-{suffix}".rstrip("-")


def _slug(text: str) -> str:
    return "-".join(re.findall(r"[a-z0-9]+", text[:200].lower()))


def _printable(text: str) -> str:
    return "".join(char if char.isprintable() else " " for char in redact(text[:1000]))
