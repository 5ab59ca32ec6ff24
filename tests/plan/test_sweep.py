import pytest

from gpufleet.hardware.table import by_name
from gpufleet.plan.checks import checked_fleet
from gpufleet.plan.sweep import expand
from gpufleet.spec.problems import DocumentError
from tests.documents import document, profile, write

LOAD = document("LoadTest", "chat", concurrency=[1, 8])


@pytest.fixture
def expanded(tmp_path):
    def expanded(*profiles, **spec):
        profiles = profiles or [profile()]
        names = [each["metadata"]["name"] for each in profiles]
        sweep = document("Sweep", "s", **{"profiles": names, "loadTest": "chat", **spec})
        fleet = checked_fleet([write(tmp_path / "f.yaml", *profiles, LOAD, sweep)])
        return expand(fleet.sweeps["s"], fleet, by_name("mi300x"))

    return expanded


def test_every_combination_is_tried_and_partitions_change_least_often(expanded):
    host = {"powerCapWatts": [600, None], "computePartition": ["SPX", "cpx"]}
    found = expanded(matrix={"args": {"-tp": [4, 8]}, "env": {"A": [1, None]}, "host": host}).configurations
    assert [(*each.host.values(), each.launch.gpus, each.launch.env) for each in found] == [
        (partition, watts, gpus, env)
        for partition in ("spx", "cpx")
        for watts in (600, None)
        for gpus in (4, 8)
        for env in ({"A": "1"}, {})
    ]


def test_one_configuration_holds_every_kind_of_run_with_the_servers_first(expanded):
    lengths = {"inputLen": 8, "outputLen": 2}
    (found,) = expanded(
        latency=[{**lengths, "batchSize": [1, 4]}],
        throughput=[{**lengths, "numPrompts": 9}],
        accuracy=[{"task": "gsm8k"}],
    ).configurations
    assert [run.kind for run in found.runs] == [
        "serving",
        "serving",
        "accuracy",
        "latency",
        "latency",
        "throughput",
    ]
    assert [found.runs[i].workload for i in (1, 4)] == [
        {"loadTest": "chat", "concurrency": 8},
        {**lengths, "batchSize": 4},
    ]


def test_the_matrix_is_set_before_overrides_and_equal_launches_run_once(expanded):
    overrides = [
        {"when": {"arch": "gfx942"}, "args": {"tp": 8}},
        {"when": {"args": {"ep": True}}, "env": {"A": 0}},
    ]
    result = expanded(
        profile(overrides=overrides),
        matrix={"args": {"tp": [4, 8], "no-enable-expert-parallel": [True, False]}},
    )
    assert [(each.launch.gpus, each.launch.env, len(each.runs)) for each in result.configurations] == [
        (8, {}, 2),
        (8, {"A": "0"}, 2),
    ]
    assert ["same launch" in note for note in result.notes] == [True, True]


def test_a_profile_for_other_hardware_is_left_out_with_a_note(expanded):
    result = expanded(profile(), profile("fp4", model="org/fp4", requires={"arch": "gfx950"}))
    assert [each.profile.name for each in result.configurations] == ["model"]
    assert "fp4 requires gfx950" in result.notes[0]


@pytest.mark.parametrize(
    ("exclusion", "left"),
    [
        ({"args": {"-tp": 4}}, 4),
        ({"args": {"tp": 4}, "concurrency": 8, "host": {"powerCapWatts": 600}}, 7),
        ({"args": {"enforce-eager": False}, "kind": "serving"}, 0),
        ({"env": {"A": 1}, "profile": ["model"], "loadTest": "chat", "concurrency": [1]}, 4),
        ({"arch": "gfx950"}, 8),
        ({"gpu": "mi300x"}, 0),
    ],
)
def test_an_exclusion_drops_the_runs_that_meet_all_its_conditions(expanded, exclusion, left):
    matrix = {"args": {"tp": [4, 8]}, "host": {"powerCapWatts": [600, 750]}}
    result = expanded(profile(env={"A": 1}), matrix=matrix, exclude=[exclusion])
    assert sum(len(each.runs) for each in result.configurations) == left


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"profiles": ["modle"]}, r'spec.profiles\[0\]: no ModelProfile is named "modle"'),
        ({"loadTest": ["chat", "other"]}, r"spec.loadTest\[1\]: no LoadTest"),
        ({"exclude": [{"profile": "modle"}]}, r"exclude\[0\].profile: no ModelProfile"),
        ({"exclude": [{"gpu": "mi30x"}]}, "unknown hardware"),
        ({"exclude": [{}]}, "at least 1 field"),
        ({"matrix": {"args": {"port": [1]}}}, "spec.matrix.args.port: set `port`"),
        ({"matrix": {"args": {"tp": [0]}}}, "from 1 to 1024"),
        ({"matrix": {"args": {"tp": 4}}}, "must be a list"),
        ({"matrix": {"args": {"tp": [1], "tensor_parallel_size": [2]}}}, "sets too"),
        ({"matrix": {"env": {"HF_TOKEN": ["x"]}}}, "is a secret"),
        ({"matrix": {"env": {"A": [[1]]}}}, "must be text"),
        ({"matrix": {"host": {"powerCapWatts": [1]}}}, "at least 10"),
        ({"matrix": {"args": {name: list(range(100)) for name in "abcdef"}}}, "more than 20000 runs"),
    ],
)
def test_a_mistake_in_a_sweep_is_named(expanded, spec, message):
    with pytest.raises(DocumentError, match=message):
        expanded(**spec)
