"""Other people's files, against the results of their own tools."""

import json
from collections import Counter
from pathlib import Path

import msgspec
import pytest

from gpufleet.hardware.table import by_name
from gpufleet.importers.draft import Choices
from gpufleet.importers.formats import import_text
from gpufleet.model.errors import InputError
from gpufleet.plan.sweep import expand
from gpufleet.spec.flags import GPU_MASKS
from gpufleet.spec.objects import ModelProfile
from tests.importers.launches import launches, meaning

DATA = Path(__file__).parents[3] / "shared/data/recipes"
pytestmark = pytest.mark.skipif(not DATA.is_dir(), reason="other people's recipes are not in ../shared")

GPU_OF = {"gfx942": "mi300x", "gfx950": "mi355x"}


def each(pattern):
    return pytest.mark.parametrize(
        "path", sorted(DATA.glob(pattern)), ids=lambda path: "/".join(path.parts[-3:])
    )


def expectation(path):
    expected = json.loads(path.read_text())
    return expected, (DATA / expected["source"]).read_text()


def corrected(case):
    """The two upstream mistakes that the importer puts right."""
    argv = [
        part for word in case["argv"] for part in (word.split() if word == "--max-model-len auto" else [word])
    ]
    return meaning(argv), case["env"], case["image"].removeprefix("docker pull ")


def found(launch):
    return meaning(launch["argv"]), launch["env"], launch["image"]


def chosen(text, case):
    """The profile for a case's choices. It skips the loader, which would treble the time."""
    modes = case.get("modes", {})
    features = tuple(f"{name}={modes[name]}" if name in modes else name for name in case["features"])
    choices = Choices((case["variant"],), case["strategy"], features)
    (document,) = import_text(text, "source", choices).documents
    profile = json.loads(json.dumps({"name": "p", **document["spec"]}))
    for block in (profile, *profile.get("overrides", [])):
        block["env"] = {name: str(value) for name, value in block.get("env", {}).items()}
    return {"p": msgspec.convert(profile, ModelProfile)}


@each("expected/vllm-recipes__*.json")
def test_a_recipe_gives_what_its_own_site_does(path, imported):
    expected, text = expectation(path)
    if expected["omni"]:
        with pytest.raises(InputError, match="omni recipe"):
            imported(text)
        return
    fleet, _ = imported(text)
    names = {
        source["metadata"]["annotations"]["gpufleet/variant"]: name
        for name, source in fleet.sources["ModelProfile"].items()
    }
    others = {}
    for case in expected["cases"]:
        if case["kind"] == "default":
            launch = launches(fleet.profiles, case["hardware"])[names[case["variant"]]]
        else:
            key = json.dumps([case.get(field) for field in ("variant", "strategy", "features", "modes")])
            others[key] = others.get(key) or chosen(text, case)
            launch = launches(others[key], case["hardware"])["p"]
        assert found(launch) == corrected(case), case
    for case in expected["unavailable"]:
        assert names.get(case["variant"]) not in launches(fleet.profiles, case["hardware"]), case


@each("vllm-recipes/published/**/*.json")
def test_a_published_page_gives_its_command_or_is_refused_as_multi_node(path, imported):
    page = json.loads(path.read_text())
    page = page.get("recommended_command", page)
    if "argv" not in page:
        with pytest.raises(InputError, match="multi-node"):
            imported(path.read_text())
        return
    fleet, _ = imported(path.read_text())
    (launch,) = launches(fleet.profiles, page["hardware"].replace("b300", "b200")).values()
    assert found(launch) == corrected(page | {"image": page["docker_image"]})


def run_row(fleet, launch, run):
    load = run.workload
    if run.kind == "serving":
        test = fleet.load_tests[load["loadTest"]]
        sizes = [
            test.input_len,
            test.output_len,
            load["concurrency"],
            test.num_prompts or 10 * load["concurrency"],
        ]
    else:
        sizes = [load[key] for key in ("inputLen", "outputLen", "batchSize", "numPrompts") if key in load]
    return run.kind, launch.model, launch.args["tensor-parallel-size"], launch.args["dtype"], *sizes


