"""Reads a command line by its meaning, the way vLLM's parser does."""

import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from gpufleet.engine.catalogue import nearest_catalogues
from gpufleet.importers.draft import Draft
from gpufleet.importers.secrets import SECRET_FLAGS
from gpufleet.spec.flags import flag_name

# Stands in a word for what only running the input would tell: an unset variable, a command's output.
UNKNOWN = "\0"
MAX_SETTINGS = 1000  # flags, or variables, of one command

_FLAG = re.compile(r"--?[A-Za-z][\w.+-]*(=|$)", re.ASCII)
_SWITCH = re.compile(
    r"(no|enable|disable|enforce|skip|trust)-.*|ignore-eos|async-scheduling|language-model-only|headless"
)
# argparse takes any unambiguous prefix. These decide the GPU count, so they must be spelled out.
_SHORTENED = {"tensor-parallel-size": "tensor", "pipeline-parallel-size": "pipeline"}


class Flag(NamedTuple):
    name: str
    values: list[str]


def split_flags(words: Iterable[str]) -> tuple[list[str], list[Flag]]:
    """The words that belong to no flag, and each flag with the words after it."""
    positional: list[str] = []
    flags: list[Flag] = []
    owner = positional
    for word in words:
        if not _FLAG.match(word):
            owner.append(word)
            continue
        typed, equals, value = re.sub(r"^-O(?=\w)", "-O=", word).partition("=")
        flags.append(Flag(_long_name(typed), [value] if equals else []))
        owner = positional if equals else flags[-1].values
    for name, values in flags:
        # Some flags that are named like switches take values, so only a model or a gap is taken from them.
        if _SWITCH.fullmatch(name) and values and _is_stray(values[0]):
            positional += values
            values.clear()
    return positional, flags


def args_of(flags: Iterable[Flag], draft: Draft) -> dict[str, Any]:
    """A profile's `args`. The last of a repeated flag wins, whichever way each is spelled."""
    args: dict[str, Any] = {}
    for count, (name, written) in enumerate(flags):
        if max(count, len(written)) >= MAX_SETTINGS:
            raise draft.error(f"a command has more than {MAX_SETTINGS} flags, or values of one flag")
        values = _as_many_as_taken(name, [value for value in written if value != UNKNOWN], draft)
        if name not in SECRET_FLAGS and (set(written) == {UNKNOWN} or UNKNOWN in "".join(values)):
            draft.note(f"--{name} is left out: the text does not give its value")
        elif not values:
            args[name.removeprefix("no-")] = not name.startswith("no-")
        elif name == "middleware":
            args[name] = [*_listed(args.get(name)), *values]
        elif name.endswith("+"):
            args[name] = ",".join([*_listed(args.get(name)), *values])
        elif name == "optimization-level" and values[0].startswith("{"):  # -O, as older releases read it
            args["compilation-config"] = typed_value(values[0])
        else:
            typed = [typed_value(value, dotted="." in name) for value in values]
            args[name] = typed[0] if len(typed) == 1 else typed
    for name in sorted({name.partition(".")[0] for name in args if "." in name} & args.keys()):
        draft.note(f"--{name} is given both whole and by dotted keys, and vLLM keeps only the dotted ones")
    return args


def _as_many_as_taken(name: str, values: list[str], draft: Draft) -> list[str]:
    """Drops the rest of a sentence, and splits numbers that a shell would have. The newest vLLM decides."""
    entry = nearest_catalogues(None)[0].flags.get(name) if values and "." not in name else None
    if entry is None or name == "middleware":
        return values
    if entry.takes == "one" and len(values) > 1:
        draft.note(f"--{name} takes one value, so the {len(values) - 1} word(s) after that are left out")
        return values[:1]
    if entry.takes == "nothing" and re.fullmatch(r"(?!true$|false$|yes$|no$)[a-z]+", values[0]):
        draft.note(f"--{name} takes no value, so the {len(values)} word(s) after it are left out")
        return []
    if entry.takes == "several" and re.fullmatch(r"[0-9]+( +[0-9]+)+", values[0]):
        return [*values[0].split(), *values[1:]]
    return values


def typed_value(text: str, *, dotted: bool = False) -> Any:
    """A number or a map where that reads better and reaches vLLM as the same thing."""
    with suppress(ValueError, RecursionError):
        value = msgspec.json.decode(text)
        if isinstance(value, dict) and text.count("{") + text.count("[") < 200:
            return value
        if type(value) in (int, float) and str(value) == text and len(text) < 16:
            return value
        if dotted and isinstance(value, bool):
            return value
    return text


def _is_stray(word: str) -> bool:
    return word == UNKNOWN or ("/" in word and not word.startswith(("{", "[")) and "," not in word)


def _long_name(typed: str) -> str:
    if typed.partition(".")[0] == "-O":
        return "optimization-level" if typed == "-O" else f"compilation-config{typed[2:]}"
    name = flag_name(typed)
    spelled_out = (
        full for full, least in _SHORTENED.items() if full.startswith(name) and name.startswith(least)
    )
    return next(spelled_out, name)


def _listed(value: Any) -> list[str]:
    return value if isinstance(value, list) else [value] if isinstance(value, str) else []
