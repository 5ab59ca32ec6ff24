import json

from tests.documents import document, pool, profile, write

LOAD = document("LoadTest", "chat", concurrency=[1, 8])


def sweep(**spec):
    return document("Sweep", "s", profiles=["model"], **spec)


def test_without_dry_run_the_command_says_that_it_cannot_run_sweeps(gpufleet):
    status, listed, said = gpufleet("sweep", "any.yaml")
    assert (status, listed, "running sweeps is not available" in said) == (2, "", True)


def test_a_dry_run_lists_each_run_on_the_pools_hardware(gpufleet, tmp_path):
    documents = profile(), LOAD, pool(local={}, hardware="mi300x")
    path = write(
        tmp_path / "f.yaml", *documents, sweep(loadTest="chat", pool="rack", matrix={"args": {"tp": [2]}})
    )
    assert json.loads(gpufleet("sweep", path, "--dry-run", "--offline", "-o", "json")[1])[1] == {
        "sweep": "s",
        "kind": "serving",
        "profile": "model",
        "hardware": "mi300x",
        "gpus": 2,
        "matrix": {"args": {"tensor-parallel-size": 2}, "env": {}, "host": {}},
        "workload": {"loadTest": "chat", "concurrency": 8},
        "skipped": False,
        "reason": None,
    }
    _, table, said = gpufleet("sweep", path, "--dry-run", "--offline")
    assert (table.count("tensor-parallel-size=2"), "2 serving" in said) == (2, True)


def test_a_sweep_needs_work_and_a_dry_run_needs_hardware(gpufleet, tmp_path):
    status, _, said = gpufleet("sweep", write(tmp_path / "f.yaml", profile(), sweep()), "--dry-run")
    assert (status, "some work" in said) == (2, True)
    status, _, said = gpufleet(
        "sweep", write(tmp_path / "f.yaml", profile(), LOAD, sweep(loadTest="chat")), "--dry-run"
    )
    assert (status, "--hardware" in said) == (2, True)


def test_a_run_that_preflight_refuses_is_listed_as_skipped(gpufleet, tmp_path):
    matrix = {"args": {"max-model-len": [512, 4096], "swap-space": [None, 4]}}
    documents = profile(engine={"version": "0.27.1"}), LOAD
    path = write(
        tmp_path / "f.yaml", *documents, sweep(loadTest="chat", accuracy=[{"task": "t"}], matrix=matrix)
    )
    runs = json.loads(
        gpufleet("sweep", path, "--dry-run", "--offline", "--hardware", "h100", "-o", "json")[1]
    )
    kept = {(*run["matrix"]["args"].values(), run["kind"]) for run in runs if not run["skipped"]}
    assert (len(runs), kept) == (
        12,
        {(512, None, "accuracy"), (4096, None, "serving"), (4096, None, "accuracy")},
    )
    assert "[flag-removed]" in runs[-1]["reason"]
