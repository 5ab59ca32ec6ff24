"""gpufleet as a newcomer gets it: from a clone, a wheel or a git URL."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.real.cpu_vllm import CACHE, cpu_vllm

CHECKOUT = Path(__file__).parents[2]
UV = (sys.executable, "-m", "uv")
# Where each part of the source tree is found in the wheel.
PACKED = {"deploy/": "", **{f"{data}/": f"gpufleet/{data}/" for data in ("schemas", "roles", "manifests")}}


def run(*command, cwd=None):
    """Standard output and standard error, in the order in which a person sees them."""
    done = subprocess.run(
        command,
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert done.returncode == 0, done.stdout
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The checkout as it would be committed now."""
    folder = tmp_path_factory.mktemp("repository")
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=CHECKOUT)
    for name in (name for name in listed.split("\0") if (CHECKOUT / name).is_file()):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(CHECKOUT / name, folder / name)
    author = ("-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false")
    for words in (("init",), ("add", "--all"), (*author, "commit", "--message", "Test")):
        run("git", *words, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    """Built by way of the source distribution, as a release is."""
    folder = tmp_path_factory.mktemp("dist")
    run(*UV, "build", "--python", sys.executable, "--out-dir", folder, repository)
    return next(folder.glob("*.whl"))


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A new user's, with none of the checkout in reach. Only the downloads are shared."""
    folder = tmp_path / "home"
    folder.mkdir()
    CACHE.mkdir(parents=True, exist_ok=True)
    (folder / "cache").symlink_to(CACHE)
    monkeypatch.setenv("GPUFLEET_HOME", str(folder))
    monkeypatch.setenv("UV_CACHE_DIR", os.environ.get("UV_CACHE_DIR", str(CACHE / "uv")))
    outside = [each for each in os.get_exec_path() if not Path(each).is_relative_to(CHECKOUT)]
    monkeypatch.setenv("PATH", os.pathsep.join(outside))
    for name in ("PYTHONPATH", "VIRTUAL_ENV", "MAKEFLAGS", "MAKELEVEL"):
        monkeypatch.delenv(name, raising=False)
    return folder


def test_the_wheel_holds_the_whole_source_tree_and_nothing_else(repository, wheel):
    expected = {
        there + name.removeprefix(here)
        for name in run("git", "ls-files", cwd=repository).splitlines()
        for here, there in PACKED.items()
        if name.startswith(here)
    }
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected


def test_make_demo_answers_and_measures_in_a_fresh_clone(repository, home, tmp_path):
    clone = tmp_path / "clone"
    run("git", "clone", repository, clone)
    try:
        said = run("make", "demo", f"PYTHON={Path(sys.executable).resolve()}", cwd=clone)
    finally:
        run("make", "demo-stop", cwd=clone)
    story = ("GB", "third party", "pip install", "is ready", "Paris", "Mean TTFT", "# TYPE", "make demo-stop")
    places = [said.index(words) for words in story]
    assert places == sorted(places)
    assert not (home / "local").exists()


@pytest.mark.parametrize("origin", ["wheel", "git"])
@pytest.mark.slow
def test_installed_elsewhere_it_applies_the_quick_start(request, repository, home, tmp_path, origin):
    requirement = request.getfixturevalue("wheel") if origin == "wheel" else f"git+{repository.as_uri()}"
    python, gpufleet = tmp_path / "venv/bin/python", tmp_path / "venv/bin/gpufleet"
    run(*UV, "venv", "--python", Path(sys.executable).resolve(), tmp_path / "venv")
    run(*UV, "pip", "install", "--python", python, requirement)
    # The demo's test builds vLLM's environment anew. This one saves minutes with one that has run before.
    built, environments = cpu_vllm().venv, home / "local/pools/this-machine/environments"
    environments.mkdir(parents=True)
    (environments / built.name).symlink_to(built)

    run(gpufleet, "init", cwd=tmp_path)
    quickstart = tmp_path / "quickstart.yaml"
    try:
        run(gpufleet, "apply", "--yes", quickstart, cwd=tmp_path)
        (status,) = json.loads(run(gpufleet, "status", quickstart, "-o", "json", cwd=tmp_path))
        assert [replica["state"] for replica in status["replicas"]] == ["ready"]
        question = "What is the capital of France?"
        assert "Paris" in run(python, repository / "scripts/ask.py", quickstart, question, cwd=tmp_path)
    finally:
        run(gpufleet, "destroy", "--yes", quickstart, cwd=tmp_path)
    assert not (home / "local").exists()
