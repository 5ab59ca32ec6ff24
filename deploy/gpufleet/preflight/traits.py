"""The facts about a launch that rules.yaml can ask for, by name."""

import re
from collections.abc import Iterator
from typing import Any

from gpufleet.engine.command import as_text
from gpufleet.preflight.case import Case
from gpufleet.preflight.shape import count, quantization, text_config
from gpufleet.preflight.values import is_on, json_flag, number_in, size_of
from gpufleet.spec.loadtest import LoadTest

_ASYNC_BY_DEFAULT = (0, 14, 0)
_LATENT_BY_NAME = re.compile(r"deepseek-(?:v[23]|r1)(?!.*(?:distill|qwen))|kimi-k2")
_FORMATS = {
    "nvfp4": r"nvfp4|modelopt_fp4",
    "mxfp4": r"mxfp4|gpt-oss|'dtype': 'fp4'",
    "mxfp8": r"mxfp8",
    "fp8": r"fp8|float-quantized",
    "int4": r"int4|awq|gptq|'pack-quantized",
}
_DEFAULT_OUTPUT = 128


def launch_traits(case: Case) -> dict[str, bool]:
    args, env, text = case.args, case.launch.env, text_config(case.config)
    name = case.launch.model.lower()
    aiter = is_on(env, "VLLM_ROCM_USE_AITER")
    # Without its config, a model's name has to do. Rules then only warn.
    is_latent = bool(case.shape.latent_size if case.shape else _LATENT_BY_NAME.search(name))
    is_latent = is_latent and not is_on(env, "VLLM_MLA_DISABLE")
    dtype = args.get("dtype", "auto")
    is_async = case.version is None or case.version.number >= _ASYNC_BY_DEFAULT
    return {
        "aiter": aiter,
        "aiter-unset": "VLLM_ROCM_USE_AITER" not in env,
        "aiter-mla": is_latent and not text.get("index_topk") and _backend(case, aiter) == "ROCM_AITER_MLA",
        "aiter-moe": aiter and is_on(env, "VLLM_ROCM_USE_AITER_MOE", True),
        "aiter-fp4bmm": aiter and is_on(env, "VLLM_ROCM_USE_AITER_FP4BMM", True),
        "aiter-fp4-asm-gemm": aiter and is_on(env, "VLLM_ROCM_USE_AITER_FP4_ASM_GEMM"),
        "mla": is_latent,
        "minimax-m3": bool(re.search(r"minimax[-_]m3", f"{name} {case.config.get('model_type')}")),
        "bf16": "bfloat16" in ([text.get("dtype"), text.get("torch_dtype")] if dtype == "auto" else [dtype]),
        "expert-parallel": args.get("enable-expert-parallel") is True,
        "pipeline-parallel": case.size("pipeline") > 1,
        "async-scheduling": args.get("async-scheduling", is_async) is True,
        "tools-without-parser": args.get("enable-auto-tool-choice") is True
        and "tool-call-parser" not in args,
        "share-above-one": (number_in(args.get("gpu-memory-utilization")) or 0) > 1,
        "beyond-context": _is_beyond_context(case),
        **_formats(case),
    }


def _backend(case: Case, aiter: bool) -> str:
    env = case.launch.env
    chosen = (
        case.args.get("attention-backend")
        or json_flag(case.args, "attention-config").get("backend")
        or env.get("VLLM_ATTENTION_BACKEND")
    )
    by_default = aiter and is_on(env, "VLLM_ROCM_USE_AITER_MLA", True)
    return as_text(chosen).upper() if chosen else "ROCM_AITER_MLA" if by_default else ""


def _formats(case: Case) -> dict[str, bool]:
    """The one that the weights are in. A 4-bit checkpoint often has 8-bit scales, so the first counts."""
    settings = {key: value for key, value in quantization(case.config).items() if "kv_cache" not in key}
    described = f"{settings or case.launch.model.rpartition('/')[2]} {case.args.get('quantization')}".lower()
    found = next((name for name, pattern in _FORMATS.items() if re.search(pattern, described)), None)
    return {name: name == found for name in _FORMATS} | {"fp8": found in ("fp8", "mxfp8")}


def _is_beyond_context(case: Case) -> bool:
    text = text_config(case.config)
    rope = text.get("rope_scaling") or text.get("rope_parameters") or {}
    is_stretched = not isinstance(rope, dict) or rope.get("rope_type", rope.get("type", "default")) not in (
        "default",
        "llama3",
    )
    is_allowed = is_on(case.launch.env, "VLLM_ALLOW_LONG_MAX_MODEL_LEN") or "rope-scaling" in case.args
    limit = count(text, "model_max_length", "max_position_embeddings")
    return bool(limit and (case.context or 0) > limit and not is_stretched and not is_allowed)


def load_traits(case: Case, test: LoadTest) -> tuple[dict[str, bool], dict[str, Any]]:
    """With the figures that the rules' messages quote."""
    varying = test.input_len + (test.output_len or _DEFAULT_OUTPUT)
    tokens = test.prefix_len + int(varying * (1 + test.range_ratio)) if test.dataset == "random" else 0
    is_too_long = case.context is not None and tokens > case.context
    is_hopeless = is_too_long and test.prefix_len + varying > (
        size_of(case.args.get("max-model-len")) or tokens
    )
    streams = max(level or 0 for level in test.levels)
    batch = min(streams, size_of(case.args.get("max-num-seqs")) or streams)
    captured = None if case.args.get("enforce-eager") is True else min(_capture_limits(case), default=None)
    blocks = is_hopeless and test.name == case.gating_test
    traits = {
        "test-too-long": is_too_long and not blocks,
        "gate-too-long": blocks,
        "graphs-too-small": captured is not None and captured < batch,
    }
    return traits, {"test": test.name, "tokens": tokens, "batch": batch, "captured": captured}


def _capture_limits(case: Case) -> Iterator[int]:
    compilation = json_flag(case.args, "compilation-config")
    given = [
        *(compilation.get(key) for key in ("cudagraph_capture_sizes", "max_cudagraph_capture_size")),
        *map(case.args.get, ("cudagraph-capture-sizes", "max-cudagraph-capture-size", "cuda-graph-sizes")),
    ]
    for sizes in given:
        if largest := max(
            size_of(size) or 0 for size in (sizes if isinstance(sizes, list) and sizes else [sizes])
        ):
            yield largest
