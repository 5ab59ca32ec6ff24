"""Finds and reads the files that the paths on a command line name."""

import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from gpufleet.spec.problems import DocumentError, Position, Problem
from gpufleet.spec.reader import MAX_FILE_BYTES, read_yaml
from gpufleet.spec.schema import KINDS

STDIN = "<stdin>"

_SUFFIXES = (".yaml", ".yml", ".json")
# A folder often holds inventories and other tools' files too.
_LOOKS_LIKE_OURS = re.compile(rf"apiVersion\W+gpufleet|kind\W+({'|'.join(KINDS)})\b", re.IGNORECASE)


def read_documents(paths: Sequence[str], problems: list[Problem]) -> Iterator[tuple[Any, Position]]:
    seen: set[Path] = set()
    for path in paths:
        in_folder = Path(path).is_dir()
        for file in files_of(Path(path)):
            if file.resolve() in seen:
                continue
            seen.add(file.resolve())
            name = STDIN if path == "-" else str(file)
            try:
                text = read_text(name)
                if not in_folder or _LOOKS_LIKE_OURS.search(text):
                    yield from read_yaml(text, name, problems)
            except DocumentError as error:
                problems += error.problems


def files_of(path: Path) -> list[Path]:
    """Hidden folders are not even entered: the controller asks every few seconds, and .git is large."""
    if not path.is_dir():
        return [path]
    files = []
    for folder, subfolders, names in os.walk(path):
        subfolders[:] = [name for name in subfolders if not name.startswith(".")]
        files += [Path(folder, name) for name in names if not name.startswith(".")]
    return sorted(file for file in files if file.suffix.lower() in _SUFFIXES)


def read_text(name: str) -> str:
    try:
        with sys.stdin.buffer if name == STDIN else Path(name).open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if len(content) <= MAX_FILE_BYTES:
            return content.decode("utf-8-sig")
        message = f"larger than {MAX_FILE_BYTES // 2**20} MiB; split it into several files"
    except OSError as error:
        message = f"cannot be read: {error.strerror}"
    except UnicodeDecodeError:
        message = "not UTF-8 text; save it as UTF-8"
    raise DocumentError([Problem(name, 0, "", message)])
