"""A completions server that streams at a fixed pace and records what it really sent. Linux only.

It is not the tests' stand-in engine: it does one thing, cheaply enough to hold 1,024 streams on one
core. `GET /sent` returns the medians since the last call, which is what a perfect client would report.
"""

import json
import re
import select
import socket
import statistics
import struct
import sys
import time
from array import array
from collections import deque

FIRST_TOKEN_SECONDS = 0.1
TOKEN_SECONDS = 0.02
SO_TIMESTAMPNS = 35
# Of several lengths, and some with escapes, as a model's are.
TEXTS = [" the", " capital", " of", " France", ",", " is", " a", " well", "-known", " city", ".", "\n"]
TEXTS += [" It", " has", ' "', "museums", " and", " café", "s", " throughout", " its", " 20", " districts"]


def chunk(event: object) -> bytes:
    text = event if isinstance(event, str) else json.dumps(event, separators=(",", ":"), ensure_ascii=False)
    data = f"data: {text}\n\n".encode()
    return b"%x\r\n%b\r\n" % (len(data), data)


def event(model: str, text: str | None, finish: str | None = None, **rest: object) -> bytes:
    choice = {"index": 0, "text": text, "logprobs": None, "finish_reason": finish, "stop_reason": None}
    choices = [] if text is None else [{**choice, "prompt_token_ids": None, "token_ids": None}]
    head = {"id": "cmpl-8c05688327f676b3", "object": "text_completion", "created": 1798194461}
    return chunk({**head, "model": model, "choices": choices, **rest})


class Client:
    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.received = b""
        self.closing = False
        self.asked_at = self.sent_at = 0.0
        self.wanted = self.sent = 0


class PacedServer:
    def __init__(self, model: str) -> None:
        self.model = model
        self.tokens = [event(model, text) for text in TEXTS]
        self.listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
        self.listener.setblocking(False)
        self.listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.listener.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMPNS, 1)
        self.poller = select.epoll()
        self.poller.register(self.listener, select.EPOLLIN)
        self.clients: dict[int, Client] = {}
        # Each pause is constant, so first in is first due.
        self.starting: deque[tuple[float, Client]] = deque()
        self.running: deque[tuple[float, Client]] = deque()
        self.ttfts, self.gaps = array("d"), array("d")

    def serve(self) -> None:
        while True:
            due = min((queue[0][0] for queue in (self.starting, self.running) if queue), default=None)
            for fd, _ in self.poller.poll(-1 if due is None else max(0.0, due - time.time()), 64):
                if fd in self.clients:
                    self.read(self.clients[fd])
                else:
                    self.accept()
            now = time.time()
            for queue in (self.starting, self.running):
                while queue and queue[0][0] <= now:
                    self.send_token(queue.popleft()[1], now)

    def accept(self) -> None:
        for _ in range(64):
            try:
                connection = self.listener.accept()[0]
            except BlockingIOError:
                return
            self.clients[connection.fileno()] = Client(connection)
            self.poller.register(connection, select.EPOLLIN)

    def close(self, client: Client) -> None:
        self.clients.pop(client.socket.fileno(), None)
        client.socket.close()

    def read(self, client: Client) -> None:
        try:
            data, ancillary, _, _ = client.socket.recvmsg(1 << 16, 32)
        except OSError:
            data = b""
        if not data:
            self.close(client)
            return
        client.received += data
        head, found, body = client.received.partition(b"\r\n\r\n")
        length = re.search(rb"content-length: *(\d+)", head.lower())
        if found and len(body) >= (int(length[1]) if length else 0):
            # The kernel's time of arrival, so that our own backlog is not blamed on the client.
            seconds, nanoseconds = struct.unpack("@ll", ancillary[0][2]) if ancillary else (time.time(), 0)
            client.asked_at, client.received = seconds + nanoseconds * 1e-9, b""
            client.closing = b"connection: close" in head.lower()
            self.answer(client, head.split()[1].decode(), body)

    def answer(self, client: Client, path: str, body: bytes) -> None:
        if path == "/v1/completions":
            client.wanted, client.sent = json.loads(body)["max_tokens"], 0
            head = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n"
            client.socket.sendall(head + b"connection: close\r\n" * client.closing + b"\r\n")
            self.starting.append((time.time() + FIRST_TOKEN_SECONDS, client))
            return
        reply: object = None
        if path == "/v1/models":
            reply = {"object": "list", "data": [{"id": self.model, "root": self.model}]}
        elif path == "/sent":
            reply = {"tokens": len(self.ttfts) + len(self.gaps)} | {
                f"median_{name}_ms": statistics.median(values or [0]) * 1000
                for name, values in (("ttft", self.ttfts), ("itl", self.gaps))
            }
            self.ttfts, self.gaps = array("d"), array("d")
        data, status = json.dumps(reply).encode(), b"200 OK" if reply else b"404 Not Found"
        head = b"HTTP/1.1 %b\r\ncontent-type: application/json\r\nconnection: close\r\n" % status
        client.socket.sendall(head + b"content-length: %d\r\n\r\n%b" % (len(data), data))
        self.close(client)

    def send_token(self, client: Client, step_time: float) -> None:
        client.sent += 1
        last = client.sent == client.wanted
        data = event(self.model, ".", "length") if last else self.tokens[client.sent % len(self.tokens)]
        now = time.time()
        try:
            client.socket.sendall(data)
            if last:
                usage = {
                    "prompt_tokens": 32,
                    "total_tokens": 32 + client.sent,
                    "completion_tokens": client.sent,
                }
                client.socket.sendall(event(self.model, None, usage=usage) + chunk("[DONE]") + b"0\r\n\r\n")
        except OSError:
            return
        if client.sent == 1:
            self.ttfts.append(now - client.asked_at)
        else:
            self.gaps.append(now - client.sent_at)
        client.sent_at = now
        if not last:
            self.running.append((step_time + TOKEN_SECONDS, client))
        elif client.closing:
            self.close(client)


if __name__ == "__main__":
    server = PacedServer(sys.argv[1])
    print(server.listener.getsockname()[1], flush=True)
    server.serve()
