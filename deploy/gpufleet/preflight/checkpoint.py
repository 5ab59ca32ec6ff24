"""What preflight needs of a model's files: its config, and how many bytes of what kind its weights are."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Annotated, Any, Literal

import msgspec

from gpufleet.model.base import Value

# `layers` is the rest of the decoder; `outer` the embeddings and the head; `predictor` the layers for
# multi-token prediction; `encoders` vision, audio and whatever else a server may leave unloaded.
Part = Literal["layers", "experts", "outer", "predictor", "encoders"]
Bytes = Annotated[int, msgspec.Meta(ge=0, le=2**56)]
Weights = dict[Part, dict[str, Bytes]]  # then by safetensors' name for the type

_LAYER = re.compile(r"(?:^|\.)(?:layers?|h|blocks?)\.(\d{1,6})\.")
_PREDICTOR = re.compile(r"(?:^|[._])(?:mtp|nextn)")
_ENCODERS = re.compile(r"vis(?:ual|ion)|audio|speech|image|talker|token2wav|code2wav|projector|gram|\.ple\b")


class Checkpoint(Value, frozen=True, kw_only=True):
    config: dict[str, Any]
    weights: Weights | None = None
    note: str = ""  # why the weights are unknown


class Unknown(Value, frozen=True, kw_only=True):
    """A model that could not be read."""

    why: str
    fix: str = ""


class _Tensor(msgspec.Struct):
    dtype: str = ""
    data_offsets: tuple[Bytes, Bytes] = (0, 0)  # the header's __metadata__ has none


def weights_in(header: bytes, layers: int | None) -> Weights:
    """Sums up a safetensors header. Raises ValueError for anything else."""
    weights: dict[Part, Counter[str]] = defaultdict(Counter)
    for name, raw in msgspec.json.decode(header, type=dict[str, msgspec.Raw]).items():
        if name != "__metadata__":
            tensor = msgspec.json.decode(raw, type=_Tensor)
            start, end = tensor.data_offsets
            if end < start or not tensor.dtype:
                raise ValueError("a tensor has no type or no size")
            weights[_part_of(name, layers)][tensor.dtype[:16]] += end - start
    return {part: dict(sizes) for part, sizes in weights.items()}


def summed(files: Iterable[Weights]) -> Weights:
    total: dict[Part, Counter[str]] = defaultdict(Counter)
    for weights in files:
        for part, sizes in weights.items():
            total[part].update(sizes)
    return {part: dict(sizes) for part, sizes in total.items()}


def _part_of(name: str, layers: int | None) -> Part:
    layer = _LAYER.search(name)
    if _ENCODERS.search(name):
        return "encoders"
    if _PREDICTOR.search(name) or (layer and layers and int(layer[1]) >= layers):
        return "predictor"
    if "experts" in name or ".moe." in name:  # shared experts are not spread like the routed ones
        return "layers" if "shared" in name else "experts"
    return "layers" if layer or "layer" in name else "outer"
