"""Carries out the judgement's calls with the standard library."""

from __future__ import annotations

import contextlib
import http.client
import socket
import ssl
import threading
import time
from urllib.parse import urlsplit

from .judgement import MAX_REPLY_BYTES, SILENCE, Call, Health, Judge, Reply, no_connection
from .progress import read_progress

__all__ = ["Health", "is_idle", "probe", "tls_context"]


def probe(url: str, model: str | None, api_key: str | None, timeout: float, verify: bool = False) -> Health:
    """`verify` is for a URL that a user gave. Our own replicas' certificates name no loopback or tunnel."""
    judge = Judge(model, api_key)
    steps, reply = judge.examine(timeout), None
    try:
        while True:
            step = steps.send(reply)
            if isinstance(step, Call):
                reply = _call(url, step, judge.headers, verify)
            else:
                time.sleep(step)
    except StopIteration as end:
        health: Health = end.value
        return health


def is_idle(url: str) -> bool:
    """Whether the engine has no request to finish. One that does not answer has none."""
    return not read_progress(_call(url, Call("/metrics", None, 5), {}, verify=False).body).has_work


def tls_context(verify: bool) -> ssl.SSLContext:
    if verify:
        return ssl.create_default_context()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


def _call(url: str, call: Call, headers: dict[str, str], verify: bool) -> Reply:
    """In a thread, because a socket's timeout bounds neither a name lookup nor a reply that trickles."""
    parts = urlsplit(url)
    connection = (
        http.client.HTTPSConnection(parts.netloc, timeout=call.seconds, context=tls_context(verify))
        if parts.scheme == "https"
        else http.client.HTTPConnection(parts.netloc, timeout=call.seconds)
    )
    replies = [no_connection(OSError("timed out"))]

    def exchange() -> None:
        try:
            with contextlib.closing(connection):
                connection.connect()
                replies.append(Reply(SILENCE))
                connection.request("POST" if call.body else "GET", parts.path + call.path, call.body, headers)
                with connection.getresponse() as response:
                    replies.append(Reply(response.status, response.read(MAX_REPLY_BYTES)))
        except socket.timeout:
            pass
        except (OSError, ValueError, http.client.HTTPException) as error:
            replies.append(no_connection(error))

    thread = threading.Thread(target=exchange, daemon=True)
    thread.start()
    thread.join(call.seconds)
    return replies[-1]
