"""Reads a model's attention from its config.json, whose every value is distrusted."""

import re
from collections.abc import Mapping
from typing import Any

from gpufleet.model.base import Value
from gpufleet.preflight.checkpoint import Weights

Config = Mapping[str, Any]

_NESTED = ("thinker_config", "text_config", "llm_config", "language_config")
_LENGTHS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "max_sequence_length")
_CACHELESS = ("linear_attention", "mamba", "conv", "recurrent")
# A key like these means that some layers cache less than the plain reckoning says.
_EXOTIC = re.compile(
    r"mamba|ssm|linear_|hybrid|swa|sliding|window|chunk|compress|kv_shared|shared_kv|block_configs|"
    r"layers?_(?:block_)?types?|attn_(?:type|layer)|attention_type|layer_group|global_|multi_query|"
    r"cross_attention|is_encoder_decoder|cla_|k_eq_v|per_layer"
)
_UNSTATED_PERIODS = {"gemma2": 2, "gemma3_text": 6}  # one layer in so many caches every token
_PLAIN_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")


class Shape(Value, frozen=True, kw_only=True):
    heads: int
    kv_heads: int
    head_size: int  # elements that one KV head caches for a token, key and value together
    latent_size: int | None  # the same for multi-head latent attention, which every rank caches whole
    full_layers: int
    window_layers: int
    window: int
    context: int | None
    is_certain: bool  # whether a request needs at least what this says


def text_config(config: Config) -> Config:
    for key in _NESTED:
        if isinstance(config.get(key), dict):
            config = config[key]
    return config


def count(config: Config, *keys: str) -> int | None:
    """The first of these that is a plausible positive whole number."""
    values = (config.get(key) for key in keys)
    return next((value for value in values if type(value) is int and 0 < value < 2**31), None)


def layer_count(config: Config) -> int | None:
    return count(text_config(config), "num_hidden_layers", "n_layer", "num_layers", "n_layers")


def quantization(config: Config) -> Config:
    found = config.get("quantization_config") or text_config(config).get("quantization_config")
    return found if isinstance(found, dict) else {}


def shape_of(config: Config) -> Shape | None:
    text, layers = text_config(config), layer_count(config)
    heads, hidden = count(text, "num_attention_heads", "n_head"), count(text, "hidden_size", "n_embd")
    key_size = count(text, "head_dim") or (hidden // heads if heads and hidden else None)
    if not (heads and layers and key_size):
        return None
    kv_heads = count(text, "num_key_value_heads", "num_kv_heads", "multi_query_group_num")
    rank = count(text, "kv_lora_rank")
    full, windowed, understood = _attention_layers(text, layers)
    exotic = [key for key, value in text.items() if value and _EXOTIC.search(key) and key not in understood]
    generates = re.search("CausalLM|ConditionalGeneration|LMHead", str(config.get("architectures", "LMHead")))
    return Shape(
        heads=heads,
        kv_heads=kv_heads or heads,
        head_size=key_size + (count(text, "v_head_dim") or key_size),
        latent_size=rank and rank + (count(text, "qk_rope_head_dim") or 0),
        full_layers=full,
        window_layers=windowed,
        window=count(text, "sliding_window") or 0,
        context=_context(text),
        is_certain=bool((kv_heads or rank) and generates and not exotic),
    )


def _attention_layers(text: Config, layers: int) -> tuple[int, int, set[str]]:
    """How many layers cache every token and how many a window, and the keys that this accounts for."""
    understood = {"sliding_window", "use_sliding_window", "max_window_layers"}
    kinds, pattern = text.get("layer_types"), text.get("hybrid_override_pattern")
    has_window = bool(count(text, "sliding_window")) and text.get("use_sliding_window") is not False
    if isinstance(kinds, list) and len(kinds) == layers:
        windowed = kinds.count("sliding_attention") if has_window else 0
        cacheless = sum(kind in _CACHELESS for kind in kinds)
        if windowed + cacheless + kinds.count("full_attention") == layers:
            understood |= {"layer_types", *(key for key in text if key.startswith("linear_"))}
        return layers - windowed - cacheless, windowed, understood
    if isinstance(pattern, str):
        return pattern.count("*"), 0, understood
    if interval := count(text, "full_attention_interval"):
        return layers // interval, 0, understood
    if has_window:
        period = count(text, "sliding_window_pattern") or _UNSTATED_PERIODS.get(str(text.get("model_type")))
        full = layers // period if period else 0
        return full, layers - full, understood | {"sliding_window_pattern"}
    return layers, 0, understood


def _context(text: Config) -> int | None:
    """The length that vLLM serves when it is given none, or less where rope scaling may stretch it."""
    lengths = [count(text, key) for key in (*_LENGTHS, "original_max_position_embeddings")]
    return count(text, "model_max_length") or min(filter(None, lengths), default=None)


def weights_by_reckoning(config: Config) -> Weights | None:
    """For plain dense models whose files do not tell."""
    sizes = [count(config, key) or 0 for key in ("hidden_size", "intermediate_size", "vocab_size")]
    shape, layers, method = shape_of(config), layer_count(config), quantization(config).get("quant_method")
    if config.get("model_type") not in _PLAIN_FAMILIES or not (shape and layers and all(sizes)):
        return None
    if quantization(config) and method not in ("fp8", "fbgemm_fp8"):
        return None
    hidden, inner, vocabulary = sizes
    matrices = layers * hidden * ((shape.heads + shape.kv_heads) * shape.head_size + 3 * inner)
    outer = vocabulary * hidden * (1 if config.get("tie_word_embeddings") else 2)
    return {
        "layers": {"F8_E4M3": matrices} if method else {"BF16": 2 * matrices},
        "outer": {"BF16": 2 * outer},
    }
