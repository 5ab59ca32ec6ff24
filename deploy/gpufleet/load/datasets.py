"""Reads prompts from ShareGPT and JSONL files."""

from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec

from gpufleet.model.errors import InputError

MAX_FILE_BYTES = 1 << 30


class Entry(NamedTuple):
    prompt: str
    answer: str = ""
    output_tokens: int | None = None


class _Turn(msgspec.Struct):
    value: str


class _Conversation(msgspec.Struct):
    conversations: list[_Turn] = []


class _Line(msgspec.Struct):
    prompt: Annotated[str, msgspec.Meta(min_length=1)]
    output_tokens: Annotated[int, msgspec.Meta(ge=1, le=10_000_000)] | None = None


def read_sharegpt(path: Path) -> list[Entry]:
    try:
        items = msgspec.json.decode(_read(path), type=list[_Conversation])
    except (ValueError, RecursionError) as error:
        expected = '[{"conversations": [{"value": PROMPT}, {"value": ANSWER}]}, ...]'
        raise InputError(f"{path}: {error}; a ShareGPT file is {expected}") from error
    turns = (item.conversations for item in items if len(item.conversations) >= 2)
    return _at_least_one(path, [Entry(prompt.value, answer.value) for prompt, answer, *_ in turns])


def read_jsonl(path: Path) -> list[Entry]:
    decoder = msgspec.json.Decoder(_Line, strict=False)
    entries = []
    for number, line in enumerate(_read(path).split("\n"), 1):
        if not line.strip():
            continue
        try:
            row = decoder.decode(line)
        except (ValueError, RecursionError) as error:
            expected = '{"prompt": TEXT} with an optional "output_tokens"'
            raise InputError(f"{path}:{number}: {error}; each line must be {expected}") from error
        entries.append(Entry(row.prompt, output_tokens=row.output_tokens))
    return _at_least_one(path, entries)


def _read(path: Path) -> str:
    try:
        if not path.is_file():
            raise InputError(f"{path}: no such file")
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(
                f"{path}: a data set may be at most {MAX_FILE_BYTES >> 30} GiB; use a part of it"
            )
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not UTF-8 at byte {error.start}; save it as UTF-8") from error
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error


def _at_least_one(path: Path, entries: list[Entry]) -> list[Entry]:
    if not entries:
        raise InputError(f"{path}: holds no prompt")
    return entries
