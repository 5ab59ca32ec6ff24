"""A read-only image registry on the box's address, which every container engine in the lab trusts."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.lab.rig.images import digest_of
from tests.lab.rig.seal import BOX_ADDRESS

PORT = 5000
REGISTRY_ADDRESS = f"{BOX_ADDRESS}:{PORT}"
_OCI = "application/vnd.oci.image"
_MANIFEST = f"{_OCI}.manifest.v1+json"


class Registry:
    address = REGISTRY_ADDRESS

    def __init__(self):
        self.requests = []  # "GET /v2/...", in order of arrival
        self._server = ThreadingHTTPServer((BOX_ADDRESS, PORT), _Handler)
        self._server.requests = self.requests
        self._server.content = {"/v2/": ("application/json", "", b"{}")}
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def publish(self, reference, image):
        """Serve `image` as `repository:tag` and return its digest. A moved tag's old digest stays."""
        repository, tag = reference.rsplit(":", 1)
        manifest = {
            "schemaVersion": 2,
            "mediaType": _MANIFEST,
            "config": self._add_blob(repository, f"{_OCI}.config.v1+json", image.config),
            "layers": [self._add_blob(repository, f"{_OCI}.layer.v1.tar", layer) for layer in image.layers],
        }
        body = json.dumps(manifest).encode()
        digest = digest_of(body)
        for name in (tag, digest):
            self._server.content[f"/v2/{repository}/manifests/{name}"] = (_MANIFEST, digest, body)
        return digest

    def _add_blob(self, repository, media_type, data):
        digest = digest_of(data)
        self._server.content[f"/v2/{repository}/blobs/{digest}"] = ("application/octet-stream", digest, data)
        return {"mediaType": media_type, "digest": digest, "size": len(data)}

    def close(self):
        self._server.shutdown()
        self._server.server_close()


class _Handler(BaseHTTPRequestHandler):
    timeout = 30

    def handle(self):
        # Engines try TLS first. Hanging up sends them to plain HTTP at once.
        if self.rfile.peek(1)[:1] != b"\x16":
            super().handle()

    def do_GET(self):
        self.wfile.write(self._send_headers())

    def do_HEAD(self):
        self._send_headers()

    def _send_headers(self):
        path = self.path.partition("?")[0]
        self.server.requests.append(f"{self.command} {path}")
        found = self.server.content.get(path)
        kind = "blob" if "/blobs/" in path else "manifest"
        error = {"errors": [{"code": f"{kind.upper()}_UNKNOWN", "message": f"{kind} unknown"}]}
        media_type, digest, body = found or ("application/json", "", json.dumps(error).encode())
        self.send_response(200 if found else 404)
        self.send_header("Docker-Distribution-API-Version", "registry/2.0")
        self.send_header("Content-Type", media_type)
        self.send_header("Content-Length", str(len(body)))
        if digest:
            self.send_header("Docker-Content-Digest", digest)
        self.end_headers()
        return body

    def log_message(self, *_):
        pass
