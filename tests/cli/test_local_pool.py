"""The whole path on this machine, with no root and no systemd."""

import json
import os
import signal
import socket
import stat
import subprocess
import sys
import urllib.request

import psutil
import pytest

from gpufleet.host import lock
from gpufleet.host.site import Site
from gpufleet.targets.holder import this_holder
from tests import fake_amdgpu, standin
from tests.cli.conftest import DirectTransport
from tests.documents import AWKWARD
from tests.running import eventually, launch_of

UNGATED = {"gates": {"answers": False}}  # a slow stand-in would take minutes to pass
MARKER = "sk-MARKER-0123456789"


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def open_stream(replica, model, tokens):
    body = {"model": str(model), "prompt": "a", "max_tokens": tokens, "ignore_eos": True, "stream": True}
    request = urllib.request.Request(
        f"{replica['url']}/v1/completions", json.dumps(body).encode(), {"content-type": "application/json"}
    )
    stream = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=30)
    stream.readline()
    return stream


def test_through_ansible_text_stays_text_and_a_secret_shows_nowhere(through_ansible, monkeypatch):
    gpufleet = through_ansible
    monkeypatch.setenv("MY_KEY", MARKER)
    env = {"TEXT": AWKWARD, "STANDIN_PRINT_ENV": "VLLM_API_KEY"}
    gpufleet.apply(
        *gpufleet.fleet(args={"chat-template": AWKWARD}, env=env, secrets={"VLLM_API_KEY": {"env": "MY_KEY"}})
    )

    launch = launch_of({"url": f"http://127.0.0.1:{gpufleet.port}"})
    assert launch["argv"][2:6] == ["--chat-template", AWKWARD, "--host", "127.0.0.1"]
    assert (launch["env"]["TEXT"], launch["env"]["VLLM_API_KEY"]) == (AWKWARD, MARKER)
    assert not [name for name in launch["env"] if name.startswith("ANSIBLE") or name == "MY_KEY"]
    assert "[secret]" in gpufleet("logs")
    assert MARKER not in gpufleet.transcript
    (holder,) = (path for path in gpufleet.files() if MARKER.encode() in path.read_bytes())
    assert (holder.name, stat.S_IMODE(holder.stat().st_mode)) == ("secrets.json", 0o600)
    assert not any(
        MARKER in " ".join(each.info["cmdline"] or ()) for each in psutil.process_iter(["cmdline"])
    )


def test_apply_repeat_change_scale_and_destroy(gpufleet):
    gpufleet.write(*gpufleet.fleet(replicas=2))
    assert "2 to create" in gpufleet("plan", "--exit-code", code=3)
    assert "pass --yes" in gpufleet("apply", code=2)
    assert not gpufleet.home.exists()
    gpufleet.apply()
    before = {name: launch_of(each)["pid"] for name, each in gpufleet.replicas(code=0).items()}

    written = {path: path.stat().st_mtime_ns for path in gpufleet.files() if path.suffix == ".json"}
    assert "no changes" in gpufleet("apply")
    assert written == {path: path.stat().st_mtime_ns for path in written}

    gpufleet.apply(*gpufleet.fleet(replicas=1))
    assert (is_alive(before["chat-0"]), is_alive(before["chat-1"])) == (True, False)
    assert "+ --max-num-seqs: 8" in gpufleet.apply(*gpufleet.fleet(args={"max_num_seqs": 8}))
    (status,) = gpufleet("status", "-o", "json")
    (replica,) = status["replicas"]
    assert (replica["state"], replica["routed"], replica["revision"]) == ("ready", True, status["revision"])
    last = launch_of(replica)
    assert last["argv"][2:4] == ["--max-num-seqs", "8"]

    gpufleet("destroy", "--yes")
    assert not any(map(is_alive, (last["pid"], last["workerPid"])))
    assert list(gpufleet.home.iterdir()) == []
    assert "no changes" in gpufleet("destroy")


@pytest.mark.parametrize(
    ("env", "cause"),
    [
        ({"STANDIN_REJECT_FLAG": "--seed"}, "status 2: error: unrecognized arguments: --seed"),
        (
            {"STANDIN_FAIL_START": "torch.OutOfMemoryError: HIP out of memory"},
            "1: torch.OutOfMemoryError: HIP",
        ),
    ],
)
def test_a_failed_start_ends_the_rollout_at_once_in_the_engines_own_words(gpufleet, env, cause):
    gpufleet.apply(*gpufleet.fleet(replicas=2))
    (good,) = gpufleet("status", "-o", "json")
    assert cause in gpufleet.apply(*gpufleet.fleet(replicas=2, args={"seed": 4}, env=env), code=1)
    assert gpufleet("status", "-o", "json") == [good]
    assert cause in gpufleet("history")


def test_a_start_that_never_ends_is_given_up(gpufleet):
    model, *rest = gpufleet.fleet(env={"STANDIN_LOAD_SECONDS": 600})
    model["spec"]["startTimeout"] = "1s"
    assert "not serving after 1 s" in gpufleet.apply(model, *rest, code=1)


def test_a_busy_port_and_a_missing_command_are_found_before_starting(gpufleet):
    with socket.create_server(("127.0.0.1", gpufleet.port)):
        assert "another program listens" in gpufleet.apply(*gpufleet.fleet(), code=1)
    model, *rest = gpufleet.fleet()
    model["spec"]["engine"]["command"] = ["no-such-vllm", "serve"]
    assert "no-such-vllm is not installed" in gpufleet.apply(model, *rest, code=1)
    assert gpufleet.files() == []


