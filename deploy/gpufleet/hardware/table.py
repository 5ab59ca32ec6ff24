"""The GPU types that gpufleet knows by name, and how a discovered GPU maps to one."""

import difflib
import re
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Literal

import msgspec

from gpufleet.model.base import Value
from gpufleet.model.errors import InputError
from gpufleet.model.facts import Gpu

MIB = 2**20
# A driver keeps a little memory back. A wider gap means another variant, such as an 8 GiB V340L.
SAME_MEMORY = 0.05
# Names end up in Kubernetes object names, after the deployment's.
LONGEST_NAME = 24
BRAND_WORDS = {"amd", "instinct", "radeon", "nvidia", "geforce", "tesla"}


class Hardware(Value, frozen=True, kw_only=True):
    """A type of GPU, or `cpu`."""

    name: str
    vendor: Literal["amd", "nvidia", "cpu"]
    product: str
    arch: str | None = None
    vram_mib: int | None = None  # of a whole GPU, not of a partition
    device_ids: tuple[str, ...] = ()
    dtypes: tuple[str, ...] | None = None  # of fp16, bf16, fp8, mxfp4, nvfp4; None when unknown
    labels: tuple[str, ...] = ()
    aliases: tuple[str, ...] = ()

    @property
    def vram_bytes(self) -> int | None:
        return None if self.vram_mib is None else self.vram_mib * MIB


@cache
def all_hardware() -> tuple[Hardware, ...]:
    table = Path(__file__).with_name("table.yaml").read_bytes()
    return msgspec.yaml.decode(table, type=tuple[Hardware, ...])


def by_name(name: str) -> Hardware:
    known = {spelling: entry for entry in all_hardware() for spelling in (entry.name, *entry.aliases)}
    typed = name.strip().lower()
    if typed in known:
        return known[typed]
    close = difflib.get_close_matches(typed, known, n=1)
    hint = f"did you mean {close[0]}? " if close else ""
    names = ", ".join(entry.name for entry in all_hardware())
    raise InputError(f"unknown hardware {name!r}; {hint}Known: {names}")


def identify(gpu: Gpu) -> Hardware:
    """The table's entry for a GPU, or one made from what the host told."""
    candidates = [entry for entry in all_hardware() if entry.vendor == gpu.vendor]
    label = "-" + "-".join(_words(gpu.product)) + "-"
    entry = next((entry for entry in candidates if gpu.device_id in entry.device_ids), None) or next(
        (entry for entry in candidates if any(fnmatchcase(label, pattern) for pattern in entry.labels)), None
    )
    if entry is None:
        return _unlisted(gpu, candidates)
    if gpu.vram_bytes and entry.vram_bytes and abs(gpu.vram_bytes / entry.vram_bytes - 1) > SAME_MEMORY:
        return msgspec.structs.replace(entry, vram_mib=gpu.vram_bytes // MIB)
    return entry


def _unlisted(gpu: Gpu, relatives: list[Hardware]) -> Hardware:
    words = [word for word in _words(gpu.product) if word not in BRAND_WORDS]
    words = words or _words(f"{gpu.vendor} {gpu.device_id or gpu.arch or 'gpu'}")
    name = "-".join(words)[:LONGEST_NAME].rstrip("-")
    return Hardware(
        name=name,
        vendor="amd" if gpu.vendor == "amd" else "nvidia",
        product=gpu.product or name,
        arch=gpu.arch,
        vram_mib=gpu.vram_bytes // MIB if gpu.vram_bytes else None,
        device_ids=(gpu.device_id,) if gpu.device_id else (),
        dtypes=next((entry.dtypes for entry in relatives if entry.arch == gpu.arch), None),
    )


def _words(text: str | None) -> list[str]:
    return re.findall(r"[a-z0-9]+", (text or "").lower())
