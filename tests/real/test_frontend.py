"""Debian's HAProxy in front of a local pool, with no root and no systemd."""

import os

from tests import standin
from tests.cli.conftest import LocalOperator
from tests.lab.rig.tools import haproxy_tools
from tests.running import eventually


def test_a_local_frontend_serves_moves_to_another_port_and_goes(tmp_path, monkeypatch):
    gpufleet, tools = LocalOperator(tmp_path), haproxy_tools()
    monkeypatch.setenv("GPUFLEET_HOME", str(gpufleet.home))
    monkeypatch.setenv("PATH", f"{tools / 'usr/sbin'}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tools / "usr/lib/x86_64-linux-gnu"))
    first, second = gpufleet.port + 2, gpufleet.port + 3
    try:
        for port in (first, second):
            gpufleet.apply(*gpufleet.fleet(frontend={"port": port}, rollout={"gates": {"answers": False}}))
            assert standin.call(f"http://127.0.0.1:{port}/v1/models")["data"][0]["id"] == str(gpufleet.model)
        eventually(lambda: not standin.is_listening(first))
    finally:
        gpufleet("destroy", "--yes")
    eventually(lambda: not standin.is_listening(second))
    assert gpufleet.files() == []
