"""Finds a model's metadata in a folder, in the cache or on a hub. What it cannot find is Unknown."""

import contextlib
import hashlib
import os
import re
import tempfile
import time
from pathlib import Path, PurePosixPath
from typing import Literal, NamedTuple

import msgspec

from gpufleet.model.errors import InputError
from gpufleet.model.launch import Mount
from gpufleet.preflight.checkpoint import Checkpoint, Unknown
from gpufleet.preflight.values import is_on, number_in
from gpufleet.targets.home import home
from gpufleet.targets.models.files import Folder, Reading, read_model

TIMEOUT_VARIABLE = "GPUFLEET_HUB_TIMEOUT"
_DEFAULT_SECONDS = 12
_PUBLIC_HUB = "https://huggingface.co"
_FRESH_SECONDS = 24 * 3600  # of a branch; a commit never changes
_RETRY_SECONDS = 300
_MODEL_ID = re.compile(r"(?:\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)

# What failed lately, so that neither the next profile nor a controller's next round waits for it again.
_failures: dict[object, tuple[float, Unknown]] = {}


class Request(NamedTuple):
    model: str
    revision: str = "main"
    mirror: str | None = None
    token: str | None = None  # the deployment's
    mounts: tuple[Mount, ...] = ()
    with_weights: bool = True


class _Cached(msgspec.Struct):
    format: Literal[1]
    time: float
    revision: str
    reading: Reading


def look_up(request: Request, offline: bool) -> Checkpoint | Unknown:
    if request.model.startswith("/"):
        return _from_folder(request)
    if not _MODEL_ID.fullmatch(request.model):
        return Unknown(why="it is neither a folder nor a hub id")
    endpoint = request.mirror or os.environ.get("HF_ENDPOINT") or _PUBLIC_HUB
    key = hashlib.sha256(f"{endpoint} {request.model} {request.revision}".encode()).hexdigest()[:24]
    file = home() / "cache/models" / f"{key}.json"
    cached = _read_cache(file) or _Cached(1, time.time(), request.revision, Reading())
    is_fresh = time.time() - cached.time < _FRESH_SECONDS or re.fullmatch("[0-9a-f]{40}", request.revision)
    is_enough = cached.reading.is_complete or (cached.reading.config and not request.with_weights)
    if is_fresh and is_enough:
        return cached.reading.result(Unknown(why="its weights were not looked at"))
    if is_on(os.environ, "HF_HUB_OFFLINE") or (offline and not request.mirror) or not _seconds():
        return cached.reading.result(Unknown(why="it is not in the cache, and this run is offline"))
    for failed in (endpoint, (key, request.token)):
        if failed in _failures and time.monotonic() - _failures[failed][0] < _RETRY_SECONDS:
            return cached.reading.result(_failures[failed][1])
    anew = cached if is_fresh else _Cached(1, time.time(), request.revision, Reading())
    found = _from_hub(request, endpoint, anew, key)
    if anew.reading.config is not None:
        _write_cache(file, anew)
    return cached.reading.result(found) if isinstance(found, Unknown) else found


def _from_folder(request: Request) -> Checkpoint | Unknown:
    path = PurePosixPath(request.model)
    mount = next((each for each in reversed(request.mounts) if path.is_relative_to(each.target)), None)
    folder = Path(mount.host, path.relative_to(mount.target)) if mount else Path(path)
    if not os.path.isdir(folder):  # noqa: PTH112 (never raises)
        return Unknown(why="that folder is not on this machine")
    return read_model(Folder(folder), Reading(), request.with_weights)


def _from_hub(request: Request, endpoint: str, entry: _Cached, key: str) -> Checkpoint | Unknown:
    from gpufleet.targets.models.hub import HubFiles

    # The operator's own token is for the operator's own hub, not for one that a document names.
    token = request.token or (None if request.mirror else _own_token())
    with contextlib.closing(HubFiles(endpoint, request.model, entry.revision, token, _seconds())) as files:
        found = read_model(files, entry.reading, request.with_weights)
    entry.revision = files.revision
    if isinstance(found, Unknown):
        _failures[endpoint if files.is_down else (key, request.token)] = time.monotonic(), found
    elif request.with_weights and not entry.reading.is_complete:
        _failures[key, request.token] = time.monotonic(), Unknown(why=found.note)
    return found


def _own_token() -> str | None:
    from huggingface_hub import get_token

    return get_token()


def _seconds() -> float:
    seconds = number_in(os.environ.get(TIMEOUT_VARIABLE) or _DEFAULT_SECONDS)
    if seconds is None or seconds > 3600:
        raise InputError(f"${TIMEOUT_VARIABLE} must be a number of seconds up to 3600, or 0 to ask no hub")
    return seconds


def _read_cache(file: Path) -> _Cached | None:
    try:
        return msgspec.json.decode(file.read_bytes(), type=_Cached)
    except (OSError, ValueError, RecursionError):
        return None


def _write_cache(file: Path, entry: _Cached) -> None:
    with contextlib.suppress(OSError, ValueError):  # a read-only home only costs time
        content = msgspec.json.encode(entry)
        file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=file.parent, delete=False) as scratch:
            scratch.write(content)
        Path(scratch.name).replace(file)
