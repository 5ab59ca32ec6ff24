import json
import re
from importlib import resources
from pathlib import Path

import jsonschema
import pytest
import referencing
import yaml
from hypothesis import given
from hypothesis import strategies as st

from gpufleet.plan.checks import checked_fleet
from gpufleet.spec.reader import read_yaml
from gpufleet.spec.writer import write_yaml
from tests.documents import deployment, document, pool, profile, write

MANIFESTS = resources.files("gpufleet.manifests")
SCHEMAS = {
    file.name: json.loads(file.read_text())
    for file in resources.files("gpufleet.schemas").iterdir()
    if file.name.endswith(".json")
}
EXAMPLES = [MANIFESTS / "quickstart.yaml", *sorted((MANIFESTS / "examples").glob("*.yaml"))]
HEAD = "apiVersion: gpufleet/v1\nkind: ModelProfile\nmetadata: {name: p}\nspec:\n  model: org/model\n"


@pytest.fixture
def load(tmp_path):
    def load(*documents):
        if isinstance(documents[0], str):
            (tmp_path / "f.yaml").write_bytes(documents[0].encode())
        else:
            write(tmp_path / "f.yaml", *documents)
        return checked_fleet([str(tmp_path / "f.yaml")])

    return load


def test_flags_are_accepted_as_people_type_them(load):
    args = (
        "{--max-model-len: 8, max_num_seqs: '4', -tp: 2, no-enable-prefix-caching: true, "
        "-cc.pass_config.a_b: 1, enforce-eager: Yes, trust-remote-code: 'false'}"
    )
    assert load(f"{HEAD}  args: {args}").profiles["p"].args == {
        "max-model-len": 8,
        "max-num-seqs": 4,
        "tensor-parallel-size": 2,
        "enable-prefix-caching": False,
        "compilation-config.pass_config.a_b": 1,
        "enforce-eager": True,
        "trust-remote-code": False,
    }


def test_values_reach_the_engine_as_they_were_typed(load):
    typed = ["on", "no", "0755", "1e5", "1.10", "12:30", "2026-01-01", "True", "1_000"]
    entries = ", ".join(f"V{n}: {value}" for n, value in enumerate(typed))
    found = load(
        f"{HEAD}  env: {{{entries}}}\n  args: {{revision: 1234e56, served-model-name: 3.10}}"
    ).profiles["p"]
    assert list(found.env.values()) == typed
    assert found.args == {"revision": "1234e56", "served-model-name": "3.10"}


def test_a_file_saved_on_windows_reads_like_a_clean_one(load):
    text = HEAD + "  args:\n    chat-template: |\n      a\n      b\n"
    assert load("\ufeff---\r\n\r\n" + text.replace("\n", "\r\n") + "---\r\n").profiles == load(text).profiles


def test_anchors_and_merge_keys_work(load):
    text = HEAD + "  env: &env {A: 1.0, B: 2}\n  overrides: [{when: {vendor: amd}, env: {<<: *env, B: 3}}]"
    assert load(text).profiles["p"].overrides[0].env == {"A": "1.0", "B": "3"}


def test_extends_merges_maps_replaces_flags_whole_and_runs_the_parents_overrides_first(load):
    base = document(
        "ModelProfile",
        "base",
        engine={"version": "0.27.1", "image": "a"},
        args={"tensor-parallel-size": 8, "speculative-config": {"method": "mtp", "n": 3}, "dtype": "half"},
        overrides=[{"when": {"vendor": "amd"}}],
    )
    child = profile(
        extends="base",
        engine={"image": "b"},
        args={"-tp": 2, "speculative-config": {"n": 1}, "dtype": None},
        overrides=[{"when": {"vendor": "nvidia"}}],
    )
    fleet = load(child, base)
    found = fleet.profiles["model"]
    assert (found.engine.version, found.engine.image) == ("0.27.1", "b")
    assert found.args == {"tensor-parallel-size": 2, "speculative-config": {"n": 1}}
    assert [each.when.vendor for each in found.overrides] == ["amd", "nvidia"]
    assert "base" not in fleet.profiles


