"""Mistakes in documents: where each is, and how it is worded."""

import difflib
from collections.abc import Collection, Iterable
from typing import NamedTuple

from gpufleet.model.errors import InputError

FieldPath = tuple[str | int, ...]


class Position(NamedTuple):
    file: str
    line: int


class Problem(NamedTuple):
    file: str
    line: int
    field: str
    message: str

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}" if self.line else self.file
        return ": ".join(part for part in (place, self.field, self.message) if part)


class DocumentError(InputError):
    """Every mistake that was found."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        # A mistake in a base is found again in each document that extends it.
        self.problems = sorted(set(problems))
        super().__init__("\n".join(map(str, self.problems)))


def problem_at(position: Position, path: FieldPath, message: str) -> Problem:
    field = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path)
    return Problem(position.file, position.line, field.removeprefix("."), message)


def nearest(word: str, choices: Iterable[str]) -> str | None:
    by_folded = {_fold(choice): choice for choice in choices}
    matches = difflib.get_close_matches(_fold(word[:100]), by_folded, n=1)
    return by_folded[matches[0]] if matches else None


def suggest(word: str, choices: Collection[str]) -> str:
    """The end of a message about an unknown word: the nearest choice, or else all of them."""
    if match := nearest(word, choices):
        return f'; did you mean "{match}"?'
    return f"; use one of {', '.join(sorted(choices))}" if 0 < len(choices) <= 20 else ""


def _fold(word: str) -> str:
    return word.lower().replace("-", "").replace("_", "")