@each("expected/mad__*__*.json")
def test_a_mad_config_gives_its_servers_and_runs(path, imported):
    expected, text = expectation(path)
    fleet, _ = imported(text)
    gpu = GPU_OF[expected["arch"]]
    servers = [(meaning(each["argv"]), each["env"]) for each in expected["servers"]]
    rendered = [(meaning(each["argv"]), each["env"]) for each in launches(fleet.profiles, gpu).values()]
    assert len(rendered) == expected["server_count"]
    assert all(server in rendered for server in servers)
    runs = Counter(
        run_row(fleet, configuration.launch, run)
        for sweep in fleet.sweeps.values()
        for configuration in expand(sweep, fleet, by_name(gpu)).configurations
        for run in configuration.runs
    )
    valid = [run for run in expected["runs"] if "error" not in run and run["benchmark"] != "agentic"]
    sizes = ("inp", "out", "bs", "max_concurrency", "num_prompts")
    wanted = Counter(
        (
            run["benchmark"],
            run["model"],
            int(run["tp"]),
            run["dtype"],
            *(int(run[k]) for k in sizes if k in run),
        )
        for run in valid
    )
    if not any(run["benchmark"] == "accuracy" for run in valid):
        wanted.update(
            {("accuracy", r["model"], int(r["tp"]), r["dtype"]) for r in valid if r["run_accuracy"]}
        )
    assert runs == wanted


@pytest.mark.parametrize(("gpu", "servers", "runs"), [("mi300x", 27, 112), ("mi355x", 35, 144)])
def test_the_commands_give_mads_counts(gpufleet, gpu, servers, runs):
    Path("mad.yaml").write_text(gpufleet("import", DATA / "mad/default-develop.yaml")[1])
    assert len(json.loads(gpufleet("render", "mad.yaml", "--hardware", gpu, "-o", "json")[1])) == servers
    listed = gpufleet("sweep", "mad.yaml", "--dry-run", "--offline", "--hardware", gpu, "-o", "json")[1]
    assert Counter(run["kind"] for run in json.loads(listed))["serving"] == runs


@each("expected/inferencex__*.json")
def test_a_master_config_gives_its_single_node_vllm_rows(path, imported):
    expected, text = expectation(path)
    fleet, notes = imported(text)
    rows = [row for row in expected["rows"] if row["framework"] == "vllm" and "prefill" not in row]

    def server(name):
        profile, about = fleet.profiles[name], fleet.sources["ModelProfile"][name]["metadata"]["annotations"]
        args = profile.args
        layout = (
            args["tensor-parallel-size"],
            args.get("data-parallel-size", 1),
            "enable-expert-parallel" in args,
        )
        what = about["gpufleet/config-key"], about.get("gpufleet/spec-decoding", "none")
        return *what, profile.model, profile.engine.image, *layout, args.get("max-model-len")

    def wanted(row):
        layout = (1, row["tp"], True) if row["dp-attn"] else (row["tp"], 1, row["ep"] > 1)
        what = row["config-key"], row["spec-decoding"], row["model"], row["image"]
        return *what, *layout, row.get("max-model-len")

    assert set(map(server, fleet.profiles)) == set(map(wanted, rows))
    tests = [(name, fleet.load_tests[s.load_test]) for s in fleet.sweeps.values() for name in s.profiles]
    runs = {(server(name), test.input_len, test.output_len, c) for name, test in tests for c in test.levels}
    assert runs == {(wanted(row), row["isl"], row["osl"], row["conc"]) for row in rows if "isl" in row}
    assert "no server flags" in notes


@each("commands/*.txt")
def test_a_pasted_sample_gives_its_model_flags_and_env(path, imported):
    expected = json.loads(path.with_suffix(".json").read_text())
    fleet, _ = imported(path.read_bytes().decode())
    (launch,) = launches(fleet.profiles, "mi300x").values()
    model, flags = meaning(expected["argv"])
    port, host = flags.pop("--port", ["8000"]), flags.pop("--host", [None])
    env = {name: value for name, value in expected["env"].items() if name not in GPU_MASKS}
    assert found(launch) == ((model, flags), env, expected.get("image"))
    deployed = [([str(each.port)], [each.listen], list(each.secrets)) for each in fleet.deployments.values()]
    assert (deployed or [(["8000"], [None], [])]) == [(port, host, expected.get("env_passthrough", []))]
    assert len(fleet.load_tests) == ("bench_argv" in expected)
