"""Hosts to test on. Each takes any field of FakeHost, such as `family="rhel"`."""

from dataclasses import replace

from tests.fake_amdgpu.model import GIB, FakeHost, Gpu, Product

MIB = 2**20
ALL_MODES = ("SPX", "DPX", "QPX", "CPX")
FIXED_LEVELS = ("auto", "low", "high", "manual")
THREE_SENSORS = ("edge", "junction", "mem")
MI300X = Product(
    0x74A1,
    90402,
    196592 * MIB,
    750,
    304,
    dies=8,
    modes={"NPS1": ALL_MODES, "NPS2": ("DPX",), "NPS4": ("QPX", "CPX")},
)
MI355X = Product(
    0x75A3,
    90500,
    294896 * MIB,
    1400,
    256,
    (500, 2400),
    dies=8,
    modes={"NPS1": ALL_MODES, "NPS2": ALL_MODES[1:]},
)
V340 = Product(0x6864, 90000, 16 * GIB - 16 * MIB, 110, 56, (852, 1500), FIXED_LEVELS, sensors=THREE_SENSORS)
MI250 = replace(
    Product(0x740C, 90010, 64 * GIB - 16 * MIB, 560, 104, (500, 1700), (*FIXED_LEVELS, "perf_determinism")),
    sensors=THREE_SENSORS,
    power_file="power1_average",
)
H100 = Product(0x2330, 0, 81559 * MIB, 700)
HIVE = 18091350218769748594  # past what a signed 64-bit number or a double can hold
# In the order in which the driver numbers them, which is not the order of their addresses.
BUSES = (0x65, 0x45, 0x05, 0x25, 0xE5, 0xC5, 0x85, 0xA5)


def _eight(product, count, hive):
    return [Gpu(f"0000:{bus:02x}:00.0", product, bus // 0x80, hive) for bus in BUSES[:count]]


def mi300x(count=8, **fields):
    return FakeHost(_eight(MI300X, count, HIVE), **fields)


def mi355x(count=8, **fields):
    return FakeHost(_eight(MI355X, count, HIVE), **fields)


def mi250(**fields):
    """Four modules of two dies, of which only the first has a power cap."""
    gpus = _eight(MI250, 8, HIVE)
    for second in gpus[1::2]:
        second.has_cap = False
    return FakeHost(gpus, **fields)


def v340(**fields):
    """Sixteen gfx900 dies over two sockets, with no XGMI, on a kernel whose reset method needs a reboot."""
    gpus = [
        Gpu(f"0000:{socket * 0x80 + 5 + die * 3:02x}:00.0", V340, socket)
        for socket in (0, 1)
        for die in range(8)
    ]
    return FakeHost(gpus, **{"stock_driver": True, "reset_method_writable": False, **fields})


def h100(count=8, **fields):
    return FakeHost(_eight(H100, count, 0), **fields)


PRESETS = {preset.__name__: preset for preset in (mi300x, mi355x, mi250, v340, h100)}
