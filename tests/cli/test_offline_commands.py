import shlex
import subprocess
import sys

import pytest

from tests import fake_amdgpu
from tests.documents import AWKWARD, deployment, pool, profile

IMAGE = {"image": "vllm/vllm-openai-rocm:v0.27.1"}
RACK = pool(ssh={"inventory": "hosts.ini"}, hardware="mi300x")


def test_init_writes_a_valid_quick_start_and_overwrites_nothing(gpufleet):
    assert gpufleet._run(["init", "--file", str(gpufleet.file)])[0] == 0
    assert "4 documents are valid" in gpufleet("validate")
    status, _, said = gpufleet._run(["init", "--file", str(gpufleet.file)])
    assert (status, "File exists" in said) == (2, True)


def test_validate_gives_its_problems_as_json_and_exits_with_2(gpufleet):
    gpufleet.write(profile(arg={}))
    (problem,) = gpufleet("validate", "-o", "json", code=2)["problems"]
    assert (problem["field"], problem["line"]) == ("spec.arg", 9)


def test_render_gives_each_launch_and_leaves_out_what_cannot_run(gpufleet):
    gpufleet.write(
        profile(engine=IMAGE, args={"tp": 2}, env={"A": 1}), profile("fp4", requires={"arch": "gfx950"})
    )
    assert gpufleet("render", "--hardware", "MI300X", "--to", "command", "-o", "json") == [
        {
            "name": "model",
            "hardware": "mi300x",
            "model": "org/model",
            "image": IMAGE["image"],
            "argv": ["vllm", "serve", "org/model", "--tensor-parallel-size", "2"],
            "env": {"A": "1"},
            "gpus": 2,
        }
    ]
    assert "left out: fp4 requires gfx950" in gpufleet.transcript
    assert "--hardware" in gpufleet("render", code=2)


def test_a_rendered_command_can_be_pasted_into_a_shell(gpufleet):
    echo = [sys.executable, "-c", "import os, sys; print(os.environ['A'] + sys.argv[3], end='')"]
    gpufleet.write(profile(engine={"command": echo}, args={"x": AWKWARD}, env={"A": AWKWARD}))
    assert (
        subprocess.check_output(["sh", "-c", gpufleet("render", "--hardware", "cpu")], text=True)
        == AWKWARD * 2
    )


@pytest.mark.parametrize("runtime", ["podman", "docker"])
def test_a_containers_unit_has_shared_memory_no_privilege_and_no_secret(gpufleet, monkeypatch, runtime):
    monkeypatch.setenv("HF_TOKEN", "hf_MARKER")
    gpufleet.write(
        profile(engine=IMAGE, model="/models/big one", args={"-tp": 2}),
        pool(
            ssh={"inventory": "x", "runtime": runtime}, hardware="mi300x", mirrors={"registry": "mirror:5000"}
        ),
        deployment(secrets={"HF_TOKEN": {"env": "HF_TOKEN"}}, container={"args": ["--cap-add=SYS_PTRACE"]}),
    )
    unit = gpufleet("render", "--to", "systemd")
    words = shlex.split(next(line for line in unit.splitlines() if line.startswith("ExecStart=")))
    assert {
        runtime,
        "--shm-size=16384m",
        "--env=HF_TOKEN",
        "--volume=/models/big one:/models/big one:ro",
        "--cap-add=SYS_PTRACE",
        "mirror:5000/vllm/vllm-openai-rocm:v0.27.1",
    } <= set(words)
    assert "--privileged" not in unit
    assert "hf_MARKER" not in unit


def test_artifacts_list_the_image_the_model_and_its_draft(gpufleet):
    gpufleet.write(
        profile(engine=IMAGE, args={"speculative-config": {"model": "org/draft"}}), RACK, deployment()
    )
    assert gpufleet("render", "--to", "artifacts").split() == [
        *("image", "docker.io/vllm/vllm-openai-rocm:v0.27.1", "model", "org/draft", "model", "org/model")
    ]


def test_a_wrong_name_or_a_missing_inventory_is_bad_input(through_ansible):
    through_ansible.write(profile(), RACK, deployment())
    assert 'did you mean "chat"?' in through_ansible("plan", "--name", "caht", code=2)
    assert "hosts.ini does not exist" in through_ansible("plan", code=2)


def test_a_broken_inventory_is_bad_input_whatever_the_locale(through_ansible, monkeypatch):
    monkeypatch.setenv("LC_ALL", "C")
    through_ansible.write(profile(), RACK, deployment())
    through_ansible.file.with_name("hosts.ini").write_text("[gpu:vars]\nx=1\n")
    assert "undefined group" in through_ansible("plan", code=2)


def test_facts_reads_a_root_folder(gpufleet, tmp_path):
    root = fake_amdgpu.dump(fake_amdgpu.mi300x(), tmp_path / "root")
    status, shown, _ = gpufleet._run(["facts", "--root", str(root)])
    assert (status, "8 x mi300x (gfx942)" in shown) == (0, True)


def test_help_and_validate_load_no_heavy_library(gpufleet):
    gpufleet.write(profile(), RACK, deployment())
    for words in (["--help"], ["validate", gpufleet.file]):
        done = subprocess.run(
            [sys.executable, "-X", "importtime", "-m", "gpufleet", *words], capture_output=True, text=True
        )
        loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
        assert (done.returncode, "typer" in loaded) == (0, True)
        assert not loaded & {"ansible", "ansible_runner", "kubernetes", "numpy"}
