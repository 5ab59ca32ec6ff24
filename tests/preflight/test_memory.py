import pytest

from gpufleet.preflight.checkpoint import Checkpoint, weights_in
from tests.preflight.world import (
    DEEPSEEK_V3,
    FP8,
    GIB,
    LLAMA_8B,
    LLAMA_70B,
    SMOLLM2,
    faults,
    only,
    safetensors,
)


def fit(hardware, model, *, tp=1, draft=None, env=None, **args):
    args = {name.replace("_", "-"): value for name, value in args.items()} | {"tensor-parallel-size": tp}
    return only("memory", hardware, model, args=args, draft=draft, env=env or {}).memory


def test_70b_at_full_length_is_refused_on_two_80_gb_gpus_and_fits_two_of_192():
    found = only("memory", "h100", LLAMA_70B, args={"tensor-parallel-size": 2, "max-model-len": 131072})
    assert (found.severity, found.memory.verdict, found.memory.smallest_tp) == ("error", "no", 4)
    assert "weights 65.7 GiB + KV cache 20.0 GiB for 131,072 tokens + margin 3.4 GiB" in found.reason
    assert fit("mi300x", LLAMA_70B, tp=2, max_model_len=131072).verdict == "fits"


def test_the_advised_context_is_the_longest_that_fits():
    longest = fit("h100", LLAMA_70B, tp=2).longest_context
    verdicts = [fit("h100", LLAMA_70B, tp=2, max_model_len=n).verdict for n in (longest, longest + 256)]
    assert verdicts == ["fits", "tight"]


def test_left_to_choose_its_length_vllm_needs_room_for_the_weights_only():
    assert [fit("h100", LLAMA_70B, tp=tp, max_model_len="auto").verdict for tp in (1, 2)] == ["no", "fits"]


@pytest.mark.parametrize(
    ("settings", "per_token"),
    [
        ({}, 327680),
        ({"tp": 8}, 40960),
        ({"tp": 16}, 40960),  # eight KV heads cannot be split further
        ({"tp": 2, "pipeline_parallel_size": 2}, 81920),
        ({"kv_cache_dtype": "fp8_e4m3"}, 163840),
        ({"kv_cache_dtype": "turboquant_k8v4"}, 122880),
        ({"dtype": "float32"}, 655360),
        ({"hf_overrides": {"num_hidden_layers": 8}}, 32768),
    ],
)
def test_the_cache_of_grouped_attention(settings, per_token):
    assert fit("mi300x", LLAMA_70B, max_model_len="1k", **settings).kv_cache_bytes == 1000 * per_token


def test_a_latent_cache_is_small_and_whole_on_every_rank():
    assert {fit("mi300x", DEEPSEEK_V3, tp=tp, max_model_len=1).kv_cache_bytes for tp in (1, 8)} == {
        61 * 576 * 2
    }


def test_sliding_and_linear_layers_cache_less():
    def cache(kind):
        config = LLAMA_8B | {"layer_types": [kind, "full_attention"] * 16, "sliding_window": 128}
        return fit("h100", {"text_config": config}, max_model_len=1024).kv_cache_bytes // (16 * 4096)

    assert [cache(kind) for kind in ("full_attention", "sliding_attention", "linear_attention")] == [
        2048,
        1152,
        1024,
    ]


def test_experts_are_spread_over_data_parallel_ranks_and_the_rest_is_copied():
    assert fit("mi300x", DEEPSEEK_V3, tp=8).weights_bytes == 78 * GIB
    assert fit("mi300x", DEEPSEEK_V3, data_parallel_size=8).weights_bytes == (76 + 16) * GIB
    assert fit("mi300x", DEEPSEEK_V3, tp=8, speculative_config={"method": "mtp"}).weights_bytes == 80 * GIB
    assert [fit(gpu, DEEPSEEK_V3, tp=8).verdict for gpu in ("h100", "h200")] == ["no", "fits"]


def test_weights_count_as_they_are_loaded():
    stored = Checkpoint(
        config=LLAMA_8B, weights={"layers": {"F32": 8 * GIB, "U8": GIB}, "outer": {"BF16": GIB}}
    )
    variants = [{}, {"dtype": "float32"}, {"quantization": "fp8"}, {"cpu_offload_gb": 2}]
    assert [fit("h100", stored, **each).weights_bytes / GIB for each in variants] == [6, 11, 4, 4]


def test_a_draft_models_weights_count_and_an_unknown_one_leaves_the_fit_unknown():
    settings = {"max_model_len": 2048, "speculative_config": {"model": "org/draft"}}
    draft = Checkpoint(config=LLAMA_8B, weights={"layers": {"BF16": 15 * GIB}})
    assert fit("h100", LLAMA_70B | FP8, max_model_len=2048).verdict == "fits"
    assert fit("h100", LLAMA_70B | FP8, draft=draft, **settings).verdict == "no"
    assert fit("h100", LLAMA_70B | FP8, **settings).verdict == "unknown"


@pytest.mark.parametrize(
    "odd", [{"mamba_d_state": 16}, {"compress_ratios": [4]}, {"num_key_value_heads": None}]
)
def test_attention_that_is_not_understood_never_causes_an_error(odd):
    assert fit("h100", LLAMA_70B | odd, tp=2).verdict == "tight"


def test_settings_in_other_files_and_unknown_models_block_nothing():
    assert fit("h100", LLAMA_70B, config="/etc/vllm.yaml").verdict == "unknown"
    assert fit("h100", None).verdict == fit("h100", {"model_type": "new"}).verdict == "unknown"
    assert faults("h100") == []


def test_a_fixed_cache_must_hold_one_request():
    assert [fit("h100", LLAMA_8B, kv_cache_memory_bytes=size).verdict for size in ("8G", "20G")] == [
        "no",
        "fits",
    ]
    assert fit("cpu", SMOLLM2, env={"VLLM_CPU_KVCACHE_SPACE": "1"}).kv_cache_tokens == GIB // 23040


def test_tensors_are_told_apart_by_name():
    header = safetensors(
        model__embed_tokens__weight=("BF16", 1),
        model__layers__0__self_attn__q_proj=("BF16", 2),
        model__layers__1__mlp__shared_experts__up=("BF16", 4),
        model__layers__1__mlp__experts__7__up=("U8", 8),
        model__layers__2__mlp__experts__7__up=("U8", 16),
        model__visual__blocks__0__mlp=("F32", 32),
    )
    assert weights_in(header[8:], layers=2) == {
        "outer": {"BF16": 1},
        "layers": {"BF16": 6},
        "experts": {"U8": 8},
        "predictor": {"U8": 16},
        "encoders": {"F32": 32},
    }
