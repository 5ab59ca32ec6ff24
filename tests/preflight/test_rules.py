from pathlib import Path

import pytest

from gpufleet.hardware.table import all_hardware
from gpufleet.preflight.checkpoint import Checkpoint
from gpufleet.preflight.knowledge import rules
from gpufleet.preflight.run import finding_ids
from gpufleet.preflight.traits import launch_traits, load_traits
from tests.preflight.world import DEEPSEEK_V3, FP8, KIMI_K2, LLAMA_8B, SMOLLM2, case_of, faults, only

AITER = {"VLLM_ROCM_USE_AITER": "1"}
TP8 = {"tensor-parallel-size": 8}
ON_V340 = {"dtype": "float16", "max-model-len": 2048}


@pytest.mark.parametrize("known", [DEEPSEEK_V3, None])
def test_deepseek_with_aiter_on_0_15_needs_fp4bmm_off_on_gfx942_only(known):
    spec = {"model": "deepseek-ai/DeepSeek-V3", "version": "0.15", "args": TP8, "env": AITER}
    assert "VLLM_ROCM_USE_AITER_FP4BMM=0" in only("aiter-fp4-kernel", "mi300x", known, **spec).fix
    assert faults("mi355x", known, **spec) == []
    assert faults("mi300x", known, **spec | {"version": "0.17.1"}) == []
    assert faults("mi300x", known, **spec | {"env": AITER | {"VLLM_ROCM_USE_AITER_FP4BMM": "0"}}) == []


def test_aiter_mla_on_0_16_refuses_eight_heads_a_gpu_and_tp4_is_advised():
    spec = {"version": "0.16.0", "args": TP8, "env": AITER}
    found = only("aiter-mla-heads", "mi355x", KIMI_K2, **spec)
    assert (found.severity, found.fix.startswith("set tensor-parallel-size: 4,")) == ("error", True)
    for change in (
        {"version": "0.18.0"},
        {"version": None},
        {"args": {"tensor-parallel-size": 4}},
        {"args": TP8 | {"attention-backend": "TRITON_MLA"}},
        {"env": AITER | {"VLLM_ROCM_USE_AITER_MLA": "0"}},
    ):
        assert faults("mi355x", KIMI_K2, **spec | change) == []
    assert faults("mi355x", KIMI_K2, **spec | {"version": "0.16.0rc1"}) == ["warning aiter-mla-heads"]


def test_dropping_a_recipes_aiter_setting_warns_and_turning_it_off_does_not():
    dropped = [{"when": {"vendor": "amd"}, "env": {"VLLM_ROCM_USE_AITER": None}}]
    assert faults("mi300x", env=AITER, overrides=dropped) == ["warning aiter-off"]
    assert faults("mi300x", env={"VLLM_ROCM_USE_AITER": "0"}) == faults("h100") == []
    assert faults("mi250", env=AITER) == ["warning aiter-unsupported"]


def test_aiter_with_expert_parallelism_warns_by_model_precision_and_build():
    def found(model, version):
        return faults(
            "mi355x", model=model, version=version, args={"enable-expert-parallel": True}, env=AITER
        )

    assert (
        found("org/MiniMax-M3-MXFP8", "0.25.1")
        == found("org/Big-INT4", "0.27.1")
        == ["warning aiter-expert-mask"]
    )
    assert found("org/MiniMax-M3-MXFP8", "0.27.1") == found("org/MiniMax-M3-MXFP4", "0.25.1") == []


