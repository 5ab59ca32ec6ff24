"""`gpufleet check`, the controller's watcher and the pods' probe, over real connections."""

import asyncio
import json
import os
import socket
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from gpufleet.cli.main import app
from gpufleet.health.address import root_url
from gpufleet.health.watcher import Target, Watcher
from gpufleet.model.errors import InputError
from gpufleet.model.launch import Launch
from gpufleet.model.status import Endpoint
from gpufleet.plan.cluster.liveness import liveness_probe
from tests import standin


def check(url, *flags, key=None):
    env = {"VLLM_API_KEY": key, "OPENAI_API_KEY": None}
    result = CliRunner().invoke(app, ["check", url, "-o", "json", *flags], env=env)
    found = json.loads(result.stdout)
    assert result.exit_code == (found["state"] != "ready")
    return found["state"], found["reason"]


def watched(targets, timeout, until=None):
    async def watch():
        watcher = Watcher(interval=0.1, timeout=timeout)
        watcher.watch(targets)
        try:
            while not watcher.findings.keys() >= set(until or targets):
                await asyncio.sleep(0.02)
            return {name: finding.health for name, finding in watcher.findings.items()}
        finally:
            await watcher.close()

    return asyncio.run(watch())


@pytest.mark.parametrize(
    ("flags", "settings", "asked", "state", "reason"),
    [
        (("--runner", "pooling"), {}, {}, "ready", "embedded a text"),
        ((), {"api_key": "key-1"}, {"key": "key-1\n"}, "ready", "generated a token"),
        ((), {"api_key": "key-1"}, {"key": "key-2"}, "failed", "it refuses the API key"),
        ((), {}, {"key": "ke\ny"}, "failed", "its API key holds a line break"),
        ((), {}, {"model": "other"}, "failed", f"it serves {standin.MODEL}, not other"),
        ((), {"hang": True}, {"timeout": 1}, "hung", "made no token in 1 s"),
    ],
)
def test_the_command_and_the_controller_judge_alike(flags, settings, asked, state, reason):
    model, key, timeout = asked.get("model", standin.MODEL), asked.get("key"), asked.get("timeout", 20)
    with standin.serve(*flags, **settings) as engine:
        checked = check(f"{engine.url}/v1/", f"--model={model}", f"--timeout={timeout}", key=key)
        seen = watched({"one": Target(Endpoint(url=engine.url, model=model, api_key=key))}, timeout)["one"]
    for found in (checked, seen):
        assert (found[0], found[1][: len(reason)]) == (state, reason)


def test_a_closed_port_is_down_and_a_silent_one_is_hung():
    closed = f"http://127.0.0.1:{standin.free_port()}"
    assert check(closed) == watched({1: Target(Endpoint(url=closed, model=""))}, 5)[1]
    assert check(closed)[0] == "down"
    with socket.create_server(("127.0.0.1", 0)) as silent:
        assert check(f"127.0.0.1:{silent.getsockname()[1]}", "--timeout=500ms")[0] == "hung"


def test_stalled_endpoints_delay_no_other():
    with standin.serve() as engine, socket.create_server(("127.0.0.1", 0), backlog=256) as silent:
        stalled = Target(Endpoint(url=f"http://127.0.0.1:{silent.getsockname()[1]}", model=""))
        good = Target(Endpoint(url=engine.url, model=""))
        found = watched({**dict.fromkeys(range(150), stalled), "good": good}, 600, until=["good"])
    assert found["good"].state == "ready"


def test_a_certificate_is_verified_unless_told_otherwise(tmp_path, monkeypatch):
    certificate, key = tmp_path / "tls.crt", tmp_path / "tls.key"
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=engine"
    files = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([*request.split(), *files], check=True, capture_output=True)
    with standin.serve(f"--ssl-certfile={certificate}", f"--ssl-keyfile={key}") as engine:
        url = f"https://127.0.0.1:{engine.port}"
        assert "or pass --insecure" in check(url)[1]
        assert check(url, "--insecure")[0] == "ready"
        found = watched({verify: Target(Endpoint(url=url, model=""), verify) for verify in (True, False)}, 20)
        assert (found[True].state, found[False].state) == ("down", "ready")
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        assert check(url)[0] == "ready"


@pytest.mark.parametrize("text", ["", "ftp://n1", "http://ada:hunter2@n1", "http://n1:99999", "n1?x", "a b"])
def test_a_bad_url_is_refused_without_being_quoted(text):
    with pytest.raises(InputError, match="expected a URL") as refusal:
        root_url(text, "URL")
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize("value", ["0", "-1", "soon", "nan", "1.2.3", "99d"])
def test_a_bad_timeout_is_bad_usage(value):
    assert CliRunner().invoke(app, ["check", "127.0.0.1:1", f"--timeout={value}"]).exit_code == 2


@pytest.mark.parametrize("flags", [(), ("--runner", "pooling")])
def test_a_pods_probe_fails_only_for_a_frozen_engine(flags):
    launch = Launch(hardware="cpu", vendor="cpu", gpus=0, start_seconds=1, model="m", command=("vllm",))
    script = liveness_probe(launch)["exec"]["command"][1:-2]

    def is_alive(seconds):
        command = [sys.executable, "-I", *script, engine.url, str(seconds)]
        return subprocess.run(command, env={**os.environ, "VLLM_API_KEY": "key"}).returncode == 0

    with standin.serve(*flags, api_key="key") as engine:
        assert is_alive(20)
        engine.fault(hang=True)
        assert not is_alive(0.5)
