"""Load tests of a deployment on a real cluster: through the API server, and from a Job."""

import json
import subprocess

import pytest

from tests.lab.cluster_fleet import Fleet
from tests.lab.rig.system import wait_for

KEY = "marker-5e21d8"


@pytest.fixture
def fleet(cluster, namespace, tmp_path, monkeypatch):
    monkeypatch.setenv("KEY", KEY)
    fleet = Fleet(cluster, namespace, tmp_path)
    fleet.edit(
        profile={"env": {"STANDIN_ITL_MS": 2}},
        deployment={"replicas": 2, "secrets": {"VLLM_API_KEY": {"env": "KEY"}}, "pod": {"cpu": 0.01}},
    )
    fleet.apply()
    return fleet


def workers(fleet):
    return fleet.get("jobs,pods", "--selector=app.kubernetes.io/component=load-test")["items"]


def test_a_run_says_how_it_reached_the_pods_and_a_job_leaves_nothing(fleet):
    forwarded = json.loads(fleet.cli("bench", "-o", "json").stdout)
    assert (forwarded["via"], forwarded["completed"], forwarded["gpus"]) == ("API server", 80, 2)
    assert "through the API server" in forwarded["notes"][0]

    refused = fleet.cli("bench", "--job", check=False)
    assert "lacks the right to `create` `jobs`" in refused.stderr

    fleet.grant("rbac-bench.yaml")
    flags = ["--job", "--workers", "2", "--num-warmups", "4", "--save-detailed", "-o", "json"]
    result = json.loads(fleet.cli("bench", *flags).stdout)
    assert (result["via"], result["workers"], result["total_output_tokens"]) == ("job", 2, 80 * 32)
    assert [row["completed"] > 0 for row in result["servers"]] == [True, True]
    assert sum(map(len, result["itls"])) == 80 * 31
    wait_for(lambda: not workers(fleet), "the Job and its pods to go")


def test_the_load_stops_when_gpufleet_is_killed(fleet):
    def running():
        return sum(fleet.engine(pod, "stats")["running"] for pod in fleet.pods())

    fleet.grant("rbac-bench.yaml")
    with subprocess.Popen(
        fleet.command("bench", "--job", "--duration", "2m", "--output-len", "900")
    ) as bench:
        try:
            wait_for(lambda: running() == 8, "the load to start")
            assert KEY not in json.dumps(workers(fleet))
        finally:
            bench.kill()
    wait_for(lambda: workers(fleet)[0]["status"].get("succeeded") == 1, "the Job to finish")
    assert running() == 0