@pytest.mark.parametrize(
    ("hardware", "config", "spec", "expected"),
    [
        ("a100", LLAMA_8B | FP8, {}, ["warning emulated-fp8"]),
        ("a100", LLAMA_8B, {"args": {"quantization": "fp8"}}, ["warning emulated-fp8"]),
        ("h100", LLAMA_8B | FP8, {}, []),
        ("h100", None, {"model": "org/Big-NVFP4"}, ["warning emulated-fp4"]),
        ("b200", None, {"model": "org/Big-NVFP4"}, []),
        (
            "mi300x",
            LLAMA_8B | {"quantization_config": {"quant_method": "mxfp4"}},
            {"env": AITER},
            ["warning emulated-fp4"],
        ),
        ("v340", SMOLLM2, {}, ["warning emulated-bf16"]),
        ("v340", SMOLLM2, {"args": ON_V340}, []),
        ("v340", SMOLLM2, {"args": ON_V340 | {"pipeline-parallel-size": 2}}, ["warning pipeline-async"]),
        ("v340", SMOLLM2, {"args": ON_V340 | {"pipeline-parallel-size": 2, "async-scheduling": False}}, []),
        (None, SMOLLM2, {"args": {"tensor-parallel-size": 2}}, ["error heads"]),
        (
            None,
            LLAMA_8B | {"num_attention_heads": 40, "num_key_value_heads": 10},
            {"args": TP8},
            ["warning heads"],
        ),
        (None, SMOLLM2, {"args": {"max-model-len": "16k"}}, ["warning context-too-long"]),
        (None, SMOLLM2 | {"rope_scaling": {"rope_type": "yarn"}}, {"args": {"max-model-len": "16k"}}, []),
    ],
)
def test_rules_of_hardware_and_models(hardware, config, spec, expected):
    assert faults(hardware, config, **spec) == expected


def test_graphs_must_be_captured_for_the_batch_that_a_test_makes():
    args, test = {"compilation-config": {"cudagraph_capture_sizes": [1, 8]}}, {"concurrency": (1, 8, 32)}
    assert only("graphs-too-small", args=args, test=test).fix == "add capture sizes up to 32"
    assert faults(args=args | {"max-num-seqs": 8}, test=test) == faults(test=test) == []


def test_a_load_test_must_fit_the_context_and_a_gates_must_for_certain():
    args, test = {"max-model-len": 2048}, {"input_len": 1024, "output_len": 1024}
    assert faults(args=args, test=test, gate=True) == []
    assert faults(args=args, test=test | {"range_ratio": 0.1}, gate=True) == ["warning load-test-too-long"]
    assert faults(args=args, test=test | {"prefix_len": 1}) == ["warning load-test-too-long"]
    assert faults(args=args, test=test | {"prefix_len": 1}, gate=True) == ["error load-test-too-long"]


def test_every_rule_asks_for_things_that_exist_and_every_id_is_documented():
    _, case = case_of(test={"input_len": 1})
    traits = {*launch_traits(case), *load_traits(case, case.load_tests[0])[0]}
    assert {trait for rule in rules() for trait in rule.when.traits} == traits
    assert {arch for rule in rules() for arch in rule.when.arch} <= {each.arch for each in all_hardware()}
    manual = (Path(__file__).parents[2] / "docs/preflight.md").read_text()
    assert [name for name in finding_ids() if f"`{name}`" not in manual] == []


def test_a_memory_share_written_as_a_percentage_is_an_error():
    assert faults(args={"gpu-memory-utilization": 90}) == ["error memory-share"]
    assert faults(args={"gpu-memory-utilization": 1}) == []


@pytest.mark.parametrize("name", ["my-flag", "--my-flag", "my_flag", " my-flag"])
def test_a_flag_is_silenced_by_any_spelling_that_args_take(name):
    spec = {"args": {"my-flag": 1, "other-flag": 1}, "preflight": {"ignore": [f"flag-unknown:{name}"]}}
    assert only("flag-unknown", **spec).field == ("args", "other-flag")


def test_a_fit_says_what_it_assumed_of_weights_and_context():
    unread = Checkpoint(config=LLAMA_8B, note="its files cannot be read")
    reason = only("memory", "h100", unread, args={"max-model-len": "auto"}).reason
    assert "reckoned from the config (its files cannot be read)" in reason
    assert "vLLM will choose a context of about 131,072" in reason
