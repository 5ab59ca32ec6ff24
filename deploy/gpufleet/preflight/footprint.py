"""How many bytes of one device a launch's weights and KV cache take."""

import re
from typing import NamedTuple

from gpufleet.engine.command import as_text
from gpufleet.preflight.case import Case
from gpufleet.preflight.checkpoint import Checkpoint, Part, Weights
from gpufleet.preflight.shape import Shape, quantization, shape_of, weights_by_reckoning
from gpufleet.preflight.values import is_on, json_flag, number_in, size_of

GIB = 2**30
_FLOAT_BYTES = {"F64": 8, "F32": 4, "F16": 2, "BF16": 2}
# A checkpoint can hold tensors that are never loaded, such as a tied head.
_SURELY_LOADED = 0.97
_EIGHT_BITS = re.compile("fp8|int8")


class Need(NamedTuple):
    """An error rests on `least` alone, and advice on `likely`."""

    least: float
    likely: float


def weights_need(case: Case, tp: int) -> Need | None:
    own = _weights_of(case.model) if isinstance(case.model, Checkpoint) else None
    if own is None:
        return None
    size = {part: _loaded_bytes(case, part, by_type) for part, by_type in own.items()}
    ranks = tp * case.size("pipeline")
    # Experts are spread over the data-parallel ranks too, with or without --enable-expert-parallel.
    spread = ranks * case.size("data") * case.size("prefill-context")
    sure = (size.get("layers", 0) + size.get("outer", 0)) / ranks + size.get("experts", 0) / spread
    optional = _optional_bytes(case, size, tp)
    offloaded = (number_in(case.args.get("cpu-offload-gb")) or 0) * GIB
    moves_more = any(name.startswith(("offload-", "quantization-config")) for name in case.args)
    least = (
        0 if moves_more else max(0, (sure + _draft_bytes(case, tp, "layers")) * _SURELY_LOADED - offloaded)
    )
    return Need(least, max(0, sure + optional + _draft_bytes(case, tp) - offloaded))


def _weights_of(model: Checkpoint) -> Weights | None:
    return model.weights or weights_by_reckoning(model.config)


def _optional_bytes(case: Case, size: dict[Part, float], tp: int) -> float:
    encoders = 0 if case.args.get("language-model-only") is True else size.get("encoders", 0)
    predicts = "mtp" in str(json_flag(case.args, "speculative-config").get("method"))
    copies = tp if case.args.get("mm-encoder-tp-mode") == "data" else 1
    return (encoders * copies + size.get("predictor", 0) * predicts) / tp


def _draft_bytes(case: Case, tp: int, only: Part | None = None) -> float:
    weights = _weights_of(case.draft) if isinstance(case.draft, Checkpoint) else None
    ranks = size_of(json_flag(case.args, "speculative-config").get("draft_tensor_parallel_size")) or tp
    parts = (by_type for part, by_type in (weights or {}).items() if only in (None, part))
    return sum(_cast_bytes(by_type, _float_width(case)) for by_type in parts) / ranks


def _loaded_bytes(case: Case, part: Part, by_type: dict[str, int]) -> float:
    method = case.args.get("quantization")
    is_quantised_on_load = method not in (None, "None") and not quantization(case.config)
    if is_quantised_on_load and part in ("layers", "experts", "predictor"):
        return _cast_bytes(by_type, 1 if _EIGHT_BITS.search(as_text(method)) else 0.5)
    return _cast_bytes(by_type, _float_width(case))


def _cast_bytes(by_type: dict[str, int], width: float) -> float:
    """Floats take the served width, and what is already quantised stays as it is."""
    return sum(size * width / _FLOAT_BYTES.get(kind, width) for kind, size in by_type.items())


def _float_width(case: Case) -> int:
    return 4 if case.args.get("dtype") in ("float", "float32") else 2


def cache_need(case: Case, shape: Shape, tp: int, tokens: int) -> Need:
    """For one request of this length."""
    width = _cache_width(case)
    own = _cache_elements(case, shape, tp, tokens) * (width or _float_width(case))
    draft = shape_of(case.draft.config) if isinstance(case.draft, Checkpoint) else None
    drafted = _cache_elements(case, draft, tp, tokens) * (width or _float_width(case)) if draft else 0
    if width is None or not shape.is_certain or "num-gpu-blocks-override" in case.args:
        return Need(0, own + drafted)
    return Need(own / 2 if _may_choose_fp8_cache(case) else own, own + drafted)


def _cache_elements(case: Case, shape: Shape, tp: int, tokens: int) -> float:
    if shape.latent_size and not is_on(case.launch.env, "VLLM_MLA_DISABLE"):
        per_layer = shape.latent_size
    else:
        per_layer = max(1, shape.kv_heads // tp) * shape.head_size  # with too few heads, each is copied
    cached = shape.full_layers * tokens + shape.window_layers * min(tokens, shape.window)
    sharers = case.size("pipeline") * case.size("decode-context") * case.size("prefill-context")
    return per_layer * cached / sharers


def _cache_width(case: Case) -> float | None:
    """Bytes of one element, without scales."""
    kind = as_text(case.args.get("kv-cache-dtype", "auto"))
    if kind == "auto":
        return _float_width(case)
    if bits := re.search(r"k([1-8])v([1-8])", kind):
        return (int(bits[1]) + int(bits[2])) / 16
    bits = re.search(r"(?:fp|int|float)(4|8|16)|([1-8])bit", kind)
    return int(bits[1] or bits[2]) / 8 if bits else None


def _may_choose_fp8_cache(case: Case) -> bool:
    """With `auto`, a quantised checkpoint can ask for it, even from a file other than config.json."""
    if case.args.get("kv-cache-dtype", "auto") != "auto" or not isinstance(case.model, Checkpoint):
        return False
    if settings := quantization(case.config):
        asks = any(value and "kv_cache" in key for key, value in settings.items())
        return asks or "modelopt" in str(settings.get("quant_method"))
    return any(kind.startswith("F8") for sizes in (case.model.weights or {}).values() for kind in sizes)
