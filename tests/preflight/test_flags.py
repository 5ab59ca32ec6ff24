import pytest

from gpufleet.engine.catalogue import releases, releases_with
from gpufleet.engine.command import intended_argv, serving_argv
from gpufleet.preflight.knowledge import successors
from gpufleet.preflight.run import upgrade_advice
from tests.preflight.world import case_of, faults, findings, only


def test_every_minor_version_from_0_8_to_0_35_has_a_catalogue():
    assert {int(release.split(".")[1]) for release in releases()} == set(range(8, 36))


def test_a_removed_flag_is_to_be_removed_and_not_swapped_for_its_opposite():
    found = only("flag-removed", version="0.19", args={"disable-log-requests": True})
    assert (found.severity, found.fix) == ("error", "remove it")
    assert "enable-log-requests" not in found.text
    assert "is back in" in found.reason
    assert faults(version="0.35.0", args={"disable-log-requests": True}) == []


def test_a_flag_that_vllm_never_had_is_an_error_and_a_typo_gets_its_word():
    assert faults(args={"enable-metrics": True}) == ["error flag-unknown"]
    assert "did you mean --max-model-len?" in only("flag-unknown", args={"max-modle-len": 8}).fix
    assert "VLLM_ROCM_USE_AITER?" in only("variable-unknown", env={"VLLM_ROCM_USE_ATIER": "1"}).fix


def test_a_flag_from_the_future_names_the_release_to_move_to():
    found = only("flag-too-new", version="0.11.0", args={"shutdown-timeout": 5})
    assert (found.severity, found.fix) == ("error", "remove it, or move to vLLM 0.18.0")


@pytest.mark.parametrize(
    "args",
    [
        {"max-model-len": "auto", "max-num-batched-tokens": "32K", "gpu-memory-utilization": "0.90"},
        {"max-model-len": -1, "enable-prefix-caching": False, "disable-log-stats": False},
        {"served-model-name": ["a", "b"], "middleware": ["a.b", "c.d"], "allowed-origins": ["*"]},
        {"compilation-config": '{"mode": 3, "pass_config": {"fuse_attn_quant": true}}'},
        {"compilation-config.custom_ops+": "+rms_norm", "limit-mm-per-prompt.image": 0},
        {"kv-transfer-config": '{"kv_connector_extra_config": {"any": 80m}}'},
        {"attention-backend": "triton_attn", "hf-overrides": {"anything": 1}, "quantization": "None"},
        {"tool-call-parser": "mine", "tool-parser-plugin": "/p.py"},
    ],
)
def test_what_vllm_accepts_raises_nothing(args):
    assert faults(args=args) == []


@pytest.mark.parametrize(
    ("args", "fault", "words"),
    [
        ({"dtype": "bf16"}, "error flag-value", "float16"),
        ({"max-num-seqs": "many"}, "error flag-value", "a whole number"),
        ({"max-num-seqs": [1, 2]}, "error flag-value", "takes one value"),
        ({"max-num-seqs": True}, "error flag-value", "needs a value"),
        ({"max-num-seqs": False}, "error flag-value", "no --no- form"),
        ({"max-num-seqs.x": 1}, "error flag-value", "has no keys"),
        ({"enforce-eager": 1}, "error flag-value", "true or false"),
        ({"compilation-config": "{'mode': 3}"}, "error flag-value", "JSON"),
        ({"compilation-config": {"cudagraf_mode": 1}}, "error flag-unknown", "cudagraph_mode"),
        ({"compilation-config.level": 3}, "error flag-removed", "use mode in --compilation-config"),
        ({"speculative-config": {"num_tokens": 1}}, "warning flag-unknown", "num_tokens"),
        ({"quantization": "fp8_rocm"}, "warning flag-value", "no built-in"),
        ({"reasoning-parser": "deepseekr1"}, "warning flag-value", '"deepseek_r1"'),
        ({"tensor-parallel": 2}, "warning flag-abbreviated", "tensor-parallel-size"),
        ({"enable-auto-tool-choice": True}, "error tool-parser-missing", "tool-call-parser"),
    ],
)
def test_a_wrong_value_or_key_is_named(args, fault, words):
    assert faults(args=args) == [fault]
    assert words in findings(args=args)[0].text


