"""A local pool with real supervisord, launcher and stand-in engines, in a home of its own."""

import json
import socket
import sys

import pytest

from gpufleet.cli.main import main
from gpufleet.host import agent
from gpufleet.model.hosts import LOCAL_HOST
from gpufleet.targets.archive import agent_archive
from gpufleet.targets.hosts import ansible
from gpufleet.targets.hosts.transport import Reply
from tests import standin
from tests.documents import deployment, pool, profile
from tests.running import Operator


class DirectTransport:
    """Hands each request to the agent as JSON, sparing the seconds that an Ansible run takes."""

    root = "/"

    def __init__(self, pool):
        pass

    def withhold(self, variables):
        pass

    def ask_all(self, request, without=()):
        return self.ask({LOCAL_HOST: request}, {})

    def ask(self, requests, secrets):
        replies = {}
        for host, request in json.loads(json.dumps(requests)).items():
            request["site"]["root"] = self.root
            reply = json.loads(json.dumps(agent.handle(request, secrets.get(host, {}), agent_archive())))
            replies[host] = Reply(results=reply["results"], error=reply["error"])
        return replies


class LocalOperator(Operator):
    def __init__(self, folder):
        super().__init__(folder)
        self.home, self.port = folder / "home", _free_ports(4)
        self.model = folder / "model"
        self.model.mkdir()

    def fleet(self, *, hardware="cpu", version="0.32.0", env=None, args=None, **deployed):
        engine = {"command": standin.COMMAND, "version": version}
        return (
            profile(model=str(self.model), engine=engine, env=env or {}, args=args or {}),
            pool(local={"supervisor": "supervisord"}, **({"hardware": hardware} if hardware else {})),
            deployment(port=self.port, **deployed),
        )

    def files(self):
        return [path for path in self.home.rglob("*") if path.is_file()]


def _free_ports(count):
    """The first of a row of ports below those that the kernel hands out by itself."""
    while True:
        first = 20000 + standin.free_port() % 1200 * 8
        try:
            for port in range(first, first + count):
                socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            continue
        return first


@pytest.fixture
def through_ansible(tmp_path, monkeypatch):
    """The real command in a process of its own."""
    operator = LocalOperator(tmp_path)
    monkeypatch.setenv("GPUFLEET_HOME", str(operator.home))
    yield operator
    if (operator.home / "local/pools/rack/replicas").exists():
        operator.write(*operator.fleet())
        operator("destroy", "--yes")


@pytest.fixture
def gpufleet(through_ansible, monkeypatch, capsys):
    """The same command in this process, with no Ansible in between."""

    def run(words):
        monkeypatch.setattr(sys, "argv", ["gpufleet", *words])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code or 0, *capsys.readouterr()

    monkeypatch.setattr(ansible, "AnsibleTransport", DirectTransport)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    through_ansible._run = run
    return through_ansible
