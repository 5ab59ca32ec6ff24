"""Partitions, power caps and clocks, against a fake that refuses and forgets as the driver does."""

import pytest

from gpufleet.host import tuning
from gpufleet.host.errors import HostError
from tests import fake_amdgpu as fake
from tests.fake_amdgpu.tuned import TunedHost

FIRST, SECOND = "0000:65:00.0", "0000:45:00.0"
SPLIT = {"computePartition": "cpx", "memoryPartition": "nps4"}


@pytest.fixture
def tuned(tmp_path, monkeypatch):
    return lambda model: TunedHost(model, tmp_path, monkeypatch)


def device_count(host):
    return sum(len(gpu.devices) for gpu in host.facts().gpus)


def test_eight_mi300x_become_64_devices_and_come_back(tuned):
    host = tuned(fake.mi300x())
    assert host.apply(**SPLIT, powerCapWatts=600)["changed"]
    assert (device_count(host), host.all("memory"), host.all("cap")) == (64, {"NPS4"}, {600})
    assert host.fake.commands.count("modprobe -r amdgpu") == 1

    done = (len(host.fake.writes), len(host.fake.commands))
    assert not host.apply(**SPLIT, powerCapWatts=600)["changed"]
    assert (len(host.fake.writes), len(host.fake.commands)) == done

    host.apply()
    assert (device_count(host), host.all("memory"), host.all("cap")) == (8, {"NPS1"}, {750})
    assert host.files() == []


def test_a_cap_is_written_in_microwatts_to_each_die(tuned):
    host = tuned(fake.v340())
    host.apply(powerCapWatts=80)
    assert [text for _, text in host.fake.writes] == ["80000000"] * 16


def test_the_value_found_first_is_restored_not_the_default_or_the_previous(tuned):
    host = tuned(fake.mi300x(2))
    with host.fake.changing():
        host.fake.gpu(FIRST).cap = 700
    host.apply(powerCapWatts=600, numaBalancing=False)
    host.apply(powerCapWatts=500, numaBalancing=False)
    host.apply(numaBalancing=False)
    assert [gpu.cap for gpu in host.fake.gpus] == [700, 750]

    with host.fake.changing():
        host.fake.gpu(FIRST).cap = 650
    assert not host.apply(numaBalancing=False)["changed"]


@pytest.mark.parametrize(("preset", "ignored"), [(fake.mi300x, "power1_cap"), (fake.h100, "power.limit")])
def test_a_cap_that_is_accepted_but_does_not_hold_is_a_failure(tuned, preset, ignored):
    host = tuned(preset(1, ignored={ignored}))
    with pytest.raises(HostError, match=r"not applied: 500 W was accepted, but it reads 7[05]0 W"):
        host.apply(powerCapWatts=500)
    plan = host.plan(powerCapWatts=500)
    assert (plan.needs_apply, plan.last_good) == (True, None)
    assert "not applied" in plan.failure
    assert host.boot_failure() is None  # replicas that run there can still restart
    host.apply()
    assert host.files() == []


def test_one_bad_value_stops_every_write(tuned):
    host = tuned(fake.mi300x(2))
    wanted = {
        "host": {"numaBalancing": False},
        "gpus": {FIRST: SPLIT, SECOND: {**SPLIT, "powerCapWatts": 900}},
    }
    with pytest.raises(
        HostError, match=f"powerCapWatts of {SECOND} cannot be 900 W: the range is 75 to 750 W"
    ):
        host.send(wanted)
    assert (host.fake.writes, host.files()) == ([], [])


@pytest.mark.parametrize(
    ("wanted", "message"),
    [
        ({"host": {"powerCap": 1}}, "powerCap is not a setting"),
        ({"gpus": {"0000:01:00.0": {"powerCapWatts": 500}}}, "no GPU at 0000:01:00.0; found: 0000:65"),
        ({"host": {"kernelArgs": ['a"; b']}}, "must be one word"),
        ({"gpus": {"*": {"performanceLevel": "auto", "determinismClockMhz": 1900}}}, "cannot have both"),
    ],
)
def test_a_malformed_request_changes_nothing(tuned, wanted, message):
    host = tuned(fake.mi300x(1))
    with pytest.raises(HostError, match=message):
        host.send(wanted)
    assert (host.fake.writes, host.files()) == ([], [])


