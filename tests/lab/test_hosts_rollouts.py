"""Rollouts on real hosts behind real HAProxy, while users stream."""

import http.client
import json
import subprocess
import sys
import threading
from collections import Counter
from pathlib import Path

import pytest

from tests.documents import deployment, profile
from tests.lab.host_fleet import assert_nothing_is_left, rack, with_standin
from tests.running import Operator, eventually, launch_of

MODEL = "/models/tiny"


class Users:
    """Each keeps one connection open, as an SDK does, and never retries."""

    def __init__(self, address, count=4):
        self.outcomes, self._done = Counter(), threading.Event()
        self._threads = [threading.Thread(target=self._stream, args=(address,)) for _ in range(count)]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._done.set()
        for thread in self._threads:
            thread.join()

    def _stream(self, address):
        connection = http.client.HTTPConnection(address, timeout=30)
        body = json.dumps({"model": MODEL, "prompt": "a", "max_tokens": 200, "stream": True})
        while not self._done.is_set():
            try:
                connection.request("POST", "/v1/completions", body, {"content-type": "application/json"})
                text = connection.getresponse().read().decode()
                whole = text.count("data: ") == 201 and text.rstrip().endswith("[DONE]")
                self.outcomes["nonsense" if "zq" in text else "whole" if whole else text[-200:]] += 1
            except (OSError, http.client.HTTPException) as error:
                self.outcomes[repr(error)] += 1
                connection.close()
                self._done.wait(0.2)


def status_of(address, path):
    connection = http.client.HTTPConnection(address, timeout=10)
    connection.request("GET", path)
    return connection.getresponse().status


def test_good_and_bad_rollouts_lose_no_request_and_no_user_meets_the_bad_canary(start_hosts, tmp_path):
    hosts = n1, n2, lb = with_standin(start_hosts(3))
    gpufleet, address = Operator(tmp_path), f"{lb.address}:80"
    inventory = tmp_path / "hosts.ini"  # in which the frontend's host is outside the pool's group
    lines = hosts.inventory.read_text().splitlines()
    (outsider,) = (line for line in lines if line.split()[:1] == [lb.name])
    inventory.write_text("\n".join([*(line for line in lines if line != outsider), "[edge]", outsider]))

    def fleet(**env):
        return (
            profile(model=MODEL, engine={"version": "0.32.0"}, env={"STANDIN_ITL_MS": 4, **env}),
            rack(hosts, "process", inventory),
            deployment(replicas=3, frontend={"hosts": [lb.name], "port": 80}),
        )

    gpufleet.apply(*fleet())
    paths = ["/v1/models", "/metrics", "/invocations", "/v1/../metrics"]
    assert [status_of(address, path) for path in paths] == [200, 404, 404, 404]
    worker = lb.run("pgrep -nf 'haproxy.*gpufleet'").stdout
    with Users(address) as users:
        assert "the answers gate failed" in gpufleet.apply(*fleet(STANDIN_NONSENSE=1), code=1)
        gpufleet.apply(*fleet(NEW=1))
    assert list(users.outcomes) == ["whole"], users.outcomes
    (status,) = gpufleet("status", "-o", "json")
    assert status["urls"] == [f"http://{address}"]
    assert [(each["routed"], launch_of(each)["env"]["NEW"]) for each in status["replicas"]] == [
        (True, "1")
    ] * 3
    assert {each["host"] for each in status["replicas"]} == {n1.name, n2.name}
    assert lb.run("pgrep -f 'haproxy.*gpufleet'").stdout.count(worker), "it was reloaded"

    lb.reboot()
    eventually(lambda: status_of(address, "/v1/models") == 200)
    assert "no changes" in gpufleet.apply()
    lb.run("systemctl stop gpufleet-rack.chat.frontend")
    assert "it was stopped or edited" in gpufleet.apply()
    assert status_of(address, "/v1/models") == 200
    gpufleet("destroy", "--yes")
    assert_nothing_is_left(hosts)


@pytest.mark.slow
def test_the_frontend_role_works_from_a_users_own_playbook(start_hosts, tmp_path):
    hosts = (host,) = with_standin(start_hosts(1))
    host.run(f"systemd-run vllm serve {MODEL} --port 8000")

    subprocess.run([sys.executable, "-m", "gpufleet", "export", "roles", tmp_path / "roles"], check=True)

    def changes(**variables):
        role = {"role": "gpufleet_frontend", "gpufleet_frontend_name": "chat", **variables}
        (tmp_path / "play.json").write_text(
            json.dumps([{"hosts": "gpu", "gather_facts": False, "roles": [role]}])
        )
        env = {
            "ANSIBLE_ROLES_PATH": str(tmp_path / "roles"),
            "PATH": "/usr/bin:/bin",
            "LC_ALL": "C.UTF-8",
        }
        playbook = Path(sys.executable).with_name("ansible-playbook")
        ssh = f"--ssh-common-args=-F {hosts.ssh_config}"
        done = subprocess.run(
            [playbook, "-i", hosts.inventory, ssh, tmp_path / "play.json"],
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return "changed=0" not in done.stdout

    wanted = {"gpufleet_frontend_servers": ["localhost:8000"]}
    assert [changes(**wanted), changes(**wanted)] == [True, False]
    assert eventually(lambda: status_of(f"{host.address}:80", "/v1/models") == 200)
    assert changes(**wanted, gpufleet_frontend_port=81)
    assert eventually(lambda: status_of(f"{host.address}:81", "/v1/models") == 200)
    assert changes(gpufleet_frontend_state="absent")
    assert not host.run("find /etc /var/lib /run -xdev -name '*gpufleet*'", check=False).stdout
