import pytest
from msgspec.structs import replace

from gpufleet.model.plan import Change
from gpufleet.model.record import Pins
from gpufleet.plan.history import HISTORY_LENGTH, begin_rollout, finish_rollout
from gpufleet.plan.hosts.settings import TUNING_FAILED
from tests import fake_amdgpu as fake
from tests.documents import deployment, document, pool, profile
from tests.plan.hosts.world import RACK, World, tp, waves

FOUR = deployment(replicas=4)
TUNED = pool(ssh={"inventory": "x"}, hostProfile="tuned")


@pytest.fixture
def world(tmp_path):
    """chat-0 and chat-2 run on n1, chat-1 and chat-3 on n2, and half the GPUs are free."""
    world = World(tmp_path, n1="mi300x", n2="mi300x")
    world.apply(tp(2), RACK, FOUR)
    return world


def test_a_changed_flag_is_shown_and_rolls_within_the_budget(world):
    changed = profile(args={"tp": 2, "speculative-config": {"n": 3}})
    planned = world.plan(changed, RACK, FOUR)
    assert planned.plan.steps[1].changes == (Change(field="--speculative-config.n", after="3"),)
    assert waves(planned) == [[f"update chat-{n}"] for n in range(4)]
    planned = world.plan(changed, RACK, deployment(replicas=4, rollout={"maxUnavailable": "60%"}))
    assert list(map(len, waves(planned))) == [2, 2]


def test_scaling_touches_only_the_difference(world):
    assert waves(world.plan(tp(2), RACK, deployment(replicas=5))) == [["create chat-4"]]
    assert waves(world.plan(tp(2), RACK, deployment(replicas=2))) == [["remove chat-2", "remove chat-3"]]


def test_a_broken_replica_is_mended_before_a_ready_one_is_touched(world):
    world.set("chat-2", state="failed")
    assert waves(world.plan(tp(2, env={"A": 1}), RACK, FOUR))[:2] == [["update chat-2"], ["update chat-0"]]


@pytest.mark.parametrize(
    ("fields", "step", "reason"),
    [
        ({"state": "hung", "reason": "no token"}, "restart", "hung: no token"),
        ({"intact": False}, "restart", "its unit was edited or disabled"),
        ({"state": "starting"}, "wait", "it is still starting"),
    ],
)
def test_drift_is_repaired(world, fields, step, reason):
    world.set("chat-1", **fields)
    assert [(each.action, each.detail) for each in world.plan(tp(2), RACK, FOUR).plan.steps] == [
        (step, reason)
    ]


def test_an_unreachable_hosts_replicas_stay_its_own_and_it_catches_up_later(world):
    world.away = {"n2"}
    planned = world.apply(tp(2, env={"A": 1}), RACK, deployment(replicas=3))
    assert (waves(planned), planned.plan.unreachable) == (
        [["update chat-0"], ["update chat-2"]],
        {"n2": "no route"},
    )
    world.away = set()
    assert waves(world.apply(tp(2, env={"A": 1}), RACK, deployment(replicas=3))) == [
        ["remove chat-3", "update chat-1"]
    ]


def test_a_missing_document_deletes_nothing_without_prune(world):
    planned = world.plan(tp(2), RACK)
    assert (planned.plan.steps, "--prune" in planned.plan.warnings[0]) == ((), True)
    assert len(world.plan(tp(2), RACK, prune=True).plan.steps) == 4
    assert world.plan(tp(2), RACK, FOUR, prune=True, deployments=()).plan.steps == ()


def test_busy_and_overlapping_ports_block_the_plan(world):
    planned = world.plan(tp(2), RACK, FOUR, deployment("code", port=8001))
    assert planned.plan.blockers == (
        "code-0 needs port 8001 on n1, and so does chat-2; choose another `port`",
    )
    world.hosts["n1"] = replace(world.hosts["n1"], ports=frozenset({8000, 8001, 8002}))
    assert world.plan(tp(2, env={"A": 1}), RACK, FOUR).plan.blockers == ()
    assert "another program listens" in world.plan(tp(2), RACK, deployment(replicas=5)).plan.blockers[0]


def test_a_secret_restarts_when_it_changes_and_keeps_its_value_when_it_is_not_here(world):
    documents = tp(2), RACK, deployment(replicas=4, secrets={"KEY": {"env": "MY_KEY"}})
    assert "set $MY_KEY" in world.plan(*documents).plan.blockers[0]
    world.secrets = {"KEY": "one"}
    world.apply(*documents)
    world.secrets = {}
    assert world.plan(*documents).plan.steps == ()
    world.secrets = {"KEY": "two"}
    assert waves(world.plan(*documents)) == [[f"restart chat-{n}"] for n in range(4)]


