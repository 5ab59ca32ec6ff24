"""Small files that must be whole after a crash or a full disk."""

from __future__ import annotations

import json
import os
import tempfile
from pathlib import Path
from typing import Any

from .errors import HostError

Json = dict[str, Any]


def write_atomically(path: Path, content: bytes, mode: int = 0o644) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=".gpufleet-")
    draft = Path(name)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(descriptor)
        draft.chmod(mode)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: Path, value: Json, mode: int = 0o644) -> None:
    write_atomically(path, json.dumps(value, indent=1).encode(), mode)


def read_json(path: Path, newest_version: int = 1) -> Json | None:
    """A stored object, or None where there is no file."""
    try:
        value: Json = json.loads(path.read_bytes())
    except FileNotFoundError:
        return None
    except ValueError as error:
        raise HostError(f"{path} is damaged ({error}); remove it and apply again") from error
    if value["version"] > newest_version:
        raise HostError(f"{path} was written by a newer gpufleet; upgrade this one")
    return value
