import json

import pytest

from gpufleet.hardware.table import by_name
from gpufleet.model.errors import InputError
from gpufleet.plan.sweep import expand
from tests.importers import samples
from tests.importers.launches import launches, meaning


def flags(fleet, name, gpu):
    return meaning(launches(fleet.profiles, gpu)[name]["argv"])[1]


def test_a_recipe_gives_a_profile_for_each_variant_with_later_layers_winning(imported):
    fleet, notes = imported(samples.RECIPE)
    assert list(fleet.profiles) == ["owl-70b", "owl-70b-fp8", "owl-70b-fp4"]
    launch = launches(fleet.profiles, "mi300x")["owl-70b-fp8"]
    assert meaning(launch["argv"]) == (
        "acme/Owl-70B-FP8",
        {
            "--block-size": ["1"],
            "--max-model-len": ["auto"],
            "--tensor-parallel-size": ["8"],
            "--tool-call-parser": ["amd"],
            "--speculative-config": [{"method": "eagle"}],
        },
    )
    assert (launch["env"], launch["image"]) == ({"LAYER": "amd", "ONLY": "mi300x"}, "acme/rocm:1")
    assert launches(fleet.profiles, "mi355x")["owl-70b"]["env"] == {"LAYER": "amd"}
    assert fleet.sources["ModelProfile"]["owl-70b-fp8"]["metadata"]["annotations"] == {
        "gpufleet/variant": "fp8",
        "gpufleet/min-vllm-version": "0.11.0",
    }
    assert notes.count("corrected:") == 2
    assert all(word in notes for word in ("xpu", "presets", "pip install owl", "draft=eagle|mtp"))


@pytest.mark.parametrize(
    ("gpu", "sizes"),
    [("h100", [8, 2]), ("h200", [8, 4]), ("b200", [1, 4, 1]), ("mi300x", [1, 8]), ("mi325x", [])],
)
def test_a_recipe_decides_where_each_variant_runs_and_on_how_many_gpus(imported, gpu, sizes):
    found = launches(imported(samples.RECIPE)[0].profiles, gpu).values()
    assert [each["gpus"] for each in found] == sizes
    assert gpu.startswith("mi") or {each["image"] for each in found} == {"acme/vllm:cu130"}


def test_a_strategy_replaces_the_family_settings_and_leaves_out_gpus_that_lack_it(imported):
    fleet, _ = imported(samples.RECIPE, variants=("default",), strategy="dep")
    found = flags(fleet, "owl-70b", "mi300x")
    assert [found[name] for name in ("--data-parallel-size", "--all2all-backend", "--block-size")] == [
        ["8"],
        ["mori"],
        ["16"],
    ]
    assert fleet.profiles["owl-70b"].requires.gpu == ("b200", "mi300x", "mi355x")


def test_features_are_switched_and_a_mode_falls_back_where_it_is_unsupported(imported):
    fleet, notes = imported(samples.RECIPE, features=("draft=eagle", "tools=off"))
    assert flags(fleet, "owl-70b", "b200")["--speculative-config"] == [{"method": "eagle"}]
    assert flags(fleet, "owl-70b", "h200")["--speculative-config"] == [{"method": "mtp"}]
    assert "--tool-call-parser" not in flags(fleet, "owl-70b", "h200")
    assert "uses draft=mtp" in notes


