"""SSH pools, on real hosts with systemd, podman and Docker."""

import json
import shutil
import subprocess
import sys
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tests import standin
from tests.documents import AWKWARD, deployment, document, pool, profile
from tests.lab.host_fleet import UNGATED, assert_nothing_is_left, rack, with_standin
from tests.lab.rig.hosts import venv_paths
from tests.real.cpu_vllm import CACHE, ENV, PROFILE, cpu_vllm
from tests.running import Operator, eventually, launch_of

MARKER = "sk-MARKER-0123456789"


@pytest.fixture
def gpufleet(tmp_path):
    return Operator(tmp_path)


def pids(gpufleet):
    return {name: launch_of(each)["pid"] for name, each in gpufleet.replicas(code=0).items()}


def test_a_process_pool_from_apply_to_destroy(gpufleet, start_hosts, monkeypatch):
    hosts = n1, n2, n3 = with_standin(start_hosts(3))
    monkeypatch.setenv("MY_KEY", MARKER)

    def fleet(replicas, **args):
        env = {"TEXT": AWKWARD, "STANDIN_PRINT_ENV": "VLLM_API_KEY"}
        mounts = [{"host": "/models", "path": "/opt/my models", "readOnly": True}]
        model = profile(
            model="/opt/my models/tiny", args={"chat-template": AWKWARD, **args}, env=env, mounts=mounts
        )
        chat = deployment(
            replicas=replicas,
            secrets={"VLLM_API_KEY": {"env": "MY_KEY"}},
            rollout=UNGATED | {"maxUnavailable": 2},
        )
        return model, rack(hosts, "process", hosts.ops_inventory), chat

    gpufleet.apply(*fleet(3))
    replicas = gpufleet.replicas(code=0)
    assert [each["url"] for each in replicas.values()] == [f"http://{host.address}:8000" for host in hosts]
    launch = launch_of(replicas["chat-0"])
    assert (launch["argv"][3], launch["env"]["TEXT"], launch["env"]["VLLM_API_KEY"]) == (
        AWKWARD,
        AWKWARD,
        MARKER,
    )
    assert n1.run(f"cat '/proc/{launch['pid']}/root/opt/my models/tiny/config.json'").stdout == "{}"
    (holder,) = n1.run(f"grep -rlF {MARKER} /etc /var /run /home /root", check=False).stdout.split()
    assert n1.run("stat", "-c", "%a %U", holder).stdout == "600 root\n"
    assert "[secret]" in gpufleet("logs", "--replica", "chat-1")

    before = {name: launch_of(each)["pid"] for name, each in replicas.items()}
    assert "no changes" in gpufleet.apply()
    assert {name: launch_of(each)["pid"] for name, each in replicas.items()} == before

    assert "+ --max-num-seqs: 8" in gpufleet.apply(*fleet(4, **{"max-num-seqs": 8}))
    before = pids(gpufleet)
    assert all("--max-num-seqs" in launch_of(each)["argv"] for each in replicas.values())
    gpufleet.apply(*fleet(3, **{"max-num-seqs": 8}))
    assert pids(gpufleet) == {name: before[name] for name in replicas}

    n2.reboot()
    eventually(lambda: launch_of(replicas["chat-1"]))
    standin.call(f"{replicas['chat-0']['url']}/standin/fault", {"crash": True})
    eventually(lambda: launch_of(replicas["chat-0"])["pid"] != before["chat-0"])
    assert len(n1.run("pgrep -f '[b]in/vllm serve'").stdout.split()) == 2  # one server and its one worker

    n3.run("systemctl disable gpufleet-rack.chat-2")
    assert [(step["action"], step["subject"]) for step in gpufleet("plan", "-o", "json")[0]["steps"]] == [
        ("restart", "chat-2")
    ]

    gpufleet("destroy", "--yes")
    assert_nothing_is_left(hosts)
    assert MARKER not in gpufleet.transcript


