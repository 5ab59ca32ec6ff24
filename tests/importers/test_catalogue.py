import json
from importlib import resources

import pytest

from gpufleet.plan.checks import checked_fleet

FOLDER = resources.files("gpufleet.manifests") / "recipes"
NAMES = sorted(file.name.removesuffix(".yaml") for file in FOLDER.iterdir())


@pytest.mark.parametrize("name", NAMES)
def test_init_writes_a_complete_recipe_that_validates(gpufleet, tmp_path, name):
    assert gpufleet("init", name)[0] == 0
    status, _, said = gpufleet("validate", f"{name}.yaml", "--offline")
    assert status == 0, said
    fleet = checked_fleet([f"{name}.yaml"])
    assert all([fleet.host_profiles, fleet.deployments, fleet.load_tests])
    assert "# Source: " in (tmp_path / f"{name}.yaml").read_text()


def test_the_recipes_can_share_a_folder():
    assert len(checked_fleet([str(FOLDER)]).deployments) == len(NAMES) == 6


def test_init_lists_the_catalogue_and_suggests_from_it(gpufleet, tmp_path):
    assert [line.split()[0] for line in gpufleet("init", "--list")[1].splitlines()[1:]] == [
        "quickstart",
        *NAMES,
    ]
    status, _, said = gpufleet("init", "minimax")
    assert (status, 'did you mean "minimax-m3"' in said, list(tmp_path.iterdir())) == (2, True, [])


def test_expert_parallelism_switches_aiter_off_for_mxfp8_only(gpufleet, tmp_path):
    text = gpufleet("init", "minimax-m3", "-f", "-")[1]
    (tmp_path / "f.yaml").write_text(
        text.replace("block-size:", "enable-expert-parallel: true\n    block-size:")
    )
    launches = json.loads(gpufleet("render", "f.yaml", "--hardware", "mi355x", "-o", "json")[1])
    aiter = {each["name"]: each["env"]["VLLM_ROCM_USE_AITER"] for each in launches}
    assert aiter == {"minimax-m3-mxfp4": "1", "minimax-m3-mxfp8": "0"}