def test_a_foreign_process_is_named_and_nothing_is_written(tuned):
    host = tuned(fake.mi300x(2))
    host.fake.hold(4242, "train.py", SECOND)
    with pytest.raises(HostError, match=r"in use by train.py \(pid 4242\)"):
        host.apply(computePartition="cpx", powerCapWatts=600)
    assert (host.fake.writes, host.files()) == ([], [])
    host.apply(powerCapWatts=600)
    assert host.all("cap") == {600}


def test_a_monitor_blocks_partitions_only_on_a_stock_driver_but_a_reload_on_any(tuned):
    host = tuned(fake.mi300x(1, stock_driver=True))
    host.fake.hold(77, "gpuagent")
    with pytest.raises(HostError, match=r"gpuagent \(pid 77\)"):
        host.apply(computePartition="cpx")
    with host.fake.changing():
        host.fake.stock_driver = False
    host.apply(computePartition="cpx")
    with pytest.raises(HostError, match=r"gpuagent \(pid 77\)"):
        host.apply(**SPLIT)
    assert (host.all("compute"), host.all("queued_memory")) == ({"CPX"}, {None})


def test_a_driver_that_stays_busy_for_a_moment_is_waited_for(tuned):
    host = tuned(fake.mi300x(1, busy_writes=3))
    host.apply(computePartition="dpx")
    assert device_count(host) == 2


def test_a_failed_reload_is_reported_and_the_next_apply_finishes_it(tuned):
    host = tuned(fake.mi300x(2, broken={"modprobe -r": "Module amdgpu is in use."}))
    with pytest.raises(HostError, match=r"Module amdgpu is in use.*stays queued"):
        host.apply(**SPLIT)
    assert "stays queued" in host.plan(**SPLIT).failure
    host.fake.broken.clear()
    host.apply(**SPLIT)
    assert (device_count(host), host.boot_failure()) == (16, None)


def test_a_driver_that_did_not_come_back_never_looks_converged(tuned):
    host = tuned(fake.mi300x(2, broken={"modprobe amdgpu": "could not insert 'amdgpu'"}))
    with pytest.raises(HostError, match="could not insert"):
        host.apply(**SPLIT)
    assert "none of the 2 tuned GPUs is visible" in host.plan(**SPLIT).refusals[0]
    assert host.plan().refusals


def test_a_memory_mode_that_the_firmware_ignores_is_a_failure(tuned):
    host = tuned(fake.mi300x(2, ignored={"current_memory_partition"}))
    with pytest.raises(HostError, match="nps4 was accepted, but it reads nps1"):
        host.apply(**SPLIT)


def test_a_reload_keeps_what_the_profile_leaves_alone(tuned):
    host = tuned(fake.mi355x(2))
    with host.fake.changing():
        host.fake.reset_method = 4
        for gpu in host.fake.gpus:
            gpu.cap, gpu.compute, gpu.level, gpu.clock_limit = 1000, "QPX", "perf_determinism", 1900
    host.apply(memoryPartition="nps2")
    assert [host.all(field) for field in ("memory", "compute", "cap", "clock_limit")] == [
        {"NPS2"},
        {"QPX"},
        {1000},
        {1900},
    ]
    assert host.fake.reset_method == 4


def test_a_memory_mode_alone_brings_a_compute_mode_that_goes_with_it(tuned):
    host = tuned(fake.mi300x(1))
    host.apply(memoryPartition="nps4")
    assert host.all("compute") == {"CPX"}
    assert not host.apply(memoryPartition="nps4")["changed"]
    host.apply()
    assert (host.all("compute"), host.all("memory")) == ({"SPX"}, {"NPS1"})


def test_63_of_64_devices_is_not_success_but_can_be_undone(tuned):
    host = tuned(fake.mi300x(free_minors=63))
    with pytest.raises(HostError, match=r"7 of 8 devices.*DRM minors"):
        host.apply(computePartition="cpx")
    assert "7 of 8 devices" in host.plan(computePartition="cpx").refusals[0]
    host.apply()
    assert device_count(host) == 8