@pytest.mark.parametrize("runtime", ["podman", pytest.param("docker", marks=pytest.mark.slow)])
def test_a_container_pool_from_apply_to_destroy(
    gpufleet, start_hosts, registry, images, monkeypatch, runtime
):
    hosts = n1, n2, _ = with_standin(start_hosts(3, docker=runtime == "docker"))
    monkeypatch.setenv("HF_TOKEN", MARKER)
    registry.publish(f"vllm/{runtime}:latest", images.standin1)

    def fleet(replicas, **env):
        engine, args = {"image": f"vllm/{runtime}:latest"}, {"chat-template": AWKWARD, "-tp": 2}
        return (
            profile(model="/models/tiny", engine=engine, args=args, env={"TEXT": AWKWARD, **env}),
            rack(hosts, runtime, mirrors={"registry": registry.address}),
            deployment(
                replicas=replicas,
                secrets={"HF_TOKEN": {"env": "HF_TOKEN"}},
                container={"args": ["--env=EXTRA=1", "--shm-size=3g"]},
                rollout=UNGATED | {"maxUnavailable": "100%"},
            ),
        )

    gpufleet.apply(*fleet(2))
    first = gpufleet.replicas(code=0)["chat-0"]
    launch = launch_of(first)
    assert (launch["argv"][3], launch["env"]["TEXT"], launch["env"]["HF_TOKEN"]) == (AWKWARD, AWKWARD, MARKER)
    assert launch["env"]["EXTRA"] == "1"
    (container,) = json.loads(n1.run(runtime, "inspect", "gpufleet-rack.chat-0").stdout)
    assert (container["HostConfig"]["Privileged"], container["HostConfig"]["ShmSize"]) == (False, 3 * 2**30)
    assert (
        n1.run(
            runtime,
            "exec",
            "gpufleet-rack.chat-0",
            "python3",
            "-c",
            "print(open('/models/tiny/config.json').read())",
        ).stdout
        == "{}\n"
    )
    assert MARKER not in n1.run("ps axww; journalctl").stdout
    assert "no changes" in gpufleet.apply()

    # A moved tag reaches no replica, old or new, until it is asked for.
    registry.publish(f"vllm/{runtime}:latest", images.standin2)
    gpufleet.apply(*fleet(3))
    replicas = gpufleet.replicas(code=0).values()
    assert [launch_of(each)["env"]["IMAGE_TAG"] for each in replicas] == ["1"] * 3
    gpufleet.apply(flags=["--refresh"])
    assert [launch_of(each)["env"]["IMAGE_TAG"] for each in replicas] == ["2"] * 3

    n1.reboot()
    eventually(lambda: launch_of(first))
    n1.run("systemctl kill --signal=KILL --kill-whom=main gpufleet-rack.chat-0")
    eventually(
        lambda: container["Id"] not in (ids := n1.run(runtime, "ps", "-q", "--no-trunc").stdout) and ids
    )

    said = gpufleet.apply(*fleet(2, STANDIN_FAIL_START="ValueError: no such layer"), code=1)
    assert "ValueError: no such layer" in said
    gpufleet("destroy", "--yes")
    assert_nothing_is_left(hosts)
    assert n2.run(runtime, "ps", "-aq").stdout == ""


@pytest.mark.slow
def test_an_unreachable_host_keeps_its_replicas_while_the_rest_go_on(gpufleet, start_hosts):
    hosts = n1, n2, _ = with_standin(start_hosts(3))

    def fleet(value):
        chat = deployment(replicas=3, rollout=UNGATED | {"maxUnavailable": 3})
        return profile(model="/models/tiny", env={"V": value}), rack(hosts, "process"), chat

    gpufleet.apply(*fleet("old"))
    n1.power_off()
    assert "n1 is unreachable" in gpufleet.apply(*fleet("new"), code=1)
    replicas = gpufleet.replicas(code=1)
    assert [(each["host"], each["state"]) for each in replicas.values()] == [
        ("n1", "unknown"),
        ("n2", "ready"),
        ("n3", "ready"),
    ]
    assert launch_of(replicas["chat-1"])["env"]["V"] == "new"

    gpufleet("drain", "--host", "n1", "--yes")
    assert gpufleet.replicas(code=0)["chat-0"]["url"] == f"http://{n2.address}:8001"
    n1.power_on()
    assert "remove  chat-0 on n1" in gpufleet("undrain", "--host", "n1", "--yes")
    assert n1.run("pgrep -f '[b]in/vllm'", check=False).stdout == ""


