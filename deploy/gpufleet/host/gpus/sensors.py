"""Power, temperature, clocks and error counts of an AMD GPU, from its PCI folder."""

from __future__ import annotations

import re
from pathlib import Path

from ..files import Json
from ..machine import names, numbered, read, read_int

MILLION = 1_000_000
_BUSY_PERCENT = 80
_SLOW_SHARE = 0.9  # of the highest clock
_NEAR_CAP_SHARE = 0.95
_NEAR_CRITICAL_DEGREES = 5


def hwmon_of(device: Path) -> Path:
    """The number changes with every load of the driver."""
    found = numbered(device / "hwmon", "hwmon")
    return device / "hwmon" / f"hwmon{found[0] if found else ''}"


def read_sensors(device: Path) -> Json:
    hwmon = hwmon_of(device)
    temperatures = {
        read(hwmon / f"temp{n}_label"): _scaled(hwmon / f"temp{n}_input", 1000) for n in (1, 2, 3)
    }
    power = _scaled(hwmon / "power1_input", MILLION)
    sensors = {
        "powerWatts": _scaled(hwmon / "power1_average", MILLION) if power is None else power,
        **_power_cap(hwmon),
        "temperatureCelsius": temperatures.get("junction", temperatures.get("edge")),
        "memoryTemperatureCelsius": temperatures.get("mem"),
        "busyPercent": read_int(device / "gpu_busy_percent"),
        "shaderClockMhz": _clock(hwmon / "freq1_input", device / "pp_dpm_sclk"),
        "memoryClockMhz": _clock(hwmon / "freq2_input", device / "pp_dpm_mclk"),
        **_error_counts(device / "ras"),
    }
    return {**sensors, "throttling": _throttling(device, hwmon, sensors)}


def clock_steps(device: Path) -> list[int]:
    """The shader clocks on offer in MHz, without the sleep state."""
    steps = re.findall(r"^\d+: *(\d+)mhz", (read(device / "pp_dpm_sclk") or "").lower(), re.MULTILINE)
    return [int(step) for step in steps]


def _throttling(device: Path, hwmon: Path, sensors: Json) -> list[str] | None:
    """Inferred, since sysfs has no flag for it: busy and slow, at its power cap or near a heat limit."""
    busy, clock, highest = (
        sensors["busyPercent"],
        sensors["shaderClockMhz"],
        max(clock_steps(device), default=0),
    )
    if busy is None or clock is None or not highest:
        return None
    if busy < _BUSY_PERCENT or clock >= _SLOW_SHARE * highest:
        return []
    heats = [[_scaled(hwmon / f"temp{n}_{file}", 1000) for file in ("input", "crit")] for n in (1, 2, 3)]
    watts, cap = sensors["powerWatts"], sensors["powerCapWatts"]
    causes = {
        "power": watts and cap and watts >= _NEAR_CAP_SHARE * cap,
        "thermal": any(now and limit and now >= limit - _NEAR_CRITICAL_DEGREES for now, limit in heats),
    }
    return [cause for cause, applies in causes.items() if applies]


def _scaled(path: Path, divisor: int) -> float | None:
    value = read_int(path)
    return None if value is None else value / divisor


def _power_cap(hwmon: Path) -> Json:
    # The second die of an MI250 reads 0: it has no cap of its own.
    highest = _scaled(hwmon / "power1_cap_max", MILLION) or None
    return {
        "powerCapWatts": _scaled(hwmon / "power1_cap", MILLION) or None,
        "powerCapMinWatts": _scaled(hwmon / "power1_cap_min", MILLION) if highest else None,
        "powerCapMaxWatts": highest,
        "powerCapDefaultWatts": _scaled(hwmon / "power1_cap_default", MILLION) or None,
    }


def _clock(hertz: Path, steps: Path) -> int | None:
    value = read_int(hertz)
    if value is not None:
        return value // MILLION
    current = re.search(r"(\d+)mhz *\*", (read(steps) or "").lower())
    return int(current[1]) if current else None


def _error_counts(ras: Path) -> Json:
    blocks = [read(ras / name) or "" for name in names(ras) if name.endswith("_err_count")]

    def total(kind: str) -> int | None:
        counts = [re.search(rf"^{kind}: *(\d+)", block, re.MULTILINE) for block in blocks]
        known = sum(int(count[1]) for count in counts if count)
        # A block that cannot be read may hold errors, so only a full set of answers proves zero.
        return known if known or (counts and all(counts)) else None

    return {"correctableErrors": total("ce"), "uncorrectableErrors": total("ue")}
