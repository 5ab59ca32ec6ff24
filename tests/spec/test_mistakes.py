"""Every mistake is reported, with its place and a way out."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpufleet.plan.checks import checked_fleet
from gpufleet.spec.problems import DocumentError
from gpufleet.spec.reader import MAX_FILE_BYTES
from tests.documents import deployment, document, pool, profile, write

HEAD = "apiVersion: gpufleet/v1\nkind: ModelProfile\nmetadata: {name: p}\nspec:\n  model: org/model\n"


@pytest.fixture
def mistakes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def mistakes(*documents):
        if isinstance(documents[0], dict):
            write(tmp_path / "f.yaml", *documents)
        else:
            (tmp_path / "f.yaml").write_bytes(
                documents[0] if isinstance(documents[0], bytes) else documents[0].encode()
            )
        with pytest.raises(DocumentError) as caught:
            checked_fleet(["f.yaml"])
        return str(caught.value)

    return mistakes


def test_all_mistakes_come_at_once_with_file_line_field_and_a_guess(mistakes):
    text = HEAD + (
        "  startTimout: 5m\n"
        "  engine: {version: 0.10}\n"
        "  args:\n"
        "    port: 8001\n"
        "    -tp: 2\n"
        "    tensor_parallel_size: 4\n"
        "  overrides: [{when: {gpu: mi300}}]\n"
        "---\n"
        "apiVersion: gpufleet/v1\nkind: ModelDeployment\nmetadata: {name: d}\n"
        "spec: {profile: pp, pool: rack, replicas: fil}\n"
        "---\n"
        "kind: modelprofile\n"
    )
    assert mistakes(text).splitlines() == [
        'f.yaml:6: spec.startTimout: unknown field; did you mean "startTimeout"?',
        'f.yaml:7: spec.engine.version: must be a version in quotes, such as "0.27.1"',
        "f.yaml:9: spec.args.port: set `port` in the ModelDeployment instead",
        "f.yaml:11: spec.args.tensor_parallel_size: is --tensor-parallel-size, which line 10 sets too",
        'f.yaml:12: spec.overrides[0].when.gpu: unknown hardware; did you mean "mi300x"?',
        'f.yaml:17: spec.pool: no Pool is named "rack"; add its file to the command line',
        'f.yaml:17: spec.profile: no ModelProfile is named "pp"; did you mean "p"?',
        'f.yaml:17: spec.replicas: unknown value; did you mean "fill"?',
        'f.yaml:19: kind: unknown kind; did you mean "ModelProfile"?',
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEAD + "  model: other/model\n", "f.yaml:6: spec.model: repeats the key on line 5"),
        (HEAD + "  args: {enforce-eager: }\n", "has no value; write true"),
        (HEAD + "  args: {-tp: 1.5}\n", "whole number"),
        (HEAD + "  args: {-tpp: 2}\n", 'did you mean "-tp"?'),
        (HEAD + "  args: {--dtype=half: true}\n", "write `name: value`"),
        (HEAD + '  args: {x: "a\\0b"}\n', "control character"),
        (HEAD + "  args: {x: {{ y }}}\n", "in quotes"),
        (HEAD + "  args: {x: !!python/object:os.system id}\n", "tag"),
        (HEAD + "  args: &a {x: *a}\n", "no finished anchor"),
        (HEAD + "  env: {A-B: 1}\n", "f.yaml:6: spec.env.A-B: must be a variable name"),
        (HEAD + '  startTimeout: "5m\\n"\n', "must be a duration"),
        (HEAD + "\tenv: {}\n", "f.yaml:6: not valid YAML: it is indented with a tab"),
        (HEAD.replace(": ", ":\xa0", 1), "f.yaml:1: not valid YAML: it holds a no-break space"),
        (f"```yaml\n{HEAD}```\n", "f.yaml:1: not valid YAML: remove the Markdown fence"),
        (HEAD + "  env: [\n", "f.yaml:7: not valid YAML: did not find"),
        (HEAD + "  extends: p\n", "goes round in a circle: p -> p"),
        (HEAD + "---\n" + HEAD, 'a ModelProfile named "p" is already at f.yaml:1'),
        (HEAD.replace("  model: org/model\n", "  env: {}\n"), "spec.model: is missing"),
        (HEAD.encode("utf-16"), "not UTF-8"),
        ("# nothing\n", "no documents"),
        ("- a list\n", "not a document"),
    ],
)
def test_a_mistake_is_named(mistakes, text, message):
    assert message in mistakes(text)


def test_a_number_in_quotes_is_named(mistakes):
    assert "spec.port: must be a number; remove the quotes" in mistakes(deployment(port="8000"))


@pytest.mark.parametrize("mask", ["ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"])
def test_a_gpu_mask_of_the_users_is_refused_so_that_masks_never_stack(mistakes, mask):
    assert "placement.gpus" in mistakes(profile(env={mask: "4,5"}))
    assert "placement.gpus" in mistakes(
        profile(overrides=[{"when": {"vendor": "amd"}, "env": {mask: "4,5"}}])
    )
    fleet = profile(), pool(local={}), deployment(secrets={mask: {"env": "MASK"}})
    assert "placement.gpus" in mistakes(*fleet)


def test_a_secret_in_the_wrong_place_is_refused_and_not_repeated(mistakes):
    said = mistakes(
        profile(env={"HF_TOKEN": "hf_MARKER"}, args={"api-key": "hf_MARKER", "--hf-token=hf_MARKER": True}),
        pool(local={}, mirrors={"pipIndex": "https://me:hf_MARKER@mirror/simple"}),
        deployment(secrets={"HF_TOKEN": "hf_MARKER"}),
    )
    assert len(said.splitlines()) == 5
    assert "hf_MARKER" not in said


def test_a_pool_is_exactly_one_kind(mistakes):
    assert "exactly one of" in mistakes(pool(local={}, ssh={"inventory": "x"}))
    assert "exactly one of" in mistakes(pool())


def test_a_profile_that_cannot_run_on_the_pools_hardware_is_refused(mistakes):
    said = mistakes(profile(requires={"arch": ["gfx950"]}), pool(local={}, hardware="MI300X"), deployment())
    assert "model requires gfx950, and mi300x is gfx942" in said


def test_a_mistake_in_a_base_is_reported_once_where_it_is(mistakes):
    children = [document("ModelProfile", name, extends="model") for name in ("a", "b")]
    assert mistakes(profile(startTimeout="soon"), *children).count("\n") == 0


def test_an_alias_bomb_deep_nesting_and_a_huge_file_are_refused(mistakes):
    levels = "".join(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 30))
    assert "aliases expanded" in mistakes("a0: &a0 x\n" + levels)
    assert "nest" in mistakes("[" * 1_000_000)
    assert "levels deep" in mistakes(
        "a0: &a0 x\n" + "".join(f"a{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 99))
    )
    assert "larger than 4 MiB" in mistakes("#" * (MAX_FILE_BYTES + 1))


FLEET = [
    profile(
        args={"tp": 2}, env={"A": 1}, engine={"image": {"amd": "a"}}, overrides=[{"when": {"gpu": "h100"}}]
    ),
    pool(ssh={"inventory": "hosts.ini"}, hardware="mi300x", mirrors={"registry": "r"}),
    deployment(replicas={"mi300x": 1}, secrets={"A_B": {"file": "f"}}, rollout={"maxUnavailable": "5%"}),
]
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 2**70) | st.floats(-9, 9) | st.text("a1/~ -%\n", max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["file", "gpu", "x"]), inner),
    max_leaves=3,
)


@settings(max_examples=300)
@given(st.data())
def test_any_value_in_any_field_loads_or_is_explained(tmp_path_factory, data):
    def spoiled(value):
        if not (isinstance(value, dict | list) and value and data.draw(st.integers(0, 6))):
            return data.draw(VALUES)
        if isinstance(value, list):
            index = data.draw(st.integers(0, len(value) - 1))
            return [*value[:index], spoiled(value[index]), *value[index + 1 :]]
        key = (
            "spec"
            if "spec" in value and data.draw(st.integers(0, 4))
            else data.draw(st.sampled_from(list(value)))
        )
        return {**value, key: spoiled(value[key])}

    index = data.draw(st.integers(0, 2))
    documents = [spoiled(each) if number == index else each for number, each in enumerate(FLEET)]
    path = write(tmp_path_factory.getbasetemp() / "spoiled.yaml", *documents)
    problems = []
    try:
        checked_fleet([path])
    except DocumentError as error:
        problems = error.problems
    assert all(problem.line > 0 and problem.message for problem in problems)
