import msgspec
import pytest

from gpufleet.engine.command import intended_argv, serving_argv, shared_memory_mib
from gpufleet.engine.failures import root_cause
from gpufleet.engine.images import image_reference
from gpufleet.engine.resolve import resolve, why_not
from gpufleet.hardware.table import by_name
from gpufleet.spec.objects import ModelDeployment, ModelProfile


def model(**spec):
    return msgspec.convert({"name": "p", "model": "org/model", **spec}, ModelProfile)


def launch(hardware="mi300x", deployed=None, **spec):
    deployment = msgspec.convert(
        {"name": "d", "profile": "p", "pool": "r", **(deployed or {})}, ModelDeployment
    )
    return resolve(model(**spec), by_name(hardware), deployment)


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ({"enforce-eager": True}, ["--enforce-eager"]),
        ({"enable-prefix-caching": False}, ["--no-enable-prefix-caching"]),
        ({"disable-log-stats": False}, []),
        ({"seed": 0}, ["--seed", "0"]),
        ({"max-model-len": -1}, ["--max-model-len", "-1"]),
        ({"served-model-name": "--x"}, ["--served-model-name=--x"]),
        ({"served-model-name": ["a", "b"]}, ["--served-model-name", "a", "b"]),
        ({"allowed-origins": ["*"]}, ["--allowed-origins", '["*"]']),
        ({"middleware": ["a", "b"]}, ["--middleware", "a", "--middleware", "b"]),
        ({"speculative-config": {"n": 3, "é": True}}, ["--speculative-config", '{"n":3,"é":true}']),
        ({"compilation-config.use_x": False}, ["--compilation-config.use_x", "false"]),
    ],
)
def test_a_flag_becomes_the_words_that_vllm_expects(args, words):
    assert intended_argv(launch(args=args)) == ["vllm", "serve", "org/model", *words]


def test_overrides_apply_in_order_and_see_the_flags_so_far():
    spec = {
        "engine": {"image": {"amd": "rocm", "nvidia": "cuda"}, "command": ["x"]},
        "args": {"tensor-parallel-size": 4, "dtype": "half"},
        "env": {"AITER": "1", "GONE": "1"},
        "overrides": [
            {"when": {"arch": "gfx942"}, "args": {"tensor-parallel-size": 8, "enable-expert-parallel": True}},
            {"when": {"args": {"enable-expert-parallel": True}}, "env": {"AITER": "0", "GONE": None}},
            {
                "when": {"args": {"enable-expert-parallel": False}, "gpu": ["H100"]},
                "engine": {"command": None},
            },
        ],
    }
    found = {name: launch(name, **spec) for name in ("mi300x", "mi355x", "h100")}
    assert {name: (each.gpus, each.env, each.image, each.command) for name, each in found.items()} == {
        "mi300x": (8, {"AITER": "0"}, "rocm", ("x",)),
        "mi355x": (4, {"AITER": "1", "GONE": "1"}, "rocm", ("x",)),
        "h100": (4, {"AITER": "1", "GONE": "1"}, "cuda", ("vllm", "serve")),
    }
    assert why_not(model(**spec), by_name("cpu")) == "p has no engine.image for cpu"


def test_the_gpu_count_and_shared_memory_follow_the_parallel_sizes():
    sizes = {"tensor-parallel-size": 2, "pipeline-parallel-size": 2, "data-parallel-size": 4}
    assert (launch(args=sizes).gpus, launch("cpu", args=sizes).gpus) == (16, 0)
    assert [shared_memory_mib(launch(args={"tensor-parallel-size": n})) for n in (1, 2, 16)] == [
        2048,
        16384,
        32768,
    ]


@pytest.mark.parametrize(
    ("engine", "drains"),
    [
        ({"version": "0.18.0"}, True),
        ({"version": "0.11.0", "image": "vllm/vllm-openai:v0.30.0"}, False),
        ({"image": "docker.io/vllm/vllm-openai-rocm:v0.27.1"}, True),
        ({"image": "my/fork:v1.0"}, False),
        ({"install": {"pip": ["ray==2.50", "vllm[audio]==0.32.0"]}}, True),
    ],
)
def test_the_shutdown_timeout_is_added_only_where_vllm_is_known_to_have_it(engine, drains):
    argv = serving_argv(launch(engine=engine), listen="::", port=1, drain_seconds=7)
    assert argv[3:] == ["--host", "::", "--port", "1", *["--shutdown-timeout", "7"] * drains]


def test_a_revision_names_the_intent_and_nothing_else():
    base = launch(args={"a": 1, "b": False}).revision
    # Stored on hosts and clusters: if this value changes, an upgrade of gpufleet restarts every replica.
    assert base == "r1-6df2abc6e9"
    unimportant = {"replicas": 9, "port": 1, "placement": {"hosts": ["n1"]}, "rollout": {"maxUnavailable": 3}}
    assert launch("h100", unimportant, args={"b": False, "a": 1}, startTimeout="1m").revision == base
    different = [
        launch(args={"a": 1}),
        launch(args={"a": 1, "b": False}, env={"E": ""}),
        launch(args={"a": 1, "b": False}, mounts=[{"host": "/x"}]),
        launch(args={"a": 1, "b": False}, engine={"image": "x"}),
        launch(args={"a": 1, "b": False}, deployed={"secrets": {"K": {"env": "K"}}}),
        launch(args={"a": 1, "b": False}, deployed={"container": {"shmSize": "1Gi"}}),
    ]
    assert len({base, *(each.revision for each in different)}) == 7


@pytest.mark.parametrize(
    ("given", "reference"),
    [
        (("vllm/vllm-openai:v1",), "docker.io/vllm/vllm-openai:v1"),
        (("python",), "docker.io/library/python"),
        (("host:5000/a:v1", "mirror/x"), "mirror/x/a:v1"),
        (("localhost/a:v1@sha256:1", None, "sha256:2"), "localhost/a@sha256:2"),
    ],
)
def test_an_image_gets_its_registry_mirror_and_digest(given, reference):
    assert image_reference(*given) == reference


def test_the_root_cause_is_found_behind_the_api_servers_echo():
    log = [
        "WARNING 12-25 Failed to import: ImportError: no triton",
        "\x1b[0;36m(EngineCore pid=7)\x1b[0m ERROR 12-25 [core.py:9] "
        "torch.OutOfMemoryError: HIP out of memory",
        "(APIServer pid=1) Traceback (most recent call last):",
        "(APIServer pid=1) RuntimeError: Engine core initialization failed. See root cause above.",
        "[rank0] WARNING destroy_process_group() error: was not called",
    ]
    assert root_cause(log) == "torch.OutOfMemoryError: HIP out of memory"
    assert root_cause(log[:1]) is None