def test_a_determinism_clock_is_set_raised_and_undone(tuned):
    host = tuned(fake.mi300x(1))
    for clock in (1500, 1900):
        host.apply(determinismClockMhz=clock)
        assert (host.all("level"), host.all("clock_limit")) == ({"perf_determinism"}, {clock})
    assert not host.apply(determinismClockMhz=1900)["changed"]
    host.apply()
    assert (host.all("level"), host.all("clock_limit")) == ({"auto"}, {None})


def test_only_the_first_die_of_an_mi250_is_capped(tuned):
    host = tuned(fake.mi250())
    assert "both dies" in host.plan(powerCapWatts=450).notes[0]
    host.apply(powerCapWatts=450)
    assert len(host.fake.writes) == 4


def test_an_nvidia_cap_comes_with_persistence_mode_and_leaves_with_it(tuned):
    host = tuned(fake.h100(2))
    host.apply(powerCapWatts=500, resetMethod="mode1", computePartition="cpx")
    host.reboot()
    assert (host.all("cap"), host.all("persistence")) == ({500}, {True})
    assert "zz-gpufleet.conf" not in host.files()
    host.apply()
    assert (host.all("cap"), host.all("persistence"), host.files()) == ({700}, {False}, [])


def test_partitions_lost_at_reboot_show_as_drift_and_hold_engines_until_repaired(tuned):
    host = tuned(fake.mi300x(2))
    spec = {"computePartition": "cpx", "powerCapWatts": 600}
    host.apply(**spec)
    host.fake.boot()
    assert "computePartition: spx -> cpx on 2 GPUs (drain)" in host.plan(**spec).describe()
    assert "has not run" in host.boot_failure()
    tuning.boot(host.root, host.state)
    assert (device_count(host), host.all("cap"), host.boot_failure()) == (16, {600}, None)
    assert not host.plan(**spec).needs_apply


def test_a_boot_that_cannot_partition_holds_engines_but_sets_the_rest(tuned):
    host = tuned(fake.mi300x(1))
    host.apply(computePartition="cpx", transparentHugePages="always")
    host.fake.ignored.add("current_compute_partition")
    with pytest.raises(HostError):
        host.reboot()
    assert "cpx was accepted, but it reads spx" in host.boot_failure()
    assert host.fake.huge_pages == "always"


def test_boot_loads_a_blacklisted_driver(tuned):
    host = tuned(fake.mi300x(1, extra_args="modprobe.blacklist=amdgpu"))
    with host.fake.changing():
        host.fake.load("")
    host.apply(computePartition="qpx")
    host.reboot()
    assert device_count(host) == 4


def test_a_vanished_gpu_does_not_hold_up_the_others(tuned):
    host = tuned(fake.mi300x(2))
    host.apply(powerCapWatts=600)
    host.fake.gpus.pop()
    host.reboot()
    assert (host.all("cap"), host.boot_failure()) == ({600}, None)
    host.apply(powerCapWatts=600)
    assert not host.plan(powerCapWatts=600).needs_apply


def test_a_gpu_in_reset_is_not_given_up_on_when_restoring(tuned):
    host = tuned(fake.mi300x(1))
    host.apply(powerCapWatts=600)
    with host.fake.changing():
        host.fake.gpus[0].resetting = True
    assert "cannot be read" in host.plan().refusals[0]


def test_settings_on_trial_become_the_last_good_only_when_confirmed(tuned):
    host = tuned(fake.mi300x(1))
    host.apply(powerCapWatts=600)
    host.apply(trial=True, powerCapWatts=400)
    host.reboot()
    plan = host.plan(powerCapWatts=400)
    assert (host.all("cap"), plan.on_trial, plan.last_good.gpus) == (
        {400},
        True,
        {FIRST: {"powerCapWatts": 600}},
    )
    tuning.confirm(host.state)
    plan = host.plan(powerCapWatts=400)
    assert (plan.on_trial, plan.last_good) == (False, plan.wanted)


def test_check_mode_tells_the_changes_and_makes_none(tuned):
    host = tuned(fake.mi300x(2))
    result = host.send({"gpus": {"*": {"powerCapWatts": 600}, FIRST: {"powerCapWatts": 500}}}, check=True)
    assert result["changed"]
    assert {change["gpu"]: change["wanted"] for change in result["changes"]} == {FIRST: 500, SECOND: 600}
    assert (host.fake.writes, host.files()) == ([], [])