def test_every_kind_extends(load):
    fleet = load(
        profile(),
        document("HostProfile", "a", numaBalancing=False),
        document("HostProfile", "b", extends="a", powerCapWatts=500),
        pool("base", ssh={"inventory": "x"}, hardware="cpu"),
        pool(extends="base", ssh=None, local={}),
        deployment(port=9000, secrets={"A": {"env": "A"}}),
        document("ModelDeployment", "staging", extends="chat", secrets={"A": {"file": "a"}}),
        document("LoadTest", "a", inputLen=7),
        document("LoadTest", "b", extends="a", outputLen=9),
    )
    assert (fleet.host_profiles["b"].numa_balancing, fleet.host_profiles["b"].power_cap_watts) == (False, 500)
    assert (fleet.pools["rack"].ssh, fleet.pools["rack"].hardware) == (None, "cpu")
    assert (fleet.deployments["staging"].port, fleet.deployments["staging"].secrets["A"].env) == (9000, None)
    assert (fleet.load_tests["b"].input_len, fleet.load_tests["b"].output_len) == (7, 9)


def test_a_path_is_relative_to_the_file_that_holds_it_and_other_files_in_a_folder_are_passed_over(tmp_path):
    (tmp_path / "base").mkdir()
    write(tmp_path / "base/pool.yaml", pool("base", ssh={"inventory": "hosts.yml"}))
    (tmp_path / "base/hosts.yml").write_text("all: {vars: {password: !vault abc}}")
    write(tmp_path / "rack.YML", pool(extends="base"))
    fleet = checked_fleet([str(tmp_path), str(tmp_path / "rack.YML")])
    assert fleet.pools["rack"].ssh.inventory == str(tmp_path / "base/hosts.yml")


@pytest.mark.parametrize("page", ["README.md", "docs/documents.md", "docs/hosts.md"])
def test_the_documents_on_a_page_are_valid(load, page):
    text = (Path(__file__).parents[2] / page).read_text()
    assert load("---\n".join(re.findall(r"```yaml\n(apiVersion.*?)```", text, re.DOTALL))).sources


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_each_example_is_valid_for_gpufleet_and_for_an_editor(path):
    assert checked_fleet([str(path)]).deployments
    resources_ = ((name, referencing.Resource.from_contents(schema)) for name, schema in SCHEMAS.items())
    editor = jsonschema.Draft202012Validator(
        SCHEMAS["gpufleet.json"], registry=referencing.Registry().with_resources(resources_)
    )
    for each in yaml.safe_load_all(path.read_text()):
        editor.validate(each)
        assert not editor.is_valid({**each, "spec": {**each["spec"], "typo": 1}})


@pytest.mark.parametrize("name", SCHEMAS)
def test_every_field_of_a_schema_is_described(name):
    def undescribed(node):
        if isinstance(node, dict):
            if node.get("additionalProperties") is False:
                yield from (
                    key for key, field in node.get("properties", {}).items() if "description" not in field
                )
            for child in node.values():
                yield from undescribed(child)

    jsonschema.Draft202012Validator.check_schema(SCHEMAS[name])
    assert list(undescribed(SCHEMAS[name])) == []


TEXT = st.text(
    st.characters(exclude_categories=["Cc", "Cs", "Cn"]) | st.sampled_from("\n\t")
) | st.sampled_from(["y", "no", "1e5", "0o7", "null", "NULL", "tRuE", "1.", "<<", "+1", "~"])


@given(
    st.dictionaries(TEXT, TEXT | st.integers(-9, 9) | st.booleans() | st.lists(TEXT, max_size=2), min_size=1)
)
def test_written_yaml_reads_back_alike_under_both_yaml_versions(value):
    text = write_yaml([value])
    assert read_yaml(text, "f", [])[0][0] == value
    assert yaml.safe_load(text) == value
