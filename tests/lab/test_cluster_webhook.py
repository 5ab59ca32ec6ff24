"""A real mutating webhook, which rewrites a field of gpufleet's and adds its own."""

import json
import ssl
import threading
from base64 import b64encode
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.lab.cluster_fleet import Fleet

CONTAINERS = "/spec/template/spec/containers"


class Mutator(BaseHTTPRequestHandler):
    def do_POST(self):
        review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        containers = review["request"]["object"]["spec"]["template"]["spec"]["containers"]
        names = [container["name"] for container in containers]
        patch = [
            {
                "op": "replace",
                "path": f"{CONTAINERS}/{names.index('engine')}/imagePullPolicy",
                "value": "Never",
            }
        ]
        if "proxy" not in names:
            patch.append(
                {
                    "op": "add",
                    "path": f"{CONTAINERS}/0",
                    "value": {"name": "proxy", "image": "localhost/standin:2"},
                }
            )
        response = {"uid": review["request"]["uid"], "allowed": True, "patchType": "JSONPatch"}
        response["patch"] = b64encode(json.dumps(patch).encode()).decode()
        body = json.dumps(
            {"apiVersion": review["apiVersion"], "kind": review["kind"], "response": response}
        ).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture
def _webhook(cluster, namespace):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(cluster.folder / "tls.crt", cluster.folder / "tls.key")
    with ThreadingHTTPServer((cluster.node_address, 0), Mutator) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hook = {
            "name": "mesh.example.com",
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "clientConfig": {
                "url": f"https://{cluster.node_address}:{server.server_port}",
                "caBundle": b64encode((cluster.folder / "tls.crt").read_bytes()).decode(),
            },
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}},
            "rules": [
                {
                    "apiGroups": ["apps"],
                    "apiVersions": ["v1"],
                    "resources": ["deployments"],
                    "operations": ["CREATE", "UPDATE"],
                }
            ],
        }
        kind = {"apiVersion": "admissionregistration.k8s.io/v1", "kind": "MutatingWebhookConfiguration"}
        cluster.apply(kind | {"metadata": {"name": namespace}, "webhooks": [hook]})
        yield
        cluster.kubectl("delete", "mutatingwebhookconfiguration", namespace)
        server.shutdown()


@pytest.mark.usefixtures("_webhook")
def test_what_a_webhook_does_is_no_drift_and_survives_an_update(cluster, namespace, tmp_path):
    fleet = Fleet(cluster, namespace, tmp_path)
    for length in (1024, 2048):
        fleet.edit(profile={"args": {"max-model-len": length}}, deployment={"replicas": 0})
        fleet.apply()
        proxy, engine = fleet.get("deployment/chat-mi300x")["spec"]["template"]["spec"]["containers"]
        assert (proxy["name"], engine["imagePullPolicy"], str(length) in engine["args"]) == (
            "proxy",
            "Never",
            True,
        )
        assert fleet.steps() == []
