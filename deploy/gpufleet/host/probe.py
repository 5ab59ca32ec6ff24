"""Judges whether an engine really serves. A frozen vLLM still answers /health with 200."""

from __future__ import annotations

import http.client
import json
import re
import ssl
import threading
import time
from typing import NamedTuple
from urllib.parse import urlsplit

from .files import Json

_MAX_REPLY_BYTES = 16 * 2**20
_POLL_SECONDS = 0.5
_SAMPLE = re.compile(r"^vllm:(\w+)(?:\{.*\})? (\S+)", re.MULTILINE)
_WORK = ("num_requests_running", "num_requests_waiting")
# A long prefill makes no token for a while, but it fills the KV cache.
_PROGRESS = ("generation_tokens_total", "prompt_tokens_total", "kv_cache_usage_perc", "gpu_cache_usage_perc")
_NOT_OFFERED = (400, 404, 405, 501)


class Health(NamedTuple):
    state: str  # ready, hung, failed or down
    reason: str


def probe(url: str, model: str, api_key: str | None, timeout: float) -> Health:
    """Ready means that a token was made within the timeout, for this probe or for somebody else."""
    engine = _Engine(url, api_key, time.monotonic() + timeout)
    try:
        return _wrong_model(engine, model) or _judge_progress(engine, model)
    except _Silent:
        return Health("hung", f"made no token in {timeout:g} s")
    except ConnectionRefusedError:
        return Health("down", "nothing listens on its port")
    except (OSError, http.client.HTTPException) as error:
        return Health("down", f"the connection failed: {error}")


def is_idle(url: str) -> bool:
    """Whether the engine has no request to finish. One that does not answer has none."""
    try:
        gauges = _Engine(url, None, time.monotonic() + 5).gauges()
    except (_Silent, OSError, http.client.HTTPException):
        return True
    return not any(gauges.get(name) for name in _WORK)


class _Silent(Exception):  # noqa: N818 (not an error of ours)
    """The deadline passed."""


class _Engine:
    def __init__(self, url: str, api_key: str | None, deadline: float) -> None:
        self._url = urlsplit(url)
        self._deadline = deadline
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"

    def time_left(self) -> float:
        left = self._deadline - time.monotonic()
        if left <= 0:
            raise _Silent
        return left

    def call(self, path: str, body: Json | None = None) -> tuple[int, str]:
        connection = self._connection()
        try:
            payload = None if body is None else json.dumps(body)
            connection.request("POST" if payload else "GET", self._url.path + path, payload, self._headers)
            reply = connection.getresponse()
            return reply.status, reply.read(_MAX_REPLY_BYTES).decode(errors="replace")
        except OSError:
            self.time_left()
            raise
        finally:
            connection.close()

    def gauges(self) -> dict[str, float]:
        totals: dict[str, float] = {}
        for name, value in _SAMPLE.findall(self.call("/metrics")[1]):
            if name in _WORK or name in _PROGRESS:
                totals[name] = totals.get(name, 0) + float(value)
        return totals

    def _connection(self) -> http.client.HTTPConnection:
        if self._url.scheme == "http":
            return http.client.HTTPConnection(self._url.netloc, timeout=self.time_left())
        # The engine is reached over loopback or a tunnel, for which its certificate names no address.
        context = ssl.create_default_context()
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        return http.client.HTTPSConnection(self._url.netloc, timeout=self.time_left(), context=context)


def _wrong_model(engine: _Engine, model: str) -> Health | None:
    status, body = engine.call("/v1/models")
    if status == http.client.UNAUTHORIZED:
        return Health("failed", "it refuses the API key")
    try:
        served = [entry["id"] for entry in json.loads(body)["data"]]
    except (ValueError, LookupError, TypeError):
        return Health("failed", f"/v1/models gave HTTP {status} and no list of models")
    return None if model in served else Health("failed", f"it serves {', '.join(served)}, not {model}")


def _judge_progress(engine: _Engine, model: str) -> Health:
    before = engine.gauges()
    answers: list[Health] = []
    request = threading.Thread(target=lambda: answers.extend(_one_token(engine, model)), daemon=True)
    if not any(before.get(name) for name in _WORK):
        request.start()
    while True:
        pause = min(_POLL_SECONDS, engine.time_left())
        if request.is_alive():
            request.join(pause)
        elif not answers:
            time.sleep(pause)
        if answers:
            return answers[0]
        after = engine.gauges()
        if any(after.get(name) != before.get(name) for name in _PROGRESS):
            return Health("ready", "busy and making progress")
        if not request.ident:
            request.start()


def _one_token(engine: _Engine, model: str) -> list[Health]:
    """The verdict of one small request, or none where it timed out."""
    attempts: list[tuple[str, Json, str]] = [
        ("/v1/completions", {"prompt": "Hello", "max_tokens": 1}, "generated a token"),
        ("/v1/embeddings", {"input": "Hello"}, "embedded a text"),
    ]
    try:
        for path, body, success in attempts:
            status, reply = engine.call(path, {"model": model, **body})
            if status == http.client.OK:
                return [Health("ready", success)]
            if status not in _NOT_OFFERED:
                return [Health("failed", f"{path} gave HTTP {status}: {reply[:200]}")]
    except _Silent:
        return []
    except (OSError, http.client.HTTPException) as error:
        return [Health("down", f"the connection failed: {error}")]
    return [Health("ready", "it answers, and offers neither completions nor embeddings to try")]
