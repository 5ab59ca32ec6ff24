"""The controller with real vLLM, Ansible and Prometheus. A second one has stand-ins on fake GPUs."""

import contextlib
import json
import re
import subprocess
import sys
import time
from importlib import resources
from pathlib import Path

import psutil
import pytest
import yaml

from gpufleet.cli.changes import destroy
from tests import fake_amdgpu, standin
from tests.cli.conftest import DirectTransport, LocalOperator
from tests.controlling import running_controller
from tests.documents import deployment, document, pool, profile
from tests.real.cpu_vllm import ENV, cpu_vllm
from tests.real.prometheus import promtool, running_prometheus
from tests.running import eventually

MONITORING = resources.files("gpufleet.manifests") / "monitoring"
SHORT = document(
    "LoadTest",
    "short",
    **{"inputLen": 8, "outputLen": 4, "concurrency": 2, "numPrompts": 2},
    **{"goodput": {"ttftMs": 60000}, "slo": {"ttftP99Ms": 60000}},
)
MONITOR = {"loadTest": "short", "every": "5s"}


@contextlib.contextmanager
def controlled(operator, *flags, root=None):
    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        stack.callback(_destroy, operator, root)
        patch.setenv("GPUFLEET_HOME", str(operator.home))
        yield stack.enter_context(running_controller(operator.file, *flags, root=root))


def _destroy(operator, root):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GPUFLEET_HOME", str(operator.home))
        patch.setattr(DirectTransport, "root", str(root or "/"))
        patch.setattr("gpufleet.targets.hosts.ansible.AnsibleTransport", DirectTransport)
        destroy([str(operator.file)], yes=True)


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    vllm, operator = cpu_vllm(), LocalOperator(tmp_path_factory.mktemp("real"))
    args = {"max-model-len": 1024, "max-num-seqs": 2, "enforce-eager": True}
    rollout = {"drainTimeout": "1s", "gates": {"answers": False}}
    operator.write(
        profile(
            model=str(vllm.model), engine={"command": vllm.command, "version": "0.32.0"}, env=ENV, args=args
        ),
        pool("cpu", local={"supervisor": "supervisord"}, hardware="cpu"),
        deployment("real", pool="cpu", port=operator.port, rollout=rollout, monitor=MONITOR),
        SHORT,
    )
    with controlled(operator, "--interval=3s", "--timeout=10s", "--restart-after=3s") as controller:
        controller.engine = f"http://127.0.0.1:{operator.port}"
        eventually(lambda: controller.events("load-test"), 400)
        yield controller


def engine_core(controller):
    port = controller.engine.rpartition(":")[2]
    (server,) = {
        each.pid
        for each in psutil.net_connections()
        if each.status == "LISTEN" and each.laddr.port == int(port)
    }
    return next(
        each for each in psutil.Process(server).children(recursive=True) if "EngineCore" in each.cmdline()[0]
    )


def check(url):
    command = [sys.executable, "-m", "gpufleet", "check", url, "--timeout=10", "-o", "json"]
    return json.loads(subprocess.run(command, capture_output=True).stdout)["state"]


def test_an_overloaded_engine_is_left_alone(real):
    core, hangs = engine_core(real), real.events("replica-state", state="hung")
    flags = ["--max-concurrency=64", "--num-prompts=64", "--random-input-len=256", "--random-output-len=512"]
    with subprocess.Popen(
        [sys.executable, "-m", "gpufleet", "bench", "--base-url", real.engine, *flags]
    ) as load:
        try:
            eventually(lambda: (real.value("replica_requests_waiting") or 0) > 50)
            assert check(real.engine) == "ready"
            time.sleep(15)  # longer than it takes to call a frozen engine hung
            assert real.value("replica_requests_waiting") > 50
        finally:
            load.terminate()
    assert (real.events("replica-state", state="hung"), engine_core(real)) == (hangs, core)
    assert any("queued" in each["message"] for each in real.events("load-test-skipped"))


def test_prometheus_scrapes_it_and_its_engines_and_feeds_every_panel(real, tmp_path):
    operator, root = LocalOperator(tmp_path), fake_amdgpu.dump(fake_amdgpu.mi300x(2), tmp_path / "root")
    long_enough_for_a_power_reading = {**SHORT, "spec": {**SHORT["spec"], "outputLen": 60}}
    fleet = operator.fleet(hardware=None, env={"STANDIN_ITL_MS": 2}, monitor=MONITOR)
    operator.write(*fleet, long_enough_for_a_power_reading)
    dashboard = json.loads((MONITORING / "dashboard.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel.get("targets", ())]
    queries = [re.sub(r"\$(pool|deployment)", ".*", x).replace("$__rate_interval", "2m") for x in queries]

    with controlled(operator, "--interval=1s", root=root) as on_gpus:
        with running_prometheus(tmp_path, _config(real, on_gpus)) as prometheus:
            eventually(lambda: on_gpus.events("reconciled"), 120)
            standin.call(f"http://127.0.0.1:{operator.port}/standin/fault", {"itl_ms": 50})
            with contextlib.suppress(AssertionError):
                eventually(lambda: time.sleep(1) or all(map(prometheus.query, queries)), 90)
            assert [query for query in queries if not prometheus.query(query)] == []
            scraped = {each["metric"].get("replica") for each in prometheus.query("up == 1")}
            assert scraped == {None, "real-0", "chat-0"}
            rules = [rule for group in prometheus.api("rules")["groups"] for rule in group["rules"]]
            assert rules
            assert [rule["name"] for rule in rules if rule["health"] == "err"] == []
        for controller in (real, on_gpus):
            promtool("check", "metrics", text=controller.get("/metrics"))


def _config(*controllers):
    """The shipped one, with these controllers' addresses and short intervals."""
    config = yaml.safe_load((MONITORING / "prometheus.yml").read_text())
    own, engines = config["scrape_configs"]
    own["static_configs"][0]["targets"] = [each.url.removeprefix("http://") for each in controllers]
    engines["http_sd_configs"] = [
        {"url": f"{each.url}/targets", "refresh_interval": "2s"} for each in controllers
    ]
    intervals = dict.fromkeys(config["global"], "2s")
    return config | {"global": intervals, "rule_files": [str(MONITORING / x) for x in config["rule_files"]]}


def test_a_frozen_engine_core_is_reported_and_replaced(real):
    frozen = engine_core(real)
    frozen.suspend()
    assert check(real.engine) == "hung"
    eventually(lambda: real.states() == {"real-0": "hung"})
    real.until("deployment_repairs_total", 1, seconds=400)
    real.until("replica_restarts_total", 1)
    assert (frozen.is_running(), check(real.engine)) == (False, "ready")
    assert "Application startup complete" in Path(real.events("last-words")[0]["file"]).read_text()


def test_each_alert_fires_when_it_should_and_not_before():
    cases = Path(__file__).with_name("alerts.test.yml")
    promtool("test", "rules", cases)
    assert set(re.findall(r"alert: (\w+)", (MONITORING / "alerts.yml").read_text())) == set(
        re.findall(r"alertname: (\w+)", cases.read_text())
    )