@pytest.mark.parametrize("victim", ["engine", "launcher"])
def test_a_crash_restarts_the_replica_and_no_worker_outlives_it(gpufleet, victim):
    gpufleet.apply(*gpufleet.fleet())
    replica = gpufleet.replicas()["chat-0"]
    old = launch_of(replica)
    if victim == "engine":
        standin.call(f"{replica['url']}/standin/fault", {"crash": True})  # it exits with status 0
    else:
        os.kill(psutil.Process(old["pid"]).ppid(), signal.SIGKILL)
    eventually(lambda: launch_of(replica)["pid"] != old["pid"])
    assert not is_alive(old["pid"])
    assert not is_alive(old["workerPid"])


@pytest.mark.parametrize("version", ["0.32.0", "0.11.0"])
def test_an_open_stream_finishes_before_the_replica_stops(gpufleet, version):
    gpufleet.apply(*gpufleet.fleet(version=version, env={"STANDIN_ITL_MS": 50}, rollout=UNGATED))
    with open_stream(gpufleet.replicas()["chat-0"], gpufleet.model, tokens=40) as stream:
        gpufleet("destroy", "--yes")
        assert stream.read().strip().endswith(b"[DONE]")


@pytest.mark.long
def test_an_engine_that_ignores_sigterm_is_ended_after_the_drain_timeout(gpufleet):
    gpufleet.apply(
        *gpufleet.fleet(
            version="0.11.0", env={"STANDIN_ITL_MS": 500}, rollout=UNGATED | {"drainTimeout": "1s"}
        )
    )
    replica = gpufleet.replicas()["chat-0"]
    launch = launch_of(replica)
    with open_stream(replica, gpufleet.model, tokens=1000):
        gpufleet("destroy", "--yes")
        assert not any(map(is_alive, (launch["pid"], launch["workerPid"])))


def test_a_frozen_engine_is_hung_although_its_health_is_fine_and_apply_restarts_it(gpufleet, monkeypatch):
    gpufleet.apply(*gpufleet.fleet())
    standin.call(f"{gpufleet.replicas()['chat-0']['url']}/standin/fault", {"hang": True})
    monkeypatch.setattr("gpufleet.host.replicas.observe.PROBE_SECONDS", 1.5)
    assert gpufleet.replicas(code=1)["chat-0"]["state"] == "hung"
    assert "restart chat-0" in gpufleet.apply()


def test_a_secret_file_is_noticed_when_it_changes_and_kept_when_it_is_gone(gpufleet):
    key, secrets = gpufleet.file.with_name("key"), {"TOKEN": {"file": "key"}}
    key.write_bytes(b"\xef\xbb\xbffirst\r\n")
    gpufleet.apply(*gpufleet.fleet(secrets=secrets))
    assert launch_of(gpufleet.replicas()["chat-0"])["env"]["TOKEN"] == "first"
    key.write_text("second")
    assert "the secret TOKEN has changed" in gpufleet.apply()
    key.unlink()
    gpufleet.apply(*gpufleet.fleet(secrets=secrets, replicas=2))
    assert launch_of(gpufleet.replicas()["chat-1"])["env"]["TOKEN"] == "second"


def test_a_live_runs_lock_is_respected_and_a_dead_ones_is_taken_over(gpufleet):
    site = Site("rack", state=gpufleet.home / "local")
    lock.acquire(site, "theirs", this_holder("ada@laptop", "noon"), None)
    gpufleet.write(*gpufleet.fleet(replicas=0))
    gpufleet("plan")
    assert "locked by ada@laptop" in gpufleet.apply(code=1)
    with subprocess.Popen([sys.executable, "-c", ""]) as dead:
        dead.wait()
    lock.acquire(site, "theirs", {**this_holder("ada@laptop", "noon"), "pid": dead.pid}, None)
    gpufleet.apply()
    with pytest.raises(lock.HostError, match="lost the pool's lock"):
        lock.renew(site, "theirs")


def test_each_replica_gets_its_own_cards_through_one_mask(gpufleet, tmp_path, monkeypatch):
    host = fake_amdgpu.mi300x()  # whose driver order is not its PCI order
    monkeypatch.setattr(DirectTransport, "root", str(fake_amdgpu.dump(host, tmp_path / "root")))
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "7")
    pinned = sorted(gpu.pci for gpu in host.gpus)[4:]
    gpufleet.apply(*gpufleet.fleet(hardware=None, args={"tp": 2}, replicas=2, placement={"gpus": pinned}))
    envs = [launch_of(each)["env"] for each in gpufleet.replicas().values()]
    assert [[name for name in env if name.endswith("VISIBLE_DEVICES")] for env in envs] == [
        ["HIP_VISIBLE_DEVICES"]
    ] * 2
    given = [[host.gpus[int(index)].pci for index in env["HIP_VISIBLE_DEVICES"].split(",")] for env in envs]
    assert given == [pinned[:2], pinned[2:]]


def test_a_stranger_on_a_replicas_gpu_is_named_and_left_running(gpufleet, tmp_path, monkeypatch):
    host = fake_amdgpu.mi300x(1)
    monkeypatch.setattr(
        DirectTransport, "root", str(fake_amdgpu.attach(host, tmp_path / "root", monkeypatch))
    )
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as stranger:
        host.hold(stranger.pid, "trainer", host.gpus[0].pci)
        assert f"held by trainer (pid {stranger.pid})" in gpufleet.apply(
            *gpufleet.fleet(hardware=None), code=1
        )
        assert stranger.poll() is None
