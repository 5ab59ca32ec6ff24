"""Gated rollouts on a real cluster: canaries, undo, rollback, and what is fetched first."""

from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from itertools import pairwise

import pytest

from gpufleet.model.errors import FleetError
from gpufleet.targets.cluster.lease import LockLostError
from tests import standin
from tests.lab.cluster_fleet import MI300X, MODEL, QUICK_GATES, Fleet, stream, streaming_load
from tests.lab.rig.system import wait_for

BAD = {"env": {"STANDIN_NONSENSE": 1}}


@pytest.fixture
def fleet(cluster, namespace, tmp_path):
    fleet = Fleet(cluster, namespace, tmp_path)
    fleet.edit(deployment={"rollout": {"gates": QUICK_GATES}})
    return fleet


def revisions(fleet):
    return [(each.revision, each.routed) for each in fleet.status().deployments[0].replicas]


def deployed(fleet):
    fleet.apply()
    return fleet.recorded().last_good.revision


def workloads(fleet):
    return {item["metadata"]["name"]: item["spec"]["replicas"] for item in fleet.get("deployments")["items"]}


def test_a_client_would_notice_the_bad_revision():
    with standin.serve(model=MODEL, nonsense=1) as server:
        assert stream("127.0.0.1", 2, server.port) == "nonsense"


