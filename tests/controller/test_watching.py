"""Endpoints that gpufleet did not deploy, and the command's flags."""

import json
import socket

import pytest

from gpufleet.controller.endpoints import read_endpoints
from gpufleet.model.errors import InputError
from tests import standin
from tests.controlling import running_controller
from tests.running import eventually


def test_a_list_of_urls_is_enough_to_start_monitoring(tmp_path, monkeypatch):
    monkeypatch.setenv("TEAM_KEY", "marker-77d1")
    listed, closed = tmp_path / "engines.txt", f"http://127.0.0.1:{standin.free_port()}"
    with standin.serve(api_key="marker-77d1") as engine:
        listed.write_text(f"{engine.url}/v1 key-env=TEAM_KEY\n")
        with running_controller(
            closed, f"--endpoints={listed}", "--interval=0.5s", "--timeout=2s"
        ) as controller:
            eventually(lambda: controller.states() == {engine.url: "ready", closed: "down"})
            assert controller.value("replica_kv_cache_usage_ratio", replica=engine.url) == 0
            assert controller.value("replica_kv_cache_usage_ratio", replica=closed) is None
            assert json.loads(controller.get("/targets"))[1] == {
                "targets": [f"127.0.0.1:{engine.port}"],
                "labels": {"replica": engine.url, "__scheme__": "http", "__metrics_path__": "/metrics"},
            }
            engine.fault(hang=True)
            controller.until("controller_suspects_itself", 1)
            assert controller.events("replica-state", replica=engine.url, state="hung", was="ready")
            listed.write_text("# none for now\n")
            eventually(lambda: engine.url not in controller.get("/metrics"))
            assert controller.stop() == 0
            assert "marker-77d1" not in controller.read_log()


def test_a_list_reads_alike_however_it_was_saved(tmp_path):
    file = tmp_path / "engines.txt"
    file.write_bytes(
        b"\xef\xbb\xbf# ours\r\n\r\n HTTP://N1:8000/v1/\tModel=a/B # first\r\nhttps://n2\r\nhttps://n2/"
    )
    found = [(each.url, each.model) for each in read_endpoints([], file)]
    assert found == [("http://n1:8000", "a/B"), ("https://n2", "")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"url\nhttp://n1", ":1: expected a URL"),
        (b"\nhttp://n1,http://n2", ":2: expected a URL"),
        (b"http://n1 http://n2", "only be model=NAME"),
        (b"http://n1 key-env=sk-hunter2", "names no variable"),
        ("http://n1".encode("utf-16"), "save it as UTF-8"),
        (b"", "lists no endpoint"),
        pytest.param(b"http://n1\n" * 10_001, "more than 10000", id="too-many"),
    ],
)
def test_a_bad_list_is_refused_with_the_place_and_the_cause(tmp_path, content, message):
    (tmp_path / "list").write_bytes(content)
    with pytest.raises(InputError, match=message) as refusal:
        read_endpoints([], tmp_path / "list")
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-"], "needs a file or a folder"),
        (["--listen=here"], "expected HOST:PORT"),
        (["--listen=:99999"], "expected HOST:PORT"),
        (["--lease=A/b/c"], "expected NAME or NAMESPACE/NAME"),
        (["--interval=1ms"], "at least 100ms"),
        (["--name=caht"], 'did you mean "chat"'),
        (["missing.yaml"], "cannot be read"),
    ],
)
def test_bad_input_ends_it_at_the_start(gpufleet, flags, message):
    gpufleet.write(*gpufleet.fleet())
    assert message in gpufleet("controller", *flags, code=2)
    assert not gpufleet.home.exists()


def test_a_busy_port_ends_it_before_anything_is_deployed(gpufleet, monkeypatch):
    monkeypatch.setattr("asyncio.unix_events._UnixSelectorEventLoop.add_signal_handler", lambda *_: None)
    gpufleet.write(*gpufleet.fleet())
    with socket.create_server(("127.0.0.1", 0)) as taken:
        said = gpufleet("controller", f"--listen={taken.getsockname()[1]}", code=1)
    assert "Address already in use; choose another --listen" in said
    assert not gpufleet.home.exists()
