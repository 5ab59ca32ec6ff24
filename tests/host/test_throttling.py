import pytest

from gpufleet.host import machine
from gpufleet.host.gpus.sensors import read_sensors
from tests import fake_amdgpu as fake
from tests.host.test_gpus import facts_of


@pytest.mark.parametrize(
    ("busy", "mhz", "watts", "degrees", "causes"),
    [
        (0, 132, 150, 99, []),
        (100, 2100, 750, 70, []),
        (100, 1500, 748, 70, ["power"]),
        (100, 1100, 500, 98, ["thermal"]),
        (100, 1500, 400, 60, []),  # a clock that somebody has set
        ("", 1100, 750, 99, None),
    ],
)
def test_an_amd_gpu_is_throttled_when_busy_and_slow_at_a_limit(tmp_path, busy, mhz, watts, degrees, causes):
    (tmp_path / "hwmon/hwmon3").mkdir(parents=True)
    (tmp_path / "gpu_busy_percent").write_text(f"{busy}\n")
    (tmp_path / "pp_dpm_sclk").write_text("0: 500Mhz\n1: 2100Mhz\n")
    sensors = {"freq1_input": mhz * 10**6, "power1_input": watts * 10**6, "power1_cap": 750 * 10**6}
    for name, value in (sensors | {"temp2_input": degrees * 1000, "temp2_crit": 100_000}).items():
        (tmp_path / "hwmon/hwmon3" / name).write_text(f"{value}\n")
    assert read_sensors(tmp_path)["throttling"] == causes


@pytest.mark.parametrize(
    ("bits", "causes"),
    [("0x0001", ()), ("0x0004", ("power",)), ("0x0048", ("thermal", "other")), ("[N/A]", None)],
)
def test_an_nvidia_gpu_says_why_it_is_throttled(tmp_path, monkeypatch, bits, causes):
    root, run = fake.dump(fake.h100(1), tmp_path), machine.run
    monkeypatch.setattr(machine, "run", lambda *a, **k: run(*a, **k).replace("0x0000000000000001", bits))
    assert facts_of(root).gpus[0].throttling == causes
