"""What a plan says of one host, before anything is written."""

from dataclasses import replace

import pytest

from gpufleet.plan.tuning import facts_after
from tests import fake_amdgpu as fake
from tests.fake_amdgpu.model import FakeHost, Gpu
from tests.fake_amdgpu.presets import H100, MI300X, V340
from tests.fake_amdgpu.tuned import TunedHost

AMD, OLD, NVIDIA = "0000:05:00.0", "0000:06:00.0", "0000:07:00.0"


@pytest.fixture
def tuned(tmp_path, monkeypatch):
    return lambda model: TunedHost(model, tmp_path, monkeypatch)


def mixed():
    return FakeHost([Gpu(AMD, MI300X, 0), Gpu(OLD, V340, 0), Gpu(NVIDIA, H100, 1)])


def guest():
    return FakeHost([Gpu(AMD, replace(MI300X, device_id=0x74B5), 0)], has_cpufreq=False)


def one(**fields):
    return lambda: fake.mi300x(1, **fields)


def test_a_plan_shows_current_and_wanted_values_with_their_cost(tuned):
    host = tuned(fake.mi300x(2))
    plan = host.plan(
        numaBalancing=False,
        powerCapWatts=600,
        computePartition="CPX",
        memoryPartition="NPS4",
        kernelArgs=["iommu=pt"],
    )
    assert plan.describe() == [
        "memoryPartition: nps1 -> nps4 on 2 GPUs (driver reload)",
        "computePartition: spx -> cpx on 2 GPUs (drain)",
        "powerCapWatts: 750 W -> 600 W on 2 GPUs (live)",
        "numaBalancing: on -> off (live)",
        "kernelArgs: none -> iommu=pt (reboot)",
    ]
    assert (plan.cost, plan.needs_drain, plan.may_reboot, plan.notes) == ("reboot", True, False, ())
    assert (host.fake.writes, host.files()) == ([], [])


def test_no_profile_on_an_untouched_host_asks_for_nothing(tuned):
    plan = tuned(fake.mi300x(1)).plan()
    assert (plan.needs_apply, plan.cost, plan.refusals) == (False, None, ())


def test_a_value_that_already_holds_is_still_made_to_last(tuned):
    plan = tuned(fake.mi300x(1)).plan(powerCapWatts=750, reboot="ifNeeded")
    assert (plan.changes, plan.needs_apply, plan.may_reboot) == ((), True, True)


def test_a_removed_setting_is_shown_going_back(tuned):
    host = tuned(fake.mi300x(1))
    host.apply(powerCapWatts=600)
    assert host.plan().describe() == ["powerCapWatts: 600 W -> 750 W on 0000:65:00.0 (live, as first found)"]


def test_overrides_go_by_gpu_type_in_order_and_null_takes_back(tuned):
    overrides = [
        {"when": {"vendor": "amd"}, "powerCapWatts": 80, "performanceLevel": "high"},
        {"when": {"gpu": "MI300X"}, "powerCapWatts": None, "determinismClockMhz": 1900},
        {"when": {"arch": ["gfx900"]}, "resetMethod": "mode1"},
        {"when": {"gpu": "mi355x"}, "numaBalancing": False},
    ]
    plan = tuned(mixed()).plan(powerCapWatts=500, overrides=overrides)
    assert plan.refusals == ()
    assert plan.wanted.host == {"resetMethod": "mode1"}
    assert plan.wanted.gpus == {
        AMD: {"determinismClockMhz": 1900, "performanceLevel": "perf_determinism"},
        OLD: {"powerCapWatts": 80, "performanceLevel": "high"},
        NVIDIA: {"powerCapWatts": 500, "persistenceMode": True},
    }


