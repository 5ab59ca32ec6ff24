"""The files that `gpufleet bench` writes. They are checked before the run, so that no result is lost."""

import argparse
import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gpufleet.model.errors import FleetError, InputError


class ResultFiles:
    def __init__(self, flags: argparse.Namespace) -> None:
        self._wanted = flags.save_result or flags.append_result or flags.result_filename or flags.result_dir
        self._folder = Path(flags.result_dir or "")
        self._name: str | None = flags.result_filename
        self._append: bool = flags.append_result
        if self._wanted:
            check_writable(self._folder / (self._name or "result.json"))

    def save(self, summary: dict[str, Any]) -> Path | None:
        if not self._wanted:
            return None
        path = self._folder / (self._name or _usual_name(summary))
        with _writing(path), path.open("a" if self._append else "w", encoding="utf-8") as file:
            file.write("\n" * bool(self._append and path.stat().st_size) + json.dumps(summary))
        self._append = True  # a LoadTest's later runs must not replace its first
        return path


def check_writable(path: Path) -> None:
    try:
        nearest = next(one for one in (path, *path.parents) if one.exists())
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error
    if nearest.is_dir() == (nearest == path):
        raise InputError(f"cannot write {path}: {nearest} is {'a' if nearest == path else 'not a'} folder")
    if not os.access(nearest, os.W_OK):
        raise InputError(f"cannot write {path}: no permission for {nearest}")


def write_metrics(path: Path, text: str) -> None:
    with _writing(path):
        if path.is_symlink() or (path.exists() and not path.is_file()):  # such as /dev/stdout or a pipe
            path.write_text(text, encoding="utf-8")
            return
        # Swapped in whole, because node_exporter may read it at any moment.
        draft = path.with_name(f".{path.name}.{os.getpid()}")
        draft.write_text(text, encoding="utf-8")
        draft.replace(path)


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise FleetError(f"cannot write {path}: {error.strerror}") from error


def _usual_name(summary: dict[str, Any]) -> str:
    level = f"-concurrency{summary['max_concurrency']}" if summary["max_concurrency"] else ""
    model = summary["model_id"].rstrip("/").rpartition("/")[2]
    label = (summary["label"] or summary["backend"]).replace("/", "-")
    return f"{label}-{summary['request_rate']}qps{level}-{model}-{summary['date']}.json"
