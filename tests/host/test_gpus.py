"""Discovery of what no recording holds: sensors, holders, renumbering and faults."""

import shutil

import msgspec
import pytest

from gpufleet.host.gpus.discover import read_facts
from gpufleet.model.facts import Facts, NumaNode
from tests import fake_amdgpu as fake
from tests.fake_amdgpu.model import FakeHost, Gpu
from tests.fake_amdgpu.presets import V340

FIRST, SECOND = "0000:65:00.0", "0000:45:00.0"


def facts_of(root):
    return msgspec.convert(read_facts(root), Facts)


def by_address(root):
    return {gpu.pci: gpu for gpu in facts_of(root).gpus}


def test_an_empty_root_has_no_gpus_and_no_problems(tmp_path):
    assert facts_of(tmp_path) == Facts()


def test_an_mi300x_is_read_in_everyday_units(tmp_path):
    facts = facts_of(fake.dump(fake.mi300x(1), tmp_path))
    (gpu,) = facts.gpus
    assert (facts.kernel_version, facts.rocm_version, gpu.driver_version) == ("6.12.0", "7.2.0", "6.16.6")
    assert facts.numa_nodes[1] == NumaNode(id=1, cpus="1", memory_bytes=1056763904 * 1024)
    assert (gpu.product, gpu.hive, gpu.firmware["vbios"]) == (
        "AMD Instinct MI300X",
        "18091350218769748594",
        "113-FAKE-001",
    )
    assert (gpu.power_watts, gpu.power_cap_watts, gpu.power_cap_min_watts) == (150, 750, 0)
    assert (gpu.temperature_celsius, gpu.memory_temperature_celsius) == (41, 38)
    assert (gpu.shader_clock_mhz, gpu.memory_clock_mhz, gpu.uncorrectable_errors) == (132, 900, 0)


def test_the_second_die_of_an_mi250_has_no_cap_rather_than_a_cap_of_zero(tmp_path):
    gpus = by_address(fake.dump(fake.mi250(), tmp_path))
    assert (gpus[FIRST].power_cap_watts, gpus[FIRST].power_watts) == (560, 112)
    assert (gpus[SECOND].power_cap_watts, gpus[SECOND].power_cap_max_watts) == (None, None)


def test_errors_are_counted_and_unknown_while_they_cannot_be_read(tmp_path):
    host = fake.mi300x(2)
    host.gpu(FIRST).uncorrectable, host.gpu(SECOND).resetting = 3, True
    gpus = by_address(fake.dump(host, tmp_path))
    assert gpus[FIRST].uncorrectable_errors == 3
    assert (gpus[SECOND].uncorrectable_errors, gpus[SECOND].power_cap_watts) == (None, None)


@pytest.mark.parametrize("preset", [fake.mi300x, fake.h100])
def test_devices_keep_their_address_when_the_drivers_order_differs(preset, tmp_path):
    host = preset(4)
    host.hold(9, "python3", SECOND, cgroup="/system.slice/train.service")
    gpus = facts_of(fake.dump(host, tmp_path)).gpus
    assert [(gpu.pci[5:7], gpu.devices[0].index) for gpu in gpus] == [
        ("05", 2),
        ("25", 3),
        ("45", 1),
        ("65", 0),
    ]
    held = [(gpu.pci, one.pid, one.command, one.cgroup) for gpu in gpus for one in gpu.devices[0].holders]
    assert held == [(SECOND, 9, "python3", "/system.slice/train.service")]
    assert len({gpu.uuid for gpu in gpus}) == 4


def test_partitioning_one_gpu_renumbers_the_other(tmp_path):
    host = fake.mi300x(2)
    fake.dump(host, tmp_path)
    with host.changing():
        host.set_compute(host.gpu(FIRST), "dpx")
    gpus = by_address(tmp_path)
    assert [(device.index, device.render_node[-3:]) for device in gpus[FIRST].devices] == [
        (1, "128"),
        (2, "129"),
    ]
    assert [(device.index, device.render_node[-3:]) for device in gpus[SECOND].devices] == [(0, "136")]


def test_monitors_have_the_driver_open_but_hold_no_gpu(tmp_path):
    host = fake.mi300x(2)
    host.hold(1, "gpuagent")
    host.hold(2, "exporter", FIRST, SECOND, render_only_kib=12)
    host.hold(3, "ffmpeg", SECOND, render_only_kib=500_000)
    facts = facts_of(fake.dump(host, tmp_path))
    assert [user.pid for user in facts.driver_users] == [1, 2, 3]
    assert {gpu.pci: [one.pid for one in gpu.devices[0].holders] for gpu in facts.gpus} == {
        FIRST: [],
        SECOND: [3],
    }


def test_a_device_that_a_container_may_not_read_is_reported_and_not_counted(tmp_path):
    fake.dump(fake.mi300x(2), tmp_path)
    shutil.rmtree(tmp_path / "sys/class/kfd/kfd/topology/nodes/2")
    assert by_address(tmp_path)[SECOND].devices[0].index == 0
    assert f"{FIRST} has no compute device" in facts_of(tmp_path).problems[0]


def test_a_gpu_at_another_pci_function_is_not_taken_for_a_partition(tmp_path):
    fake.dump(FakeHost([Gpu("0000:05:00.1", V340, 0)]), tmp_path)
    properties = tmp_path / "sys/class/kfd/kfd/topology/nodes/2/properties"
    properties.chmod(0o644)
    properties.write_text(properties.read_text().replace("location_id 1280", "location_id 1281"))
    assert [(gpu.pci, gpu.devices[0].partition) for gpu in facts_of(tmp_path).gpus] == [("0000:05:00.1", 0)]


def test_a_mig_gpu_offers_no_device_and_says_why(tmp_path):
    host = fake.h100(1)
    host.gpus[0].mig = True
    facts = facts_of(fake.dump(host, tmp_path))
    assert (facts.gpus[0].devices, facts.gpus[0].busy_percent) == ((), None)
    assert "MIG mode" in facts.problems[0]


def test_a_failing_nvidia_smi_is_a_problem_not_an_exception(tmp_path):
    facts = facts_of(
        fake.dump(fake.h100(1, broken={"nvidia-smi": "Driver/library version mismatch"}), tmp_path)
    )
    assert facts.gpus == ()
    assert "version mismatch" in facts.problems[0]
