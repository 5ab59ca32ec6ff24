"""Objects against a real API server: examples, pins, GPU types and scale."""

import json
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib import resources

import pytest

from gpufleet.targets.cluster import client
from tests.lab.cluster_fleet import MI355X, Fleet
from tests.lab.rig.system import run, wait_for

EXAMPLES = sorted((resources.files("gpufleet.manifests") / "examples").glob("kubernetes*.yaml"))


@pytest.fixture
def fleet(cluster, namespace, tmp_path):
    return Fleet(cluster, namespace, tmp_path)


@pytest.fixture
def hub():
    """Answers every model with `hub.commit`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"sha": server.commit}).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_an_examples_render_passes_the_servers_strict_dry_run(fleet, example):
    rendered = run("gpufleet", "render", example, "--to=kubernetes").stdout.replace(
        "namespace: llm", f"namespace: {fleet.namespace}"
    )
    flags = ("--server-side", "--dry-run=server", "--validate=strict", "--warnings-as-errors", "--filename=-")
    assert "deployment.apps/" in fleet.kubectl("apply", *flags, input=rendered).stdout


@pytest.mark.slow
def test_rendered_objects_serve_in_a_baseline_namespace_and_stay_their_appliers(fleet):
    fleet.cluster.kubectl(
        "label", "namespace", fleet.namespace, "pod-security.kubernetes.io/enforce=baseline"
    )
    no_cache = {"volumes": [{"name": "cache", "hostPath": None, "emptyDir": {}}]}
    fleet.edit(pool={"hardware": "mi300x"}, deployment={"pod": {"patch": {"spec": no_cache}}})
    rendered = fleet.cli("render", "--to=kubernetes").stdout
    fleet.kubectl("apply", "--server-side", "--field-manager=flux", "--filename=-", input=rendered)
    wait_for(
        lambda: [each.state for each in fleet.status().deployments[0].replicas] == ["ready"],
        "a replica",
        60,
        1,
    )
    assert all("(flux)" in blocker for blocker in fleet.plan().blockers)
    assert len(fleet.plan().blockers) == 3


@pytest.mark.slow
def test_an_image_and_a_model_stay_pinned_until_refresh(fleet, registry, images, hub):
    def running():
        launches = [fleet.engine(pod, "launch") for pod in fleet.pods()]
        return [
            (each["env"]["IMAGE_TAG"], each["argv"][each["argv"].index("--revision") + 1])
            for each in launches
        ]

    digest, hub.commit = registry.publish("moving:latest", images.standin1), "a" * 40
    mirrors = {"registry": registry.address, "hubEndpoint": f"http://127.0.0.1:{hub.server_port}"}
    fleet.edit(profile={"engine": {"image": "example.com/moving:latest"}}, pool={"mirrors": mirrors})
    fleet.apply(offline=False)
    assert fleet.pods()[0]["spec"]["containers"][0]["image"] == f"{registry.address}/moving@{digest}"
    old = fleet.pod_names()
    fleet.apply(offline=False, refresh=True)
    assert fleet.pod_names() == old

    registry.publish("moving:latest", images.standin2)
    hub.commit = "b" * 40
    fleet.edit(deployment={"replicas": 2, "rollout": {"maxUnavailable": 2}})
    fleet.apply(offline=False)
    assert running() == [("1", "a" * 40)] * 2
    fleet.apply(offline=False, refresh=True)
    assert running() == [("2", "b" * 40)] * 2
    assert fleet.steps() == []


@pytest.mark.slow
def test_two_gpu_types_get_their_own_launch_and_nodes_behind_one_service(fleet, monkeypatch):
    """The second node has no kubelet, so its pod is scheduled and never starts."""
    monkeypatch.setattr("gpufleet.rollout.cluster.pinning._PICKUP_SECONDS", 1)
    fleet.cluster.add_fake_node("node2", MI355X, {"amd.com/spx_nps1": 8})
    overrides = [{"when": {"gpu": "mi355x"}, "args": {"tensor-parallel-size": 4}, "startTimeout": "8s"}]
    fleet.edit(
        profile={"args": {"tensor-parallel-size": 8}, "overrides": overrides}, deployment={"replicas": 4}
    )
    assert "room for 3" in fleet.plan().blockers[0]
    fleet.edit(deployment={"replicas": 3})
    (failure,) = fleet.attempt().failures
    assert failure.subject.startswith("chat-mi355x-")
    selector = ",".join(map("=".join, fleet.get("service/chat")["spec"]["selector"].items()))
    pods = fleet.get("pods", f"--selector={selector}")["items"]
    assert sorted(
        (pod["spec"]["nodeName"], *pod["spec"]["containers"][0]["resources"]["limits"].items())
        for pod in pods
    ) == [
        ("node1", ("amd.com/gpu", "8")),
        ("node2", ("amd.com/spx_nps1", "4")),
        ("node2", ("amd.com/spx_nps1", "4")),
    ]


@pytest.mark.parametrize("count", [20, pytest.param(200, marks=pytest.mark.slow)])
def test_an_apply_with_nothing_to_do_makes_the_same_few_reads_at_any_size(fleet, monkeypatch, count):
    monkeypatch.setenv("TOKEN", "value")
    monkeypatch.setattr(client, "PAGE_SIZE", count // 2)
    fleet.edit(deployment={"replicas": 0, "secrets": {"HF_TOKEN": {"env": "TOKEN"}}})
    for number in range(1, count):
        fleet.edit(f"chat{number}", deployment={"extends": "chat"})
    fleet.apply()
    calls, send = Counter(), client.Client._send

    def counted(self, call, *rest):
        calls[call.verb] += 1
        return send(self, call, *rest)

    monkeypatch.setattr(client.Client, "_send", counted)
    assert fleet.steps() == []
    assert calls == {"get": 1, "list": 12}  # eight lists, four of which have two pages
