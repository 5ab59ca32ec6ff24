"""A deployment's life on a real cluster: apply, update, scale, repair and destroy."""

import gzip
import json
import subprocess
import sys
from base64 import b64decode
from pathlib import Path

import pytest

from gpufleet.rollout.driver import open_driver
from tests.lab.cluster_fleet import MODEL, Fleet, stream, streaming_load
from tests.lab.rig.box import CHECKOUT
from tests.lab.rig.system import wait_for

AWKWARD = """{"a": "b c", "q": "it's \\"x\\"", "v": "$X $(HF_HOME) $$ %n {{ 7*7 }} é"}"""
MARKER = "marker-7f3a9c"


@pytest.fixture
def fleet(cluster, namespace, tmp_path):
    return Fleet(cluster, namespace, tmp_path)


def record_text(fleet):
    return gzip.decompress(
        b64decode(fleet.get("configmap/gpufleet-chat")["binaryData"]["record.json.gz"])
    ).decode()


def test_the_commands_carry_a_deployment_from_apply_to_destroy(fleet, monkeypatch):
    monkeypatch.setenv("KEY", MARKER)
    fleet.edit(deployment={"rollout": None})
    fleet.edit(
        profile={"args": {"chat-template": AWKWARD, "tensor-parallel-size": 2}, "env": {"ODD": AWKWARD}},
        deployment={"replicas": 2, "secrets": {"VLLM_API_KEY": {"env": "KEY"}}, "pod": {"cpu": 0.01}},
    )
    first = fleet.cli("apply", "--yes")
    assert first.stderr.count("generated a token") == 2
    assert "the answers gate passed on mi300x" in first.stderr
    launch = fleet.engine(fleet.pods()[0], "launch")
    assert launch["argv"][launch["argv"].index("--chat-template") + 1] == launch["env"]["ODD"] == AWKWARD
    assert launch["env"]["VLLM_API_KEY"] == MARKER
    assert not [name for name in launch["env"] if name.startswith("CHAT_")]  # no service links

    monkeypatch.delenv("KEY")  # as on a colleague's machine
    before = fleet.versions()
    assert "no changes" in fleet.cli("apply").stdout
    assert fleet.versions() == before
    (status,) = json.loads(fleet.cli("status", "-o", "json").stdout)
    found = [(each["state"], each["routed"], each["revision"], each["gpus"]) for each in status["replicas"]]
    assert found == [("ready", True, status["revision"], 2)] * 2
    logs = fleet.cli("logs").stdout
    assert all(f"{name} | " in logs for name in fleet.pod_names())
    stored = json.dumps(fleet.get("deployments,replicasets,pods,events")) + record_text(fleet)
    assert MARKER not in first.stdout + first.stderr + logs + stored

    old = fleet.pod_names()
    monkeypatch.setattr("gpufleet.plan.cluster.template._STARTUP_PERIOD", 3)  # as a later gpufleet might
    assert fleet.steps() == []
    fleet.edit(deployment={"replicas": 3})
    assert fleet.steps() == [("update", "Deployment/chat-mi300x")]
    fleet.apply()
    assert old < fleet.pod_names()
    assert len(json.loads(record_text(fleet))["deployments"]["chat"]["history"]) == 1

    fleet.cli("destroy", "--yes")
    assert fleet.versions() == {}