def test_a_first_pin_restarts_nothing_and_a_moved_one_does(world):
    def pin(commit):
        chat = replace(world.record.deployments["chat"], pins=Pins(commits={"org/model": commit}))
        world.record = replace(world.record, deployments={"chat": chat})

    pin("a")
    assert waves(world.apply(tp(2), RACK, deployment(replicas=5))) == [["create chat-4"]]
    pin("b")
    step = world.plan(tp(2), RACK, deployment(replicas=5)).plan.steps[-1]
    assert step.changes == (Change(field="model commit", before="a", after="b"),)


def test_drain_starts_the_replacements_first_and_rolls_out_no_edit(world):
    planned = world.apply(tp(4, env={"EDITED": 1}), RACK, deployment(replicas=1), drain="n1")
    assert waves(planned) == [["create chat-0", "create chat-2"], ["remove chat-0", "remove chat-2"]]
    assert {slot.host for slot in world.slots().values()} == {"n2"}
    assert world.plan(tp(2), RACK, FOUR).plan.steps == ()
    assert "no room" in world.plan(tp(2), RACK, deployment(replicas=5)).plan.warnings[-1]


def test_a_dead_host_can_be_drained_and_is_cleared_when_it_is_undrained(world):
    world.away = {"n1"}
    planned = world.apply(tp(2), RACK, FOUR, drain="n1")
    assert (waves(planned), planned.plan.unreachable) == ([["create chat-0", "create chat-2"]], {})
    world.away = set()
    assert world.plan(tp(2), RACK, FOUR).plan.steps == ()
    assert waves(world.apply(tp(2), RACK, FOUR, undrain="n1")) == [["remove chat-0", "remove chat-2"]]


def test_with_no_room_a_drained_replica_waits_for_its_host(tmp_path):
    world = World(tmp_path, n1="mi300x")
    world.apply(tp(8), RACK, deployment())
    planned = world.apply(tp(8), RACK, deployment(), drain="n1")
    assert planned.plan.warnings == ("chat-0 cannot run: n1 is drained, and there is no room elsewhere",)
    assert waves(world.apply(tp(8), RACK, deployment(), undrain="n1")) == [["create chat-0"]]


def test_an_unknown_host_is_refused(world):
    assert 'no host "n11"; did you mean "n1"?' in world.plan(tp(2), RACK, FOUR, drain="n11").plan.blockers[0]


def test_live_settings_stop_nothing_and_disruptive_ones_go_host_by_host(world):
    assert waves(world.plan(tp(2), TUNED, FOUR, document("HostProfile", "tuned", powerCapWatts=500))) == [
        ["tune n1", "tune n2"]
    ]
    planned = world.plan(tp(2), TUNED, FOUR, document("HostProfile", "tuned", computePartition="dpx"))
    assert [(list(w.tunings), {s.wanted.slot.host for s in w.starts}) for w in planned.waves] == [
        (["n1"], {"n1"}),
        (["n2"], {"n2"}),
    ]


def test_no_other_host_is_disrupted_while_one_has_failed_its_tuning(world):
    world.record = replace(world.record, drained={"n1": TUNING_FAILED + "EINVAL"})
    planned = world.plan(tp(2), TUNED, FOUR, document("HostProfile", "tuned", computePartition="dpx"))
    assert not any(wave.tunings for wave in planned.waves)
    assert "n2 is not tuned while n1 is drained" in planned.plan.decisions[0]


def test_a_strangers_gpu_process_is_named_before_anything_is_stopped(tmp_path):
    host = fake.mi300x()
    host.hold(77, "trainer", host.gpus[0].pci)
    planned = World(tmp_path, n1=host).plan(TUNED, document("HostProfile", "tuned", computePartition="cpx"))
    assert "n1: trainer (pid 77) uses the GPUs" in planned.plan.blockers[0]


def test_a_reboot_needs_consent(world):
    def plan(**consent):
        return world.plan(
            tp(2), TUNED, FOUR, document("HostProfile", "tuned", kernelArgs=["iommu=pt"], **consent)
        )

    assert (waves(plan()), len(plan().plan.decisions)) == ([["tune n1", "tune n2"]], 2)
    assert waves(plan(reboot="ifNeeded"))[0] == ["tune n1", "restart chat-0", "restart chat-2"]


def test_history_is_bounded_and_never_loses_the_last_good_revision(world):
    record = world.record.deployments["chat"]
    good = record.last_good
    for number in range(HISTORY_LENGTH + 5):
        launches = {"mi300x": replace(good.launches["mi300x"], env={"N": str(number)})}
        record = finish_rollout(begin_rollout(record, launches, by="me", now="now"), "failed")
    assert (len(record.history), record.last_good) == (HISTORY_LENGTH, good)