@pytest.mark.parametrize("spare", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_bad_and_a_good_rollout_under_load_lose_no_request_and_none_reaches_the_bad_canary(fleet, spare):
    fleet.cluster.set_node(MI300X, {"amd.com/gpu": 3 + spare})
    fleet.edit(profile={"env": {"STANDIN_ITL_MS": 4}}, deployment={"replicas": 3})
    first, old, address = deployed(fleet), fleet.pod_names(), fleet.service_address()
    wait_for(lambda: stream(address, 1) == "complete", "the Service")
    with streaming_load([(address, tokens) for tokens in (10, 50, 1500)]) as endings:
        fleet.edit(profile=BAD)
        assert ("replaces 1 replica" in fleet.plan().steps[0].detail) == (not spare)
        outcome = fleet.attempt()
        assert [(each.gate, each.verdict) for each in outcome.gates] == [("answers", "fail")]
        assert (len(outcome.failures), outcome.restored) == (1, {"chat": first})
        assert (revisions(fleet), len(old & fleet.pod_names())) == ([(first, True)] * 3, 2 + spare)
        assert fleet.steps(unattended=True) == []

        fleet.events.clear()
        fleet.edit(profile={"env": {"STANDIN_NONSENSE": None}, "engine": {"image": "localhost/standin:2"}})
        second = deployed(fleet)
    assert (set(endings), len(endings) > 100) == ({"complete"}, True)
    assert (revisions(fleet), workloads(fleet)) == ([(second, True)] * 3, {"chat-mi300x": 3})
    assert sum(" is ready on " in event for event in fleet.events) == 3  # the canary is one of them
    assert (fleet.verdicts(), fleet.steps()) == (["good", "failed", "good"], [])


@pytest.mark.slow
def test_a_rollback_takes_over_from_a_controller_and_holds_until_resume(fleet):
    """With every GPU taken, and through revisions A, B, A and B."""
    fleet.edit(profile={"args": {"tensor-parallel-size": 8}})
    first = deployed(fleet)
    fleet.edit(profile={"args": {"max-model-len": 4096}})
    assert "outage" in fleet.plan().warnings[0]
    second = deployed(fleet)

    fleet.edit(profile={"env": {"STANDIN_LOAD_SECONDS": 200}})
    with ThreadPoolExecutor() as threads:
        controller = threads.submit(fleet.attempt, unattended=True)
        wait_for(lambda: workloads(fleet) == {"chat-mi300x": 0, "chat-mi300x-canary": 1}, "the canary")
        with pytest.raises(FleetError, match="is locked by"):
            fleet.apply()
        outcome = fleet.apply(rollback=first)
        assert isinstance(controller.exception(30), LockLostError)
    assert (outcome.gates, revisions(fleet), workloads(fleet)) == ((), [(first, True)], {"chat-mi300x": 1})
    assert (fleet.status().deployments[0].pinned, fleet.steps(unattended=True)) == (first, [])
    assert ("gate", "Deployment/chat-mi300x-canary") in fleet.steps(resume=True)
    assert fleet.verdicts() == ["good", "good", "superseded", "good"]

    fleet.edit(profile={"env": None})
    fleet.apply(skip_gates=True)
    assert (revisions(fleet), fleet.recorded().pinned) == ([(second, True)], None)


@pytest.mark.slow
def test_the_performance_gate_loads_from_a_job_with_the_baseline_out_of_traffic(fleet):
    fleet.grant("rbac-bench.yaml")
    fleet.edit(profile={"env": {"STANDIN_ITL_MS": 2}}, deployment={"replicas": 2})
    first = deployed(fleet)
    fleet.edit(
        load={"inputLen": 8, "outputLen": 64, "concurrency": 2, "numPrompts": 8},
        profile={"env": {"STANDIN_ITL_MS": 20}},
        deployment={"rollout": {"gates": {"answers": False, "loadTest": "chat"}}},
    )
    during = []

    def look(subject, text):
        if text and text.endswith("run 2"):
            routed = [pod["metadata"]["labels"].get("gpufleet/traffic") == "enabled" for pod in fleet.pods()]
            during.append((sorted(routed), bool(fleet.get("jobs")["items"])))

    fleet.events.waiting = look
    assert [(each.gate, each.verdict) for each in fleet.attempt().gates] == [("performance", "fail")]
    assert during == [([False, False, True], True)] * 2
    assert revisions(fleet) == [(first, True)] * 2


HUB_CLIENT = """
import os, pathlib
def snapshot_download(repo_id, **options):
    if repo_id == "org/absent":
        raise OSError("404 Repository Not Found")
    folder = pathlib.Path(os.environ["HF_HOME"], repo_id)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.safetensors").write_text(os.environ["HF_TOKEN"])
    return folder
"""


def test_nothing_stops_until_the_image_and_the_weights_are_on_the_node(
    fleet, registry, tmp_path, monkeypatch
):
    monkeypatch.setenv("TOKEN", "value")
    modules, cache = tmp_path / "modules", tmp_path / "cache"
    modules.mkdir()
    (modules / "vllm.py").touch()
    (modules / "huggingface_hub.py").write_text(HUB_CLIENT)
    fleet.edit(
        profile={
            "args": {"tensor-parallel-size": 8},
            "env": {"PYTHONPATH": str(modules)},
            "mounts": [{"host": str(modules)}],
        },
        pool={"weightCache": str(cache)},
        deployment={"secrets": {"HF_TOKEN": {"env": "TOKEN"}}, "rollout": {"gates": {"answers": False}}},
    )
    fleet.apply()
    old = fleet.pod_names()
    fleet.edit(profile={"engine": {"image": f"{registry.address}/standin@sha256:{'0' * 64}"}})
    assert "cannot be pulled" in fleet.attempt().failures[0].message
    draft = {"speculative-config": {"model": "org/absent", "num_speculative_tokens": 1}}
    fleet.edit(profile={"engine": {"image": "localhost/standin:1"}, "args": draft})
    assert "org/absent cannot be fetched: 404" in fleet.attempt().failures[0].message
    assert (fleet.pod_names(), (cache / "huggingface/org/model/model.safetensors").read_text()) == (
        old,
        "value",
    )


@pytest.mark.slow
def test_engines_on_one_node_take_turns_to_load(fleet):
    rollout = {"maxStartingPerHost": 1, "gates": {"answers": False}}
    fleet.edit(profile={"env": {"STANDIN_LOAD_SECONDS": 3}}, deployment={"replicas": 2, "rollout": rollout})
    fleet.apply()
    states = (pod["status"]["containerStatuses"][0]["state"] for pod in fleet.pods())
    starts = sorted(datetime.fromisoformat(state["running"]["startedAt"]) for state in states)
    assert [(later - earlier).total_seconds() >= 3 for earlier, later in pairwise(starts)] == [True]