def test_an_update_under_streaming_load_loses_no_request(fleet):
    """The longest streams take 20 s. Before 0.18 vLLM cannot drain, so the pods of `old` do it."""
    fleet.edit(
        profile={"env": {"STANDIN_ITL_MS": 100}}, deployment={"replicas": 2, "rollout": {"maxUnavailable": 2}}
    )
    fleet.edit(
        "old",
        profile={"extends": "chat", "engine": {"version": "0.11.0"}, "env": {"STANDIN_VERSION": "0.11.0"}},
        deployment={"extends": "chat", "profile": "old"},
    )
    fleet.apply()
    addresses = [fleet.service_address(name) for name in ("chat", "old")]
    wait_for(lambda: all(stream(address, 1) == "complete" for address in addresses), "the Services")
    fleet.edit(profile={"engine": {"image": "localhost/standin:2"}})
    assert ["before stopping old ones" in step.detail for step in fleet.plan().steps] == [True, True]
    with streaming_load([(address, tokens) for address in addresses for tokens in (2, 10, 200)]) as endings:
        fleet.apply()
    pods = fleet.pods("chat") + fleet.pods("old")
    assert [fleet.engine(pod, "launch")["env"]["IMAGE_TAG"] for pod in pods] == ["2"] * 4
    assert len(endings) > 50
    assert set(endings) == {"complete"}


def test_an_update_with_every_gpu_taken_says_so_and_finishes(fleet):
    fleet.edit(profile={"args": {"tensor-parallel-size": 8}})
    fleet.apply()
    fleet.edit(profile={"args": {"max-model-len": 1024}})
    plan = fleet.plan()
    assert "stops 1 replica at a time first" in plan.steps[0].detail
    assert [(change.field, change.after) for change in plan.steps[0].changes] == [("--max-model-len", "1024")]
    assert "outage" in plan.warnings[0]
    fleet.apply()
    (pod,) = fleet.pods()
    assert "--max-model-len" in fleet.engine(pod, "launch")["argv"]
    assert fleet.steps() == []


def test_drift_is_shown_and_repaired_and_other_managers_keep_their_fields(fleet):
    fleet.apply()
    added = {"metadata": {"annotations": {"mesh/injected": "yes"}}, "spec": {"minReadySeconds": 1}}
    fleet.kubectl("patch", "deployment/chat-mi300x", "--field-manager=mesh", "--patch", json.dumps(added))
    assert fleet.steps() in ([], [("wait", "Deployment/chat-mi300x")])

    fleet.kubectl("set", "image", "deployment/chat-mi300x", "engine=localhost/standin:2")
    fleet.kubectl("scale", "deployment/chat-mi300x", "--replicas=2")
    fleet.kubectl("delete", "service/chat")
    service, workload = fleet.plan().steps
    assert (service.action, service.detail) == ("create", "drift: it is gone")
    assert "kubectl-set" in workload.detail
    assert {(change.field, change.before, change.after) for change in workload.changes} == {
        ("replicas", "2", "1"),
        ("engine.image", "localhost/standin:2", "localhost/standin:1"),
    }
    fleet.apply()
    assert [fleet.engine(pod, "launch")["env"]["IMAGE_TAG"] for pod in fleet.pods()] == ["1"]
    live = fleet.get("deployment/chat-mi300x")
    assert (live["metadata"]["annotations"]["mesh/injected"], live["spec"]["minReadySeconds"]) == ("yes", 1)
    assert fleet.steps() == []


@pytest.mark.slow
def test_an_autoscalers_count_survives_the_handover_and_later_writes(fleet):
    fleet.edit(deployment={"replicas": 2})
    fleet.apply()
    fleet.edit(deployment={"replicas": "external"})
    fleet.kubectl("label", "deployment/chat-mi300x", "app.kubernetes.io/name=other", "--overwrite")
    fleet.apply()
    assert len(fleet.pods()) == 2

    fleet.edit(deployment={"replicas": 1})
    fleet.kubectl("autoscale", "deployment/chat-mi300x", "--min=3", "--max=3")
    wait_for(lambda: len(fleet.pods()) == 3, "the autoscaler")
    fleet.kubectl("label", "deployment/chat-mi300x", "app.kubernetes.io/name=other", "--overwrite")
    assert "its count is left alone" in fleet.plan().warnings[0]
    fleet.apply()
    live = fleet.get("deployment/chat-mi300x")
    assert (live["spec"]["replicas"], live["metadata"]["labels"]["app.kubernetes.io/name"]) == (3, "vllm")