@pytest.mark.parametrize(
    ("model", "spec", "message"),
    [
        (
            fake.v340,
            {"powerCapWatts": 120},
            "powerCapWatts of 16 GPUs cannot be 120 W: the range is 11 to 110 W",
        ),
        (one(), {"powerCapWatts": 60}, "the range is 75 to 750 W"),
        (fake.h100, {"powerCapWatts": 150}, "the range is 200 to 700 W"),
        (fake.v340, {"computePartition": "cpx"}, "put it under an override"),
        (fake.v340, {"resetMethod": "mode2"}, "has no mode2 reset"),
        (fake.v340, {"determinismClockMhz": 1200}, "gfx900 has no determinism mode"),
        (one(), {"determinismClockMhz": 2200}, "the range is 500 to 2100 MHz"),
        (one(), {"performanceLevel": "high"}, "takes only auto or manual"),
        (one(), {"computePartition": "tpx"}, "the host offers spx, dpx, qpx, cpx"),
        (one(), {"computePartition": "spx", "memoryPartition": "nps4"}, "nps4 allows cpx, qpx"),
        (one(), {"computePartition": "cpx", "memoryPartition": "nps2"}, "nps2 allows dpx"),
        (fake.mi355x, {"memoryPartition": "nps4"}, "the host offers nps1, nps2"),
        (one(stock_driver=True), {"memoryPartition": "nps4"}, "cannot switch memory modes"),
        (one(), {"cpuGovernor": "ondemand"}, "the host offers performance, powersave, schedutil"),
        (one(), {"kernelArgs": ["iommu=pt", "iommu=off"]}, "contradict each other"),
        (one(family="other"), {"kernelArgs": ["iommu=pt"]}, "neither update-grub nor grubby"),
        (guest, {"powerCapWatts": 500}, "SR-IOV"),
        (guest, {"computePartition": "cpx"}, "SR-IOV"),
        (guest, {"cpuGovernor": "performance"}, "virtual machines often do not"),
    ],
)
def test_what_the_hardware_does_not_offer_is_refused_with_the_reason(tuned, model, spec, message):
    assert message in " ".join(tuned(model()).plan(**spec).refusals)


def test_whole_gpus_satisfy_spx_and_nps1_where_nothing_can_be_switched(tuned):
    plan = tuned(replace(mixed(), stock_driver=True)).plan(computePartition="spx", memoryPartition="nps1")
    assert (plan.refusals, plan.changes) == ((), ())


def test_a_memory_mode_for_half_a_hive_is_refused(tuned):
    host = tuned(
        FakeHost([Gpu(AMD, MI300X, 0, hive=7), Gpu(OLD, replace(MI300X, device_id=0x74A5), 0, hive=7)])
    )
    plan = host.plan(overrides=[{"when": {"gpu": "mi300x"}, "memoryPartition": "nps4"}])
    assert f"whole XGMI hive, so {OLD} must have it too" in plan.refusals[0]


def test_a_pair_that_amd_has_not_validated_gets_a_note(tuned):
    plan = tuned(fake.mi300x(2)).plan(computePartition="cpx")
    assert plan.notes == ("AMD has not validated cpx with nps1 on mi300x, though the driver accepts it",)


def test_only_disruptive_changes_name_the_processes_in_their_way(tuned):
    host = tuned(fake.mi300x(2))
    host.fake.hold(10, "python3", "0000:65:00.0", "0000:45:00.0")
    host.fake.hold(11, "gpuagent")
    specs = ({"powerCapWatts": 600}, {"computePartition": "cpx"}, {"memoryPartition": "nps4"})
    assert [[holder.pid for holder in host.plan(**spec).blockers] for spec in specs] == [[], [10], [10, 11]]


def test_the_predicted_devices_are_the_ones_that_appear(tuned):
    def layout(facts):
        return [
            (gpu.pci, gpu.compute_partition, [(d.partition, d.vram_bytes) for d in gpu.devices])
            for gpu in facts.gpus
        ]

    host = tuned(fake.mi300x(2))
    for spec in ({"memoryPartition": "nps4"}, {"computePartition": "dpx"}, {}):
        predicted = facts_after(host.facts(), host.plan(**spec))
        host.apply(**spec)
        assert layout(predicted) == layout(host.facts())
