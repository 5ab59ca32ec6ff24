"""Recordings of real hosts give the answers stated for them."""

import re
import tarfile
from pathlib import Path

import msgspec
import pytest

from gpufleet.hardware.table import identify
from gpufleet.host import machine
from gpufleet.host.gpus.discover import read_facts
from gpufleet.model.facts import Facts

DATA = Path(__file__).parents[3] / "shared/data/hosts"
pytestmark = pytest.mark.skipif(not DATA.is_dir(), reason="the recordings in ../shared/data/hosts are absent")


def recorded(name, root):
    with tarfile.open(DATA / f"{name}.tar.gz") as archive:
        members = [member for member in archive if "/caches/" not in member.name]
        archive.extractall(root, members, filter="data")
    return msgspec.convert(read_facts(root), Facts)


def test_mi308x_in_cpx_is_8_gpus_of_4_devices(tmp_path):
    facts = recorded("kfd-mi308x-cpx", tmp_path)
    first = [(f"0000:{bus}:00.0", 0) for bus in ("0a", "80", "a4", "c8")]
    second = [(f"0001:{bus}:00.0", 1) for bus in ("0b", "81", "a5", "c9")]
    assert [(gpu.pci, gpu.numa_node) for gpu in facts.gpus] == first + second
    assert (len({gpu.hive for gpu in facts.gpus}), facts.problems) == (1, ())
    for number, gpu in enumerate(facts.gpus):
        assert (identify(gpu).name, gpu.arch, gpu.vram_bytes) == ("mi308x", "gfx942", 206141652992)
        assert (gpu.compute_partition, gpu.memory_partition, gpu.power_cap_watts) == ("cpx", None, None)
        assert [(one.partition, one.index, one.render_node, one.compute_units) for one in gpu.devices] == [
            (part, number * 4 + part, f"/dev/dri/renderD{128 + number * 8 + part}", 20) for part in range(4)
        ]
        assert [one.vram_bytes for one in gpu.devices] == [51539607552] * 3 + [51522830336]


def test_mi210s_are_in_two_hives_and_not_numbered_by_address(tmp_path):
    gpus = sorted(recorded("kfd-mi210-two-hives", tmp_path).gpus, key=lambda gpu: gpu.devices[0].index)
    assert [gpu.pci[5:7] for gpu in gpus] == ["63", "43", "03", "26", "e3", "c3", "83", "a3"]
    assert [(gpu.numa_node, gpu.hive) for gpu in gpus] == [(0, "12609507387757274807")] * 4 + [
        (1, "18091350218769748594")
    ] * 4
    assert [gpu.devices[0].render_node for gpu in gpus] == [
        f"/dev/dri/renderD{minor}" for minor in range(128, 136)
    ]
    assert {
        (gpu.product, gpu.arch, gpu.vram_bytes, gpu.compute_partition, gpu.devices[0].compute_units)
        for gpu in gpus
    } == {("AMD Instinct MI210", "gfx90a", None, None, 104)}


def test_an_old_kernel_gives_the_architecture_by_device_id(tmp_path):
    (gpu,) = recorded("kfd-vega10-old-kernel", tmp_path).gpus  # its two nodes claim one address
    assert (gpu.pci, gpu.arch, gpu.vram_bytes, gpu.numa_node) == ("0000:19:00.0", "gfx900", 17163091968, 0)
    assert (gpu.hive, gpu.compute_partition, gpu.devices[0].compute_units) == (None, None, 64)


def test_an_intel_card_is_ignored_and_what_is_missing_is_unknown(tmp_path):
    (gpu,) = recorded("drm-vega10-and-i915", tmp_path).gpus
    assert (gpu.pci, gpu.arch, gpu.vram_bytes, gpu.vram_used_bytes) == (
        "0000:09:00.0",
        "gfx900",
        8573157376,
        1490378752,
    )
    assert (gpu.cpus, gpu.performance_level, gpu.shader_clock_mhz) == ("0-15", "manual", 852)
    assert {gpu.numa_node, gpu.power_watts, gpu.temperature_celsius, gpu.uncorrectable_errors} == {None}


def replayed(name, phase, monkeypatch, root):
    """Answers each query with the recorded columns, so a field that the real tool lacks fails."""
    recording = (DATA / f"nvidia-smi-{name}.txt").read_text()

    def run(root, program, query, form, timeout):
        subject, fields = query.removeprefix("--").split("=")
        table = re.search(rf"^# {phase} :: {subject} .*?^#+\n(.*?)(\n\n|\Z)", recording, re.M | re.S)[1]
        header, *rows = (line.split(", ") for line in table.strip().splitlines())
        columns = [column.split(" [")[0] for column in header]
        cells = ([row[columns.index(field)] for field in fields.split(",")] for row in rows)
        return "\n".join(", ".join(re.sub(r" (W|MiB|MHz|%)$", "", cell) for cell in row) for row in cells)

    monkeypatch.setattr(machine, "find_program", lambda root, name: name)
    monkeypatch.setattr(machine, "run", run)
    (gpu,) = msgspec.convert(read_facts(root), Facts).gpus
    return gpu


@pytest.mark.parametrize(
    ("name", "answers"),
    [
        ("h100", ("0000:00:09.0", "2330", "sm_90", 81559, False, True, 700, 200, 700)),
        ("l40s", ("0000:01:00.0", "26b9", "sm_89", 46068, None, False, 350, 100, 350)),
    ],
)
def test_nvidia_gpus_at_idle(name, answers, monkeypatch, tmp_path):
    gpu = replayed(name, "idle", monkeypatch, tmp_path)
    assert (identify(gpu).name, gpu.devices[0].holders) == (name, ())
    assert answers == (
        *(gpu.pci, gpu.device_id, gpu.arch, gpu.vram_bytes / 2**20, gpu.mig, gpu.persistence_mode),
        *(gpu.power_cap_watts, gpu.power_cap_min_watts, gpu.power_cap_max_watts),
    )


def test_an_h100_under_load_has_three_holders(monkeypatch, tmp_path):
    gpu = replayed("h100", "load", monkeypatch, tmp_path)
    assert [holder.pid for holder in gpu.devices[0].holders] == [11327, 11328, 11345]
