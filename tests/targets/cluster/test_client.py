"""The client against a scripted server, for the answers that a real one gives too seldom."""

import json
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from gpufleet.model.errors import FleetError, InputError, TransientError
from gpufleet.spec.cluster import KubernetesCluster
from gpufleet.targets.cluster import client, login
from gpufleet.targets.cluster.client import Client
from gpufleet.targets.cluster.record import read_record

SERVICE = {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "chat"}}
STALL = (0, None)


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.path, self.headers.get("Authorization")))
        status, body = self.server.replies.pop(0)
        if not status:
            time.sleep(0.5)
            return
        self.send_response(status)
        self.end_headers()
        self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

    do_GET = do_POST = do_PATCH = answer  # noqa: N815

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.replies = [], []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def cluster(server, tmp_path):
    def make(user=None, **fields):
        config = {
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "c", "user": "u", "namespace": "llm"}}],
            "clusters": [{"name": "c", "cluster": {"server": f"http://127.0.0.1:{server.server_port}"}}],
            "users": [{"name": "u", "user": user or {"token": "t"}}],
        }
        (tmp_path / "config").write_text(json.dumps(config))
        return KubernetesCluster(kubeconfig=str(tmp_path / "config"), **fields)

    return make


def plugin(code):
    return {"exec": {"apiVersion": "v1", "command": sys.executable, "args": ["-c", code]}}


def test_a_dry_run_is_asked_for_in_the_url(server, cluster):
    server.replies = [(200, {}), (200, {})]
    api = Client(cluster())
    api.apply(SERVICE, dry_run=True)
    api.apply(SERVICE)
    real = "/api/v1/namespaces/llm/services/chat?fieldManager=gpufleet&fieldValidation=Strict&force=true"
    assert [path for path, _ in server.requests] == [f"{real}&dryRun=All", real]


def test_a_stalled_read_is_tried_again_and_a_stalled_create_is_not(server, cluster, monkeypatch):
    monkeypatch.setattr(client, "READ_SECONDS", 0.2)
    server.replies = [STALL, (503, {}), (200, SERVICE), STALL]
    api = Client(cluster())
    assert api.get("Service", "chat") == SERVICE
    with pytest.raises(TransientError, match="of context test does not answer"):
        api.create(SERVICE)
    assert len(server.requests) == 4


def test_refused_credentials_are_fetched_once_more_and_then_the_plugin_is_named(server, cluster):
    code = """import os; print('{"apiVersion": "v1", "kind": "x", "status": {"token": %d}}' % os.getpid())"""
    server.replies = [(401, {}), (401, {})]
    with pytest.raises(FleetError, match=f"credential plugin {sys.executable}"):
        Client(cluster(plugin(code))).list("Pod")
    assert len({token for _, token in server.requests}) == 2


@pytest.mark.parametrize(
    ("code", "said"),
    [
        ("raise SystemExit('session expired')", "session expired"),
        ("import time; time.sleep(2)", "no credentials came"),
    ],
)
def test_a_plugin_that_fails_or_hangs_is_an_error(cluster, monkeypatch, code, said):
    monkeypatch.setattr(login, "PLUGIN_SECONDS", 0.2 if "sleep" in code else 30)
    with pytest.raises(FleetError, match=said):
        Client(cluster(plugin(code)))


def test_a_misspelt_context_is_not_replaced_by_the_current_one(cluster):
    with pytest.raises(InputError, match='no context "tst"; did you mean "test"'):
        Client(cluster(context="tst"))


@pytest.mark.parametrize(
    "text", ["", "[1]", "just text", "users: [{token: marker]", "contexts: [{token: marker}]"]
)
def test_a_broken_kubeconfig_is_named_and_not_quoted(tmp_path, text):
    (tmp_path / "config").write_text(text)
    with pytest.raises(InputError, match=str(tmp_path)) as raised:
        Client(KubernetesCluster(kubeconfig=str(tmp_path / "config")))
    assert "marker" not in str(raised.value)


def test_a_named_context_never_falls_back_to_the_pods_own_cluster(tmp_path, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "absent"))
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    with pytest.raises(InputError, match="there is no kubeconfig at"):
        Client(KubernetesCluster(context="prod"))


@pytest.mark.parametrize(
    ("reply", "said"),
    [
        (b"<html>", "is it a Kubernetes API server"),
        ({"kind": "ConfigMap", "metadata": {"name": "gpufleet-a"}}, "not made by gpufleet"),
        (
            {
                "kind": "ConfigMap",
                "metadata": {"name": "gpufleet-a", "labels": {"gpufleet/pool": "a"}},
                "binaryData": {"record.json.gz": "AAAA"},
            },
            "damaged",
        ),
    ],
)
def test_a_record_that_cannot_be_trusted_is_an_error(server, cluster, reply, said):
    server.replies = [(200, reply)]
    with pytest.raises(FleetError, match=said):
        read_record(Client(cluster()), "a")
