import re
from importlib import resources

import pytest

from gpufleet.rollout.preflight import Candidate, inspect
from tests.preflight import corpus

MANIFESTS = resources.files("gpufleet.manifests")


@pytest.mark.skipif(not corpus.DATA.is_dir(), reason=corpus.ABSENT)
def test_other_peoples_recipes_raise_no_error(home, tmp_path):
    candidates = [
        Candidate(profile, launch, hardware) for hardware, profile, launch in corpus.launches(tmp_path)
    ]
    assert len(candidates) > 800
    assert [each.text for each in inspect(candidates, offline=True) if each.severity == "error"] == []


@pytest.mark.parametrize("file", sorted(MANIFESTS.glob("recipes/*.yaml")), ids=lambda file: file.stem)
def test_a_shipped_recipe_raises_no_error(gpufleet, file):
    gpufleet.file = file
    assert gpufleet("validate", "-o", "json")["problems"] == []


def test_the_published_405b_recipe_pinned_to_0_35_names_each_removed_flag(gpufleet):
    text = (MANIFESTS / "recipes/llama-405b-mxfp4-2025.yaml").read_text()
    gpufleet.file.write_text(text)
    advice = gpufleet("validate", "--upgrade-to", "0.35.0", "-o", "json", code=2)["findings"]
    gpufleet.file.write_text(re.sub('version: ".*"', 'version: "0.35.0"', text))
    pinned = gpufleet("validate", "-o", "json", code=2)["findings"]
    for found in (advice, pinned):
        assert {(each["id"], each["field"][-1]) for each in found if each["severity"] == "error"} == {
            ("flag-removed", name)
            for name in (
                "swap-space",
                "max-seq-len-to-capture",
                "enable_attn_fusion",
                "enable_noop",
                "enable_fusion",
            )
        }
    assert {"VLLM_USE_V1", "VLLM_ROCM_USE_AITER_FP4_ASM_GEMM"} <= {each["field"][-1] for each in pinned}