def test_an_unknown_host_key_and_an_empty_group_are_refused(gpufleet, start_hosts):
    hosts = start_hosts(1)
    hosts.known_hosts.write_text("")
    hosts.ssh_config.write_text(
        hosts.ssh_config.read_text().replace("StrictHostKeyChecking yes", "").replace("BatchMode yes", "")
    )
    assert "Host key verification failed" in gpufleet.apply(
        profile(), rack(hosts, "process"), deployment(), code=1
    )
    misspelt = pool(ssh={"inventory": str(hosts.inventory), "group": "gpus"}, hardware="cpu")
    assert 'no host in "gpus"' in gpufleet.apply(profile(), misspelt, deployment(), code=2)


def test_a_dropped_connection_is_tried_again(gpufleet, start_hosts, tmp_path):
    hosts = start_hosts(1)
    flaky = tmp_path / "ssh_config"
    relay = f"ssh -F {hosts.ssh_config} -W 127.0.0.1:22 n1"
    flaky.write_text(
        f"ProxyCommand sh -c 'mkdir {tmp_path}/dropped 2>/dev/null || exec {relay}'\n"
        + hosts.ssh_config.read_text()
    )
    gpufleet.write(pool(ssh={"inventory": str(hosts.inventory), "config": str(flaky)}))
    assert [each["host"] for each in gpufleet("facts", "-o", "json")] == ["n1"]
    assert (tmp_path / "dropped").exists()


