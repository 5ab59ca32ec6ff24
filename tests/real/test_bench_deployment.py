"""`gpufleet bench` against a deployment that the real local pool has started."""

import json
import subprocess
import sys

from gpufleet.cli import bench_run
from tests import standin

GPUFLEET = [sys.executable, "-m", "gpufleet"]


def test_a_whole_deployment_is_tested_with_its_key(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("GPUFLEET_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("KEY", "marker-91c4")
    deployment = {"profile": "chat", "pool": "chat", "replicas": 2, "port": standin.free_port()}
    specs = {
        "ModelProfile": {"model": str(tmp_path), "engine": {"command": standin.COMMAND, "version": "0.32.0"}},
        "Pool": {"local": {}, "hardware": "cpu"},
        "ModelDeployment": {**deployment, "secrets": {"VLLM_API_KEY": {"env": "KEY"}}},
    }
    head = {"apiVersion": "gpufleet/v1", "metadata": {"name": "chat"}}
    path = tmp_path / "fleet.yaml"
    path.write_text(
        "\n---\n".join(json.dumps({**head, "kind": kind, "spec": x}) for kind, x in specs.items())
    )
    try:
        subprocess.run([*GPUFLEET, "apply", path, "--yes", "--offline"], check=True)
        assert bench_run.run([str(path), "-o", "json"]) == 0
    finally:
        subprocess.run([*GPUFLEET, "destroy", path, "--yes"], check=True)
    printed = capsys.readouterr()
    result = json.loads(printed.out)
    assert (result["deployment"], result["completed"], result["total_output_tokens"]) == ("chat", 80, 80 * 32)
    assert [row["completed"] > 0 for row in result["servers"]] == [True, True]
    assert "marker-91c4" not in printed.out + printed.err
