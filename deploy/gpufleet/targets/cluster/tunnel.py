"""Reaches a pod's port from outside the cluster, as `kubectl port-forward` does.

The API server's pod proxy is no use here: it keeps the Authorization header, and so the API key, for itself.
"""

import contextlib
import selectors
import socket
import socketserver
import ssl
import threading
from collections.abc import Iterator, Mapping
from http import HTTPStatus
from typing import Any

import websocket
from kubernetes.stream.ws_client import websocket_proxycare

from gpufleet.model.errors import FleetError, TransientError
from gpufleet.targets.cluster.client import CONNECT_SECONDS, READ_SECONDS, Call, Client

_DATA, _ERROR = 0, 1  # channels
_CHUNK_BYTES = 2**15


@contextlib.contextmanager
def forwarded(client: Client, pod: str, port: int) -> Iterator[int]:
    """A port on loopback. Each connection to it gets a WebSocket of its own."""
    _open(client, pod, port).shutdown()  # so that a refusal is an error here, and not a dropped connection

    class Relay(socketserver.BaseRequestHandler):
        def handle(self) -> None:
            with contextlib.suppress(FleetError, OSError, websocket.WebSocketException):
                remote = _open(client, pod, port)
                try:
                    _relay(self.request, remote, closed)
                finally:
                    remote.shutdown()

    closed = threading.Event()
    with _Server(("127.0.0.1", 0), Relay) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            closed.set()
            server.shutdown()


def is_reachable(address: str, port: int) -> bool:
    try:
        socket.create_connection((address, port), timeout=1).close()
    except OSError:
        return False
    return True


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 1024  # a load test opens all its connections at once


def _open(client: Client, pod: str, port: int) -> Any:
    return open_websocket(client, Call("get", "Pod", pod, "portforward"), {"ports": port})


def open_websocket(client: Client, call: Call, query: Mapping[str, Any]) -> Any:
    """To a pod's subresource. The first byte of each message names its channel."""
    configuration = client.login.configuration
    url = client.url(call, query).replace("http", "ws", 1)
    tls = {
        "cert_reqs": ssl.CERT_REQUIRED if configuration.verify_ssl else ssl.CERT_NONE,
        "ca_certs": configuration.ssl_ca_cert,
        "certfile": configuration.cert_file,
        "keyfile": configuration.key_file,
        "server_hostname": configuration.tls_server_name,
    }
    # The library's own helper would connect with no time limit.
    options: dict[str, Any] = websocket_proxycare({}, configuration, url, None)
    try:
        remote = websocket.create_connection(
            url,
            timeout=CONNECT_SECONDS,
            header=client.login.headers(),
            subprotocols=["v4.channel.k8s.io"],
            sslopt={name: value for name, value in tls.items() if value is not None},
            **options,
        )
    except websocket.WebSocketBadStatusException as error:
        body = error.resp_body or b""
        raise client.failure(call, error.status_code or HTTPStatus.BAD_GATEWAY, body) from error
    except (OSError, websocket.WebSocketException) as error:
        raise TransientError(f"Pod/{call.name}: {call.subresource} failed: {error}") from error
    remote.settimeout(READ_SECONDS)
    return remote


def _relay(local: socket.socket, remote: websocket.WebSocket, closed: threading.Event) -> None:
    """One thread serves both directions, because a TLS connection cannot be shared between two."""
    local.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or tokens would arrive in bunches
    far: Any = remote.sock
    greeted: set[int] = set()  # each channel opens with the port's number
    with selectors.DefaultSelector() as selector:
        selector.register(local, selectors.EVENT_READ)
        selector.register(far, selectors.EVENT_READ)
        while not closed.is_set():
            decrypted = isinstance(far, ssl.SSLSocket) and far.pending()
            ready = [far] if decrypted else [key.fileobj for key, _ in selector.select(timeout=1)]
            if local in ready:
                if not (data := local.recv(_CHUNK_BYTES)):
                    return
                remote.send_binary(bytes([_DATA]) + data)
            if far in ready and not _pass_on(remote, local, greeted):
                return


def _pass_on(remote: websocket.WebSocket, local: socket.socket, greeted: set[int]) -> bool:
    opcode, message = remote.recv_data(control_frame=True)
    if opcode != websocket.ABNF.OPCODE_BINARY or not message:
        return bool(opcode != websocket.ABNF.OPCODE_CLOSE)
    channel = message[0]
    payload = message[1:] if channel in greeted else message[3:]
    greeted.add(channel)
    if channel == _ERROR:
        return not payload
    local.sendall(payload)
    return True