@pytest.fixture
def mirror(tmp_path, box_address):
    """A package index that holds uv and the stand-in as `vllm`, and a hub that knows one model."""
    site = tmp_path / "mirror"
    script = standin.ENGINE.read_bytes().replace(b"#!/usr/bin/env python3", b"#!python", 1)
    for name, content in (("vllm", script), ("uv", Path(shutil.which("uv")).read_bytes())):
        (site / "simple" / name).mkdir(parents=True)
        with zipfile.ZipFile(site / "simple" / name / f"{name}-1.0-py3-none-any.whl", "w") as wheel:
            program = zipfile.ZipInfo(f"{name}-1.0.data/scripts/{name}")
            program.external_attr = 0o100755 << 16
            wheel.writestr(program, content)
            wheel.writestr(
                f"{name}-1.0.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n"
            )
            wheel.writestr(
                f"{name}-1.0.dist-info/WHEEL",
                "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            )
            wheel.writestr(f"{name}-1.0.dist-info/RECORD", f"{program.filename},,\n")
    (site / "api/models/org/model/revision").mkdir(parents=True)
    (site / "api/models/org/model/revision/main").write_text(json.dumps({"sha": "a" * 40}))
    with ThreadingHTTPServer((box_address, 0), partial(SimpleHTTPRequestHandler, directory=site)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://{box_address}:{server.server_port}"
        server.shutdown()


@pytest.mark.slow
def test_a_site_with_no_internet_builds_its_environment_from_mirrors(gpufleet, start_hosts, mirror):
    hosts = start_hosts(1)
    mirrors = {"pipIndex": f"{mirror}/simple", "hubEndpoint": mirror}

    def fleet(requirement):
        model = profile(engine={"install": {"pip": [requirement]}})
        return model, rack(hosts, "process", mirrors=mirrors), deployment(rollout=UNGATED)

    gpufleet.apply(*fleet("vllm==1.0"))
    replica = gpufleet.replicas(code=0)["chat-0"]
    launch = launch_of(replica)
    revision = launch["argv"][launch["argv"].index("--revision") + 1]
    assert (revision, launch["env"]["HF_ENDPOINT"]) == ("a" * 40, mirror)
    assert "could not install vllm==2.0" in gpufleet.apply(*fleet("vllm==2.0"), code=1)
    assert launch_of(replica)["pid"] == launch["pid"]

    follow = [sys.executable, "-m", "gpufleet", "logs", "--follow", gpufleet.file]
    with subprocess.Popen(follow, stdout=subprocess.PIPE, text=True) as logs:
        logs.stdout.readline()
        standin.call(f"{replica['url']}/standin/fault", {"crash": True})
        assert any("the engine exited with status 0" in line for line in logs.stdout)
        logs.terminate()
    gpufleet("destroy", "--yes", "--purge")
    assert_nothing_is_left(hosts)


def test_real_vllm_is_deployed_over_ssh_and_load_tested_through_a_tunnel(gpufleet, start_hosts, monkeypatch):
    vllm = cpu_vllm()
    hosts = (host,) = start_hosts(1, read_only=venv_paths(vllm.venv)[1:], read_write=[CACHE])
    monkeypatch.setenv("MY_KEY", MARKER)
    args = {**PROFILE["args"], "served-model-name": "smol"}
    gpufleet.apply(
        profile(
            model=str(vllm.model), engine={"command": vllm.command, "version": "0.32.0"}, args=args, env=ENV
        ),
        rack(hosts, "process"),
        deployment(listen="127.0.0.1", secrets={"VLLM_API_KEY": {"env": "MY_KEY"}}, rollout=UNGATED),
        document("LoadTest", "short", inputLen=16, outputLen=8, concurrency=[2], numPrompts=4),
    )
    question = {
        "messages": [{"role": "user", "content": "What is the capital of France?"}],
        "temperature": 0,
        "max_tokens": 20,
    }
    ask = (
        "import sys, urllib.request as u; "
        "print(u.urlopen(u.Request('http://127.0.0.1:8000/v1/chat/completions', "
        "sys.argv[1].encode(), {'Content-Type': 'application/json', "
        "'Authorization': 'Bearer ' + input()})).read())"
    )
    assert "Paris" in host.run("python3", "-c", ask, json.dumps(question), input=MARKER).stdout
    said = gpufleet("bench", "--metrics-file", "-")
    assert "ssh tunnel" in said.lower()
    assert "Mean TTFT" in said
    gpufleet("destroy", "--yes")
    assert host.run("pgrep -if '[v]llm'", check=False).stdout == ""
    assert MARKER not in gpufleet.transcript + host.run("journalctl").stdout


def test_the_replica_role_works_from_a_playbook_of_ones_own(start_hosts, tmp_path, monkeypatch):
    hosts = with_standin(start_hosts(1))
    subprocess.run([sys.executable, "-m", "gpufleet", "export", "roles", tmp_path / "roles"], check=True)
    variables = {
        "name": "chat",
        "runtime": "process",
        "model": "/models/tiny",
        "secrets": {"VLLM_API_KEY": MARKER},
    }
    variables = {f"gpufleet_replica_{name}": value for name, value in variables.items()}
    (tmp_path / "site.yml").write_text(
        json.dumps(
            [{"hosts": "gpu", "gather_facts": False, "vars": variables, "roles": ["gpufleet_replica"]}]
        )
    )
    monkeypatch.setenv("ANSIBLE_SSH_COMMON_ARGS", f"-F {hosts.ssh_config}")
    monkeypatch.setenv("ANSIBLE_PIPELINING", "1")

    def play(*flags):
        done = subprocess.run(
            ["ansible-playbook", "-v", "-i", hosts.inventory, tmp_path / "site.yml", *flags],
            capture_output=True,
            text=True,
        )
        assert (done.returncode, MARKER in done.stdout) == (0, False), done.stdout + done.stderr
        return "changed=1" in done.stdout

    assert play("--check")
    assert_nothing_is_left(hosts)
    assert (play(), play()) == (True, False)
    assert launch_of({"url": f"http://{hosts[0].address}:8000"})["env"]["VLLM_API_KEY"] == MARKER
    assert play("-e", "gpufleet_replica_state=absent")
    assert_nothing_is_left(hosts)
