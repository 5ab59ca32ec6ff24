"""Debian's Prometheus and promtool, unpacked into the lab's cache, and a server on loopback."""

import contextlib
import json
import subprocess
from urllib.parse import urlencode

from tests import standin
from tests.lab.rig.tools import prometheus_tools
from tests.running import eventually


def program(name):
    return str(prometheus_tools() / "usr/bin" / name)


def promtool(*arguments, text=None):
    done = subprocess.run([program("promtool"), *arguments], input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


class Prometheus:
    def __init__(self, port):
        self.url = f"http://127.0.0.1:{port}"

    def api(self, path, **query):
        return standin.call(f"{self.url}/api/v1/{path}?{urlencode(query)}")["data"]

    def query(self, expression):
        return self.api("query", query=expression)["result"]


@contextlib.contextmanager
def running_prometheus(folder, config):
    server, file = Prometheus(standin.free_port()), folder / "prometheus.json"
    file.write_text(json.dumps(config))
    flags = {
        "config.file": file,
        "storage.tsdb.path": folder / "tsdb",
        "web.listen-address": server.url.removeprefix("http://"),
        "log.level": "warn",
    }
    command = [program("prometheus"), *(f"--{name}={value}" for name, value in flags.items())]
    with subprocess.Popen(command) as process:
        try:
            eventually(lambda: server.query("vector(1)"))
            yield server
        finally:
            process.kill()