@pytest.mark.slow
def test_a_changed_secret_restarts_the_pods_wherever_it_is_kept(fleet, monkeypatch):
    references = {"OURS": {"env": "OURS"}, "THEIRS": {"kubernetesSecret": {"name": "vault", "key": "k"}}}
    fleet.edit(deployment={"secrets": references})
    assert [blocker.rpartition("; ")[2] for blocker in fleet.plan().blockers] == [
        "set $OURS",
        "chat: secret THEIRS: the namespace has no Secret vault",
    ]
    monkeypatch.setenv("OURS", "one")
    fleet.kubectl("create", "secret", "generic", "vault", "--from-literal=k=one")
    fleet.apply()
    fleet.kubectl("annotate", "secret/vault", "refreshed=now")
    assert fleet.steps() == []
    fleet.kubectl("patch", "secret/vault", "--patch", json.dumps({"stringData": {"k": "two"}}))
    assert fleet.plan().steps[0].detail.startswith("a secret changed")
    monkeypatch.setenv("OURS", "two")
    assert fleet.steps() == [("update", "Secret/chat-secrets"), ("restart", "Deployment/chat-mi300x")]
    fleet.apply()
    (environment,) = (fleet.engine(pod, "launch")["env"] for pod in fleet.pods())
    assert (environment["OURS"], environment["THEIRS"]) == ("two", "two")
    assert fleet.steps() == []


@pytest.mark.slow
def test_a_hung_engine_shows_in_status_and_a_tunnel_carries_long_streams_and_logs(fleet):
    fleet.apply()
    goal, (pod,) = fleet.goal(), fleet.pods()
    (replica,) = fleet.status().deployments[0].replicas
    with open_driver(goal.pool).connect(replica, goal.deployments[0].deployment) as endpoint:
        assert (endpoint.via, endpoint.model) == ("API server", MODEL)
        host, port = endpoint.url.removeprefix("http://").split(":")
        assert stream(host, 1500, int(port)) == "complete"
    with subprocess.Popen(fleet.command("logs", "--follow"), stdout=subprocess.PIPE, text=True) as follower:
        try:
            assert "APIServer" in follower.stdout.readline()
            assert follower.poll() is None
        finally:
            follower.kill()
    fleet.engine(pod, "fault", {"hang": True})
    assert fleet.status().deployments[0].replicas[0].state == "hung"


@pytest.mark.slow
def test_inside_a_pod_the_service_account_logs_in_and_engines_are_reached_directly(fleet):
    fleet.edit(pool={"kubernetes": {"kubeconfig": None}})
    (packages,) = Path(sys.prefix).glob("lib/python3*/site-packages")
    folders = sorted({str(packages), str(CHECKOUT), str(fleet.path.parent)})
    code = f"import site; site.addsitedir({str(packages)!r}); from gpufleet.cli.main import main; main()"
    container = {
        "name": "operator",
        "image": "localhost/standin:1",
        "command": ["python3", "-c", code, *fleet.command("apply", "--yes")[1:]],
        "volumeMounts": [
            {"name": f"v{n}", "mountPath": path, "readOnly": True} for n, path in enumerate(folders)
        ],
    }
    volumes = [{"name": f"v{n}", "hostPath": {"path": path}} for n, path in enumerate(folders)]
    spec = {
        "serviceAccountName": "gpufleet",
        "restartPolicy": "Never",
        "containers": [container],
        "volumes": volumes,
    }
    role = fleet.get("role/gpufleet")
    fleet.create(
        role | {"rules": [rule for rule in role["rules"] if rule["resources"] != ["pods/portforward"]]}
    )
    fleet.create({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "operator"}, "spec": spec})
    wait_for(
        lambda: fleet.get("pod/operator")["status"]["phase"] in ("Succeeded", "Failed"), "the run", interval=1
    )
    assert "generated a token" in fleet.kubectl("logs", "operator").stdout
