"""The stand-in answers, starts and dies as the real vLLM does."""

import json
import os
import socket
import subprocess
import time
from pathlib import Path

import psutil
import pytest

from tests import standin

CAPTURES = Path(__file__).parents[3] / "shared/data/vllm"
needs_captures = pytest.mark.skipif(not CAPTURES.is_dir(), reason="the captures of vLLM are not here")
STREAM = {"stream": True, "stream_options": {"include_usage": True}}
LONG_STREAM = {"prompt": "a", "max_tokens": 30, **STREAM}
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 6}


def send(engine, path, body=None, key="key"):
    data = b"" if body is None else json.dumps(body).encode()
    head = (
        f"{'POST' if data else 'GET'} {path} HTTP/1.1\r\nconnection: close\r\nauthorization: Bearer {key}\r\n"
        f"content-type: application/json\r\ncontent-length: {len(data)}\r\n\r\n"
    )
    with socket.create_connection(("127.0.0.1", engine.port), timeout=10) as connection:
        connection.sendall(head.encode() + data)
        return connection.makefile("rb")


def shape_of(value):
    if isinstance(value, dict):
        return {key: shape_of(item) for key, item in value.items() if key != "permission"}
    return [shape_of(item) for item in value[:1]] if isinstance(value, list) else type(value).__name__


def reply_shape(raw):
    head, _, body = raw.decode().partition("\r\n\r\n")
    status, *headers = head.split("\r\n")
    events = [line[6:] for line in body.splitlines() if line.startswith("data: ")] or [body]
    framing = {line for line in headers if line.startswith(("content-type", "transfer-encoding"))}
    return status, framing, [shape_of(json.loads(x)) if x.startswith("{") else x for x in events]


def wait_for(condition):
    while not condition():
        time.sleep(0.01)


@pytest.fixture(scope="module")
def engine():
    with standin.serve(api_key="key") as engine:
        yield engine


@needs_captures
@pytest.mark.parametrize(
    ("capture", "arguments"),
    [
        ("health", ["/health"]),
        ("version", ["/version"]),
        ("models", ["/v1/models"]),
        ("tokenize", ["/tokenize", {"prompt": "a b"}]),
        ("completions_nonstream", ["/v1/completions", {"prompt": "a"}]),
        ("completions_token_ids_stream", ["/v1/completions", {"prompt": [5, 6], "max_tokens": 3, **STREAM}]),
        ("chat_stream", ["/v1/chat/completions", CHAT | STREAM]),
        ("error_max_tokens", ["/v1/completions", {"prompt": "a", "max_tokens": 5000}]),
        ("error_too_long", ["/v1/completions", {"prompt": "a " * 3000, **STREAM}]),
        ("error_wrong_model", ["/v1/completions", {"prompt": "a", "model": "nope"}]),
        ("error_no_key", ["/v1/models", None, "wrong"]),
    ],
)
def test_reply_has_the_shape_of_the_capture(engine, capture, arguments):
    with send(engine, *arguments) as reply:
        assert reply_shape(reply.read()) == reply_shape((CAPTURES / f"{capture}.http").read_bytes())


@needs_captures
def test_every_metric_exists_in_the_real_engine(engine):
    real = (CAPTURES / "metrics.txt").read_text().splitlines()
    with send(engine, "/metrics") as reply:
        types = {line for line in reply.read().decode().splitlines() if line.startswith("# TYPE")}
    assert types
    assert types <= set(real)


def test_crash_sends_an_error_event_exits_zero_and_leaves_the_worker():
    with standin.serve(itl_ms=100) as engine, send(engine, "/v1/completions", LONG_STREAM) as reply:
        worker = engine.launch()["workerPid"]
        engine.fault(crash=True)
        assert reply.read().endswith(b'"code": 500}}\n\n\r\ne\r\ndata: [DONE]\n\n\r\n0\r\n\r\n')
        assert engine.process.wait(10) == 0
        assert psutil.Process(worker).status() != psutil.STATUS_ZOMBIE


def test_sigterm_closes_the_port_but_the_process_waits_for_its_client():
    with standin.serve(itl_ms=100) as engine:
        with send(engine, "/v1/completions", LONG_STREAM) as reply:
            reply.readline()
            engine.process.terminate()
            wait_for(lambda: not standin.is_listening(engine.port))
            with pytest.raises(subprocess.TimeoutExpired):
                engine.process.wait(0.3)
        assert engine.process.wait(10) == 0


def test_shutdown_timeout_lets_the_stream_finish():
    with (
        standin.serve("--shutdown-timeout", "30", itl_ms=10) as engine,
        send(engine, "/v1/completions", LONG_STREAM) as reply,
    ):
        reply.readline()
        engine.process.terminate()
        assert b'"completion_tokens":30' in reply.read()
        assert engine.process.wait(10) == 0


def test_a_hung_engine_is_healthy_and_resumes():
    with standin.serve(hang=True) as engine, send(engine, "/v1/completions", LONG_STREAM) as reply:
        wait_for(lambda: engine.stats()["requests"])
        with send(engine, "/health") as health, send(engine, "/metrics") as metrics:
            assert b"200" in health.readline()
            assert b'generation_tokens_total{engine="0",model_name="standin/model"} 0.0' in metrics.read()
        engine.fault(hang=False)
        assert b"[DONE]" in reply.read()


def test_a_pooling_engine_embeds_and_does_not_complete():
    with standin.serve("--runner", "pooling") as engine:
        assert standin.call(f"{engine.url}/v1/embeddings", {"input": "a b"})["usage"]["prompt_tokens"] == 2
        with send(engine, "/v1/completions", {"prompt": "a"}) as reply:
            assert b"404" in reply.readline()


@pytest.mark.parametrize(
    ("env", "status", "cause"),
    [
        ({"STANDIN_FAIL_START": "ValueError: no memory"}, 1, "ValueError: no memory"),
        ({"STANDIN_REJECT_FLAG": "--swap-space"}, 2, "vllm: error: unrecognized arguments: --swap-space"),
    ],
)
def test_a_failed_start_prints_its_cause(env, status, cause):
    command = [*standin.COMMAND, "m", "--swap-space", "4"]
    done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
    assert done.returncode == status
    assert cause in done.stdout + done.stderr
