"""Makes a Checkpoint of a model's files, wherever they are."""

import json
import re
import struct
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

import msgspec

from gpufleet.preflight.checkpoint import Checkpoint, Unknown, Weights, summed, weights_in
from gpufleet.preflight.shape import layer_count

MIB = 2**20
MAX_CONFIG_BYTES = 8 * MIB
MAX_INDEX_BYTES = 100 * MIB  # also safetensors' own limit for a header
MAX_SHARDS = 2000
_MAX_DEPTH = 32
_FIRST_READ = 128 * 1024  # holds most headers whole
_AT_ONCE = 16
_SHARD_NAME = re.compile(r"(?:\w[\w.+-]*/)*\w[\w.+-]*")
_INDEX, _SINGLE = "model.safetensors.index.json", "model.safetensors"


class UnreadableError(Exception):
    def __init__(self, why: str, fix: str = "") -> None:
        super().__init__(why)
        self.unknown = Unknown(why=why, fix=fix)


class Files(Protocol):
    def head(self, name: str, size: int) -> bytes | None:
        """The first bytes of a file, or None if there is none."""


class Reading(msgspec.Struct):
    """How far a model has been read. It is what gets cached, so a run that was cut short is carried on."""

    config: dict[str, Any] | None = None
    shards: dict[str, Weights | None] | None = None

    @property
    def is_complete(self) -> bool:
        return self.shards is not None and None not in self.shards.values()

    def result(self, failure: Unknown) -> Checkpoint | Unknown:
        if self.config is None:
            return failure
        weights = summed(filter(None, self.shards.values())) if self.shards and self.is_complete else None
        why = "it has no safetensors" if self.is_complete else failure.why
        return Checkpoint(config=self.config, weights=weights, note="" if weights else why)


class _Index(msgspec.Struct):
    weight_map: dict[str, str]  # its total_size is not to be trusted: some give twice the truth


class Folder:
    def __init__(self, path: Path) -> None:
        self._path = path

    def head(self, name: str, size: int) -> bytes | None:
        try:
            if not (self._path / name).is_file():  # opening a pipe would wait for ever
                return None
            with (self._path / name).open("rb") as file:
                return file.read(size)
        except OSError as error:
            raise UnreadableError(f"{name} cannot be read: {error.strerror}") from error


def read_model(files: Files, reading: Reading, with_weights: bool = True) -> Checkpoint | Unknown:
    """Fills in what `reading` lacks."""
    try:
        if reading.config is None:
            reading.config = _config(files)
        if with_weights:
            _read_shards(files, reading, layer_count(reading.config))
    except UnreadableError as error:
        return reading.result(error.unknown)
    return reading.result(Unknown(why="its weights were not looked at"))


def _config(files: Files) -> dict[str, Any]:
    config: dict[str, Any] | None = _json(files, "config.json", MAX_CONFIG_BYTES, dict[str, Any])
    if config is None:
        raise UnreadableError("it has no config.json")
    level: list[Any] = [config]
    for _ in range(_MAX_DEPTH):
        containers = (each for each in level if isinstance(each, dict | list))
        level = [item for each in containers for item in (each.values() if isinstance(each, dict) else each)]
    if level:
        raise UnreadableError(f"config.json is nested more than {_MAX_DEPTH} deep")
    return config


def _read_shards(files: Files, reading: Reading, layers: int | None) -> None:
    if reading.shards is None:
        reading.shards = dict.fromkeys(_shard_names(files))
    shards = reading.shards

    def read(name: str) -> None:
        shards[name] = _shard(files, name, layers)

    with ThreadPoolExecutor(_AT_ONCE) as pool:
        list(pool.map(read, [name for name, weights in shards.items() if weights is None]))


def _shard_names(files: Files) -> list[str]:
    index = _json(files, _INDEX, MAX_INDEX_BYTES, _Index)
    if index is None:
        return [_SINGLE] if files.head(_SINGLE, 8) else []
    names = sorted(set(index.weight_map.values()))
    if len(names) > MAX_SHARDS or not all(len(name) < 256 and _SHARD_NAME.fullmatch(name) for name in names):
        raise UnreadableError(f"{_INDEX} names more than {MAX_SHARDS} files, or one outside the model")
    return names


def _shard(files: Files, name: str, layers: int | None) -> Weights:
    start = files.head(name, _FIRST_READ)
    if start is None:
        raise UnreadableError(f"{name} is missing")
    with _parsing(name, "a safetensors file"):
        end = 8 + struct.unpack_from("<Q", start)[0]
        if end > MAX_INDEX_BYTES:
            raise ValueError("its header would be too large; is it a Git LFS pointer?")
        whole = start if end <= len(start) else files.head(name, end) or b""
        return weights_in(whole[8:end], layers)


def _json(files: Files, name: str, limit: int, kind: Any) -> Any:
    content = files.head(name, limit + 1)
    if content is None:
        return None
    if len(content) > limit:
        raise UnreadableError(f"{name} is larger than {limit // MIB} MiB")
    with _parsing(name, "valid"):
        # The standard library, as in Transformers: configs hold Infinity and NaN.
        return msgspec.convert(json.loads(content), kind)


@contextmanager
def _parsing(name: str, what: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, RecursionError, struct.error) as error:
        raise UnreadableError(f"{name} is not {what}: {str(error)[:120]}") from error
