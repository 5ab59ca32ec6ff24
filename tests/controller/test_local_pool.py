"""The controller on a local pool with a real supervisor, launcher and stand-in engines."""

import json
import shlex
from pathlib import Path

import pytest

from gpufleet.host.replicas.lifecycle import stop_replicas
from gpufleet.host.site import Site
from tests import fake_amdgpu, standin
from tests.cli.conftest import DirectTransport
from tests.controlling import running_controller
from tests.documents import document
from tests.running import eventually, launch_of

QUICK = ("--interval=1s", "--timeout=2s", "--restart-after=1s")
SHORT = document(
    "LoadTest", "short", inputLen=8, outputLen=4, concurrency=2, numPrompts=4, slo={"ttftP99Ms": 60000}
)


def engines(controller):
    groups = json.loads(controller.get("/targets"))
    return {group["labels"]["replica"]: {"url": f"http://{group['targets'][0]}"} for group in groups}


def freeze(replica):
    standin.call(f"{replica['url']}/standin/fault", {"hang": True})


@pytest.mark.long
def test_it_deploys_load_tests_repairs_and_never_prunes(gpufleet, monkeypatch):
    monkeypatch.setenv("KEY", "marker-5f2e")
    model, pool, chat = gpufleet.fleet(replicas=2, secrets={"VLLM_API_KEY": {"env": "KEY"}})
    gpufleet.write(
        model,
        pool,
        {**chat, "spec": {**chat["spec"], "monitor": {"loadTest": "short", "every": "2s"}}},
        SHORT,
    )
    with running_controller(gpufleet.file, *QUICK, root="/") as controller:
        controller.until("bench_slo_met", 1, deployment="chat")
        assert controller.value("monitor_ttft_seconds_bucket", le="+Inf") % 4 == 0
        assert controller.value("bench_output_token_energy_joules") is None
        gpufleet.write(model, pool, chat)
        controller.until("monitor_period_seconds", None)
        controller.until("deployment_replicas_ready", 2)
        assert controller.value("rollout_info", verdict="good") == 1
        replicas = engines(controller)
        pids = {name: launch_of(each)["pid"] for name, each in replicas.items()}

        gpufleet.write({**model, "spec": {**model["spec"], "engine": {"command": ["/none"]}}}, pool, chat)
        eventually(lambda: controller.value("reconcile_errors_total"))
        gpufleet.file.write_text("kind: [")
        controller.until("documents_valid", 0)
        freeze(replicas["chat-0"])
        controller.until("deployment_repairs_total", 1)
        controller.until("deployment_replicas_ready", 2)
        assert [launch_of(each)["pid"] == pids[name] for name, each in replicas.items()] == [False, True]
        assert [each["replica"] for each in controller.events("restart")] == ["chat-0"]
        (words,) = controller.events("last-words")
        assert f"pid={pids['chat-0']}" in Path(words["file"]).read_text()

        gpufleet.write(model, pool, chat)
        controller.until("documents_valid", 1)
        gpufleet.write(model, pool)
        controller.until("deployment_document_missing", 1)
        stop_replicas(Site("rack", state=gpufleet.home / "local", supervisor="supervisord"), ["chat-1"])
        eventually(lambda: launch_of(replicas["chat-1"])["pid"] != pids["chat-1"])
        eventually(lambda: "is locked" not in gpufleet.apply(flags=["--prune"], code=None))
        eventually(lambda: controller.events("deployments-forgotten"))
        eventually(lambda: 'deployment="chat"' not in controller.get("/metrics"))
        assert not standin.is_listening(gpufleet.port)
        assert "marker-5f2e" not in controller.read_log() + controller.get("/metrics")
        assert controller.stop() == 0


def test_observing_reports_drift_and_hangs_and_changes_nothing(gpufleet):
    gpufleet.apply(*gpufleet.fleet())
    replica = gpufleet.replicas()["chat-0"]
    pid = launch_of(replica)["pid"]
    gpufleet.write(*gpufleet.fleet(replicas=2))
    freeze(replica)
    with running_controller(gpufleet.file, *QUICK, "--observe-only", root="/") as controller:
        controller.until("pool_drift_steps", 1, kind="workload")
        eventually(lambda: controller.states() == {"chat-0": "hung"})
        gpufleet.write(*gpufleet.fleet(replicas=3))
        controller.until("pool_drift_steps", 2, kind="workload")
        assert controller.value("restart_budget_remaining") == 5
    assert (launch_of(replica)["pid"], standin.is_listening(gpufleet.port + 1)) == (pid, False)


@pytest.mark.long
def test_sigterm_in_a_rollout_gives_the_lock_back(gpufleet):
    gpufleet.write(*gpufleet.fleet(env={"STANDIN_LOAD_SECONDS": 600}))
    with running_controller(gpufleet.file, *QUICK, root="/") as controller:
        eventually(lambda: controller.states() == {"chat-0": "starting"})
        assert [path for path in gpufleet.files() if path.name == "lock.json"]
        assert controller.stop() == 0
        assert controller.events("interrupted")
    assert not [path for path in gpufleet.files() if path.name == "lock.json"]


@pytest.mark.long
def test_a_wedged_gpu_leaves_placement_and_its_whole_hive_is_named(gpufleet, tmp_path, monkeypatch):
    root = fake_amdgpu.dump(fake_amdgpu.mi300x(), tmp_path / "root")
    monkeypatch.setattr(DirectTransport, "root", str(root))
    wedged = tmp_path / "wedged"
    model, *rest = gpufleet.fleet(hardware=None, args={"tp": 4}, replicas=2)
    script = (
        f'grep -sqx "$HIP_VISIBLE_DEVICES" {wedged} && export STANDIN_FAIL_START="RuntimeError: HIP error"'
    )
    model["spec"]["engine"]["command"] = [
        "sh",
        "-c",
        f'{script}; exec {shlex.join(standin.COMMAND)} "$@"',
        "vllm",
    ]
    gpufleet.apply(model, *rest)
    sick, well = gpufleet.replicas().values()
    pid = launch_of(well)["pid"]
    with running_controller(gpufleet.file, *QUICK, root=root) as controller:
        controller.until("gpu_power_cap_watts", 750, gpu=sick["pci"][0])
        wedged.write_text(launch_of(sick)["env"]["HIP_VISIBLE_DEVICES"])
        freeze(sick)
        found = eventually(lambda: controller.samples("gpu_quarantined"), 90)
        assert {each.labels["gpu"] for each in found} == set(sick["pci"])
        assert {each.labels["replicas"] for each in found} == {"chat-0 chat-1"}
        assert controller.events("quarantine")[0]["hive"] == ["chat-0", "chat-1"]
        assert len(controller.events("restart")) == 1
    assert launch_of(well)["pid"] == pid
