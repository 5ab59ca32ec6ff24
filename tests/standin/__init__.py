"""Runs the stand-in engine on loopback: `with standin.serve(itl_ms=5) as engine: ...`."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from dataclasses import dataclass
from pathlib import Path

ENGINE = Path(__file__).with_name("engine.py")
COMMAND = [sys.executable, str(ENGINE), "serve"]
MODEL = "standin/model"

_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def call(url, body=None):
    """GET, or POST `body`, and return the JSON reply."""
    data = None if body is None else json.dumps(body).encode()
    with _direct.open(
        urllib.request.Request(url, data, {"content-type": "application/json"}), timeout=10
    ) as r:
        return json.load(r)


@dataclass
class Standin:
    process: subprocess.Popen
    port: int

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def fault(self, **settings):
        call(f"{self.url}/standin/fault", settings)

    def launch(self):
        return call(f"{self.url}/standin/launch")

    def stats(self):
        return call(f"{self.url}/standin/stats")


@contextlib.contextmanager
def serve(*flags, model=MODEL, api_key="", **settings):
    """Start an engine, wait for its port, and end its process group afterwards. See engine.DEFAULTS."""
    port = free_port()
    env = {f"STANDIN_{name.upper()}": str(value) for name, value in settings.items()}
    process = subprocess.Popen(
        [*COMMAND, model, "--host", "127.0.0.1", "--port", str(port), *flags],
        env={**os.environ, **env, "VLLM_API_KEY": api_key},
        start_new_session=True,
    )
    try:
        while not is_listening(port):
            assert process.poll() is None, f"the stand-in exited with {process.returncode}"
            time.sleep(0.01)
        yield Standin(process, port)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
