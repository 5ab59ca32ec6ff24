"""The gates between real commands, supervisors and stand-in engines."""

import pytest

from gpufleet.rollout.hosts import gating
from tests import fake_amdgpu, standin
from tests.cli.conftest import DirectTransport
from tests.documents import document
from tests.running import launch_of

LOAD = document("LoadTest", "load", inputLen=8, outputLen=8, concurrency=2, numPrompts=2)


@pytest.fixture
def gpu(tmp_path, monkeypatch):
    host = fake_amdgpu.mi300x(1)
    monkeypatch.setattr(
        DirectTransport, "root", str(fake_amdgpu.attach(host, tmp_path / "root", monkeypatch))
    )
    monkeypatch.setattr(gating, "_WATCH_SECONDS", 0)
    return host.gpus[0]


def test_nonsense_is_undone_with_the_evidence_and_a_key_that_only_the_host_has(gpufleet, gpu, monkeypatch):
    def fleet(**env):
        return gpufleet.fleet(hardware=None, env=env, secrets={"VLLM_API_KEY": {"env": "MY_KEY"}})

    monkeypatch.setenv("MY_KEY", "sk-MARKER")
    assert "only the checks that need no baseline apply" in gpufleet.apply(*fleet())
    monkeypatch.delenv("MY_KEY")
    said = gpufleet.apply(*fleet(STANDIN_NONSENSE=1), code=1)
    assert "there is no spare GPU" in said
    assert ["CHECK", "OLD", "NEW", "LIMIT"] in [line.split() for line in said.splitlines()]
    (found,) = gpufleet("history", "-o", "json")
    good, bad = found["history"]
    assert (found["revision"], bad["verdict"], bad["undone"]) == (good["revision"], "failed", True)
    assert f"chat runs its last good revision, {good['revision']}" in said
    assert "replies gone astray" in gpufleet("history")
    (replica,) = gpufleet.replicas(code=0).values()
    assert (replica["revision"], launch_of(replica)["env"]["VLLM_API_KEY"]) == (good["revision"], "sk-MARKER")
    assert "sk-MARKER" not in gpufleet.transcript


def test_too_few_repeats_exit_4_and_rollback_pins_until_resume(gpufleet):
    rollout = {"gates": {"answers": False, "loadTest": "load", "maxRepeats": 1}}
    gpufleet.apply(*gpufleet.fleet(rollout=rollout), LOAD)
    old = launch_of(gpufleet.replicas()["chat-0"])
    changed = *gpufleet.fleet(rollout=rollout, env={"NEW": 1}), LOAD
    assert "the performance gate was inconclusive" in gpufleet.apply(*changed, code=4)
    assert [launch_of(each)["pid"] for each in gpufleet.replicas().values()] == [old["pid"]]
    gpufleet.apply(flags=["--skip-gates"])
    assert 'no revision "r1-0"' in gpufleet("rollback", "--revision", "r1-0", code=2)
    gpufleet.write(*changed, document("ModelProfile", "other", modle="typo"))
    assert "--name passes over" in gpufleet("rollback", "--yes", code=2)
    gpufleet("rollback", "--yes", "--name", "chat")
    gpufleet.write(*changed)
    assert "NEW" not in launch_of(gpufleet.replicas()["chat-0"])["env"]
    assert "pinned to" in gpufleet("status")
    assert "no changes" in gpufleet("apply")
    assert "is no longer pinned" in gpufleet("resume", code=2)


@pytest.mark.parametrize("setting", [{"powerCapWatts": 400}, {"computePartition": "dpx"}], ids=str)
@pytest.mark.long
def test_host_settings_that_spoil_the_answers_are_undone_on_their_host(gpufleet, gpu, monkeypatch, setting):
    def tuned(**settings):
        model, rack, chat = gpufleet.fleet(hardware=None)
        rack["spec"]["hostProfile"] = "tuned"
        return model, rack, chat, document("HostProfile", "tuned", **{"powerCapWatts": 600, **settings})

    judge, seen = gating.Gatekeeper._judge, []

    def judge_after_harm(self, canary, examination):
        seen.append((gpu.cap, gpu.compute))
        if len(seen) == 2:
            raise KeyboardInterrupt
        port = canary.assignment.slot.port
        standin.call(f"http://127.0.0.1:{port}/standin/fault", {"nonsense": len(seen) == 1})
        try:
            return judge(self, canary, examination)
        finally:
            standin.call(f"http://127.0.0.1:{port}/standin/fault", {"nonsense": False})

    gpufleet.apply(*tuned())
    before = gpu.cap, gpu.compute
    monkeypatch.setattr(gating.Gatekeeper, "_judge", judge_after_harm)
    assert "the answers gate failed" in gpufleet.apply(*tuned(**setting), code=1)
    assert (gpu.cap, gpu.compute) == before != seen[0]
    assert [each["state"] for each in gpufleet.replicas().values()] == ["ready"]
    gpufleet.apply(code=130)
    assert "its trial was cut short" in gpufleet.apply()
    assert (gpu.cap, gpu.compute) == seen[0] == seen[2]
    trials = gpufleet("history", "-o", "json")[1]["history"]
    assert [(each["verdict"], each["undone"]) for each in trials] == [
        ("failed", True),
        ("superseded", True),
        ("good", False),
    ]
    assert "no changes" in gpufleet("apply")