@pytest.mark.parametrize(
    ("text", "choices", "message"),
    [
        (samples.RECIPE.replace("[text]", "[omni]"), {}, "omni recipe"),
        (samples.RECIPE, {"strategy": "multi_node_tp"}, "multi-node.*use single_node_tp"),
        (
            samples.RECIPE.replace("single_node", "multi_node_x"),
            {},
            "every strategy of this recipe is multi-node",
        ),
        (samples.RECIPE, {"strategy": "tep"}, "has no single_node_tep"),
        (samples.RECIPE, {"variants": ("fp9",)}, 'no "fp9"; did you mean'),
        (samples.RECIPE, {"features": ("draft=egle",)}, 'did you mean "eagle"'),
        (
            samples.RECIPE.replace("[draft]", "draft"),
            {},
            r"source:\d+: .*expected `array`.* at opt_in_features",
        ),
        (samples.RECIPE.replace("[draft]", "[draft"), {}, r"source:\d+: not valid YAML"),
        (samples.PUBLISHED.replace('"single_node"', '"multi_node"'), {}, "mi300x is multi-node"),
        (samples.PUBLISHED, {"variants": ("fp8",)}, "holds one command"),
        (samples.PUBLISHED[:-9], {}, "not valid JSON"),
        (samples.MAD, {"strategy": "tp"}, "MAD config, to which --strategy does not apply"),
        (samples.MAD, {"model": "acme/Nobody"}, "--model matches no entry"),
        (samples.MAD.replace("4  8", "4,8"), {}, "source:4: tp: must be whole numbers"),
        ("- {model: acme/Owl, env: {A: 1}}", {}, "overlay, not a run list"),
        (samples.INFERENCEX.replace("conc-end: 48", "conc-list: [1]"), {}, "either conc-list"),
        (samples.INFERENCEX.replace("framework: vllm", "framework: atom"), {}, "no single-node vLLM entry"),
        ("max-model-len: 8", {}, "give it with --model"),
        ("apiVersion: v1\nkind: Pod\n", {}, "not in a format"),
        ("", {}, "found no `vllm serve` command"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_what_cannot_be_imported_is_refused_with_its_cause(imported, text, choices, message):
    with pytest.raises(InputError, match=message):
        imported(text, **choices)


@pytest.mark.parametrize(
    "wrap", [lambda page: page, lambda page: {"hf_id": "x", "recommended_command": page}]
)
def test_a_published_command_is_for_its_own_gpu_only(imported, wrap):
    fleet, _ = imported(json.dumps(wrap(json.loads(samples.PUBLISHED))))
    (launch,) = launches(fleet.profiles, "mi300x").values()
    assert (launch["gpus"], launch["env"], launch["image"]) == (8, {"A": "1"}, "acme/rocm:1")
    assert launches(fleet.profiles, "mi355x") == {}


def test_a_mad_override_replaces_whole_maps_and_decides_which_servers_exist(imported):
    fleet, notes = imported(samples.MAD)
    old, new = launches(fleet.profiles, "mi300x"), launches(fleet.profiles, "mi355x")
    assert list(old) == ["owl-tp8", "lark-tp8", "wren-tp1"]
    assert new.keys() - old.keys() == {"owl-tp4", "lark-tp4"}
    assert (old["owl-tp8"]["env"], new["owl-tp4"]["env"]) == ({"C": "2"}, {"A": "1", "B": "True"})
    found = flags(fleet, "owl-tp8", "mi300x")
    assert (found["--enable-prefix-caching"], found["--compilation-config.use_inductor"]) == ([], ["false"])
    assert "--enforce-eager" not in found
    assert flags(fleet, "wren-tp1", "mi300x")["--compilation-config"] == [{"mode": 3}]
    assert "line 22 is left out where it has no tp" in notes


@pytest.mark.parametrize(("gpu", "levels"), [("mi300x", [4]), ("mi355x", [1, 8])])
def test_mad_runs_follow_the_architecture(imported, gpu, levels):
    fleet, _ = imported(samples.MAD)
    runs = {}
    for sweep in fleet.sweeps.values():
        for each in expand(sweep, fleet, by_name(gpu)).configurations:
            runs.setdefault(each.profile.name, []).extend(run.workload for run in each.runs)
    *serving, accuracy = runs["owl-tp8"]
    assert [run["concurrency"] for run in serving] == levels
    assert accuracy == {"task": "gsm8k", "limit": 250, "chatTemplate": True}
    assert [run["batchSize"] for run in runs["wren-tp1"]] == [1, 16]


def test_a_mad_overlay_fills_in_only_what_the_entry_lacks(imported, tmp_path):
    (tmp_path / "perf.yaml").write_text("- {model: acme/Lark, env: {A: 9, D: 4}, docker_base: acme/rocm}")
    fleet, _ = imported(samples.MAD, overlay=str(tmp_path / "perf.yaml"), model="acme/Owl")
    launch = launches(fleet.profiles, "mi355x")["owl-tp4"]
    assert (launch["env"], launch["image"]) == ({"A": "1", "B": "True", "D": "4"}, "acme/rocm")
    assert list(fleet.profiles) == ["owl-tp4", "owl-tp8"]


def test_a_master_config_gives_layouts_and_loads_and_says_that_the_flags_are_missing(imported):
    fleet, notes = imported(samples.INFERENCEX)
    assert {name: each.args for name, each in fleet.profiles.items()} == {
        "owl-fp8-mi355x-tp4": {"tensor-parallel-size": 4, "max-model-len": 9472},
        "owl-fp8-mi355x-dp8": {
            "tensor-parallel-size": 1,
            "data-parallel-size": 8,
            "enable-expert-parallel": True,
            "max-model-len": 9472,
        },
    }
    assert {each.engine.image for each in fleet.profiles.values()} == {"registry.example/acme/vllm:1"}
    assert [test.levels for test in fleet.load_tests.values()] == [(4, 8, 16, 32, 48), (64,)]
    assert all(part in notes for part in ("no server flags", "1 for sglang, 1 multi-node", "spec-decoding"))


def test_a_vllm_config_is_split_into_a_profile_and_a_deployment(imported):
    fleet, _ = imported(samples.CONFIG)
    assert fleet.profiles["owl"].args == {
        "tensor-parallel-size": 2,
        "enable-prefix-caching": False,
        "served-model-name": ["owl", "bird"],
        "compilation-config": {"mode": 3},
    }
    assert (fleet.deployments["owl"].port, list(fleet.deployments["owl"].secrets)) == (8100, ["VLLM_API_KEY"])


@pytest.mark.parametrize("name", samples.ALL)
def test_a_file_saved_on_windows_gives_the_same_documents(gpufleet, tmp_path, name):
    (tmp_path / "in").write_text(samples.ALL[name])
    status, plain, _ = gpufleet("import", "in")
    (tmp_path / "in").write_bytes(samples.ALL[name].replace("\n", "\r\n").encode("utf-8-sig"))
    assert (status, plain) == (0, gpufleet("import", "in")[1])


def test_documents_go_to_standard_output_with_the_pool_and_notes_to_standard_error(gpufleet, tmp_path):
    (tmp_path / "in").write_text(samples.MAD)
    status, documents, said = gpufleet("import", "in", "--pool", "rack")
    assert (status, documents.count("pool: rack")) == (0, documents.count("kind: Sweep"))
    assert ("note:" in documents, "note:" in said) == (False, True)
    status, documents, _ = gpufleet("import", "vllm serve acme/Owl", "--pool", "rack")
    assert (status, "pool: rack" in documents, "kind: Pool" in documents) == (0, True, False)
    assert gpufleet("import", "missing.yaml")[:2] == (2, "")
