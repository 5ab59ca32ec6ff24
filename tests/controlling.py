"""Runs `gpufleet controller` as a process, and reads its routes and its log."""

import contextlib
import json
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from tests import standin
from tests.running import eventually

_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
# The real command, but for Ansible and the hosts' patience with a hung engine, which each take seconds.
_WITHOUT_ANSIBLE = """
import sys
from gpufleet.cli.main import main
from gpufleet.host.replicas import observe
from gpufleet.targets.hosts import ansible
from tests.cli.conftest import DirectTransport
DirectTransport.root, observe.PROBE_SECONDS = sys.argv.pop(1), 2
ansible.AnsibleTransport = DirectTransport
main()
"""


class Controller:
    def __init__(self, url, read_log):
        self.url, self.read_log, self.process = url, read_log, None

    def get(self, route):
        with _direct.open(self.url + route, timeout=30) as reply:
            return reply.read().decode()

    def samples(self, name, **labels):
        lines = "\n".join(x for x in self.get("/metrics").split("\n") if x.startswith(f"gpufleet_{name}"))
        return [
            sample
            for family in text_string_to_metric_families(lines)
            for sample in family.samples
            if sample.name == f"gpufleet_{name}" and labels.items() <= sample.labels.items()
        ]

    def value(self, name, **labels):
        """None where there is no such series."""
        found = self.samples(name, **labels)
        assert len(found) <= 1, found
        return found[0].value if found else None

    def states(self):
        return {each.labels["replica"]: each.labels["state"] for each in self.samples("replica_state")}

    def events(self, event, **fields):
        """Fails if any line of the log is not JSON."""
        logged = map(json.loads, self.read_log().split("\n")[:-1])
        return [each for each in logged if {"event": event, **fields}.items() <= each.items()]

    def until(self, name, value, seconds=60, **labels):
        eventually(lambda: self.value(name, **labels) == value, seconds)

    def stop(self):
        self.process.terminate()
        return self.process.wait(60)


@contextlib.contextmanager
def running_controller(*arguments, root=None):
    """With a `root`, the local host's /sys is under it, and Ansible is left out."""
    port = standin.free_port()
    program = ["-c", _WITHOUT_ANSIBLE, root] if root else ["-m", "gpufleet"]
    command = [sys.executable, *program, "controller", *arguments, f"--listen=127.0.0.1:{port}", "--offline"]
    with tempfile.NamedTemporaryFile("a") as log:
        controller = Controller(f"http://127.0.0.1:{port}", Path(log.name).read_text)
        controller.process = subprocess.Popen(command, stderr=log, cwd=Path(__file__).parents[1])
        try:
            eventually(lambda: controller.process.poll() is not None or controller.get("/healthz"))
            assert controller.process.returncode is None
            yield controller
        finally:
            controller.stop()
            print(controller.read_log())  # shown if the test fails