def test_variables_only_warn_unless_vllm_would_fail_on_them():
    assert faults(env={"VLLM_USE_V1": "1", "NCCL_ANY": "x"}) == ["warning variable-removed"]
    strict = {"fail-on-environ-validation": True}
    assert faults(env={"VLLM_USE_V1": "1"}, args=strict) == ["error variable-removed"]
    assert only("variable-value", env={"VLLM_DISABLE_COMPILE_CACHE": "true"}).fix == "write 1 or 0"
    assert faults(env={"VLLM_ROCM_QUICK_REDUCE_QUANTIZATION": "INT5"}) == ["error variable-value"]


def test_between_two_catalogues_only_what_both_say_is_an_error():
    assert faults(version="0.17.0", args={"num-scheduler-steps": 8}) == ["error flag-removed"]
    found = only("flag-removed", version="0.17.0", args={"disable-log-requests": True})
    assert (found.severity, "0.16.0 differs" in found.reason) == ("warning", True)


@pytest.mark.parametrize("version", [None, "0.99.0", "0.6.1", "0.32.0rc2.dev7+g12ab"])
def test_an_unknown_or_unreleased_version_blocks_nothing(version):
    found = findings(
        version=version,
        args={"no-such": 1, "dtype": "x", "enable-auto-tool-choice": True},
        env={"VLLM_NO": "1"},
    )
    assert "error" not in {each.severity for each in found}
    assert any("unknown" in each.reason or "unreleased" in each.reason for each in found)


def test_a_finding_is_silenced_by_its_id_or_for_one_name():
    args = {"mine": 1, "yours": 1}
    assert faults(args=args, preflight={"ignore": ["flag-unknown"]}) == []
    assert only("flag-unknown", args=args, preflight={"ignore": ["flag-unknown:mine"]}).field == (
        "args",
        "yours",
    )
    assert "flag-unknown" in only("ignore-unknown", preflight={"ignore": ["flag-unkown"]}).fix


def test_upgrade_advice_names_only_what_the_move_breaks():
    args = {"swap-space": 4, "typo": 1, "max-model-len": 8, "task": "embed"}
    advice = upgrade_advice(*case_of(version="0.11.0", args=args, env={"VLLM_USE_V1": "1"}), "0.35.0")
    assert {each.field[1]: each.fix for each in advice} == {
        "swap-space": "remove it",
        "task": "use --runner and --convert instead",
        "VLLM_USE_V1": "remove it",
    }


@pytest.mark.parametrize(("version", "words"), [("0.8.0", []), ("0.32.0", ["--no-trust-remote-code"])])
def test_false_is_spelled_as_the_version_wants_it(version, words):
    _, case = case_of(version=version, args={"trust-remote-code": False})
    assert intended_argv(case.launch)[3:] == words


@pytest.mark.parametrize("release", releases())
def test_each_flag_that_gpufleet_adds_is_in_that_release(release):
    _, case = case_of(version=release)
    argv = serving_argv(case.launch, listen="::", port=1, drain_seconds=1, commit="abc")
    added = {word[2:] for word in argv if word.startswith("--")}
    assert all(release in releases_with("flags", flag) for flag in added)
    assert ("shutdown-timeout" in added) == (release in releases_with("flags", "shutdown-timeout"))


def test_each_successor_replaces_something_real_with_something_real():
    def having(name):
        return releases_with("variables" if name.startswith("VLLM_") else "flags", name)

    names = [name for old, new in successors().items() for name in (old, *new)]
    assert [name for name in names if not having(name)] == []
    assert [old for old in successors() if releases()[-1] in having(old)] == []
