"""A host's GPUs and kernel, behaving as amdgpu's source says they do.

It shares no code with gpufleet, so that a mistake there is not repeated here.
"""

import errno
import os
import re
import uuid
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

GIB = 2**30
PARTITIONS = {"SPX": 1, "DPX": 2, "QPX": 4}
MODE_AT_LOAD = {"NPS1": "SPX", "NPS2": "DPX", "NPS4": "CPX"}
GOVERNORS = ("performance", "powersave", "schedutil")
HUGE_PAGES = ("always", "madvise", "never")
BOOT_ARGS = "root=/dev/sda2 ro pci=noaer quiet"


def refusal(code):
    return OSError(code, os.strerror(code))


@dataclass(frozen=True)
class Product:
    device_id: int
    target: int  # KFD's gfx_target_version; 0 for NVIDIA
    vram: int
    watts: int
    compute_units: int = 0
    clocks: tuple = (500, 2100)
    levels: tuple = ("auto", "manual", "perf_determinism")
    modes: dict = field(default_factory=dict)  # the compute modes of each memory mode
    dies: int = 1
    sensors: tuple = ("junction", "mem")
    power_file: str = "power1_input"


@dataclass(eq=False)
class Gpu:
    pci: str
    product: Product
    numa_node: int
    hive: int = 0
    has_cap: bool = True
    memory: str = "NPS1"
    queued_memory: str | None = None
    compute: str = "SPX"
    cap: int = 0
    level: str = "auto"
    clock_limit: int | None = None
    staged_clock: int | None = None
    persistence: bool = False
    mig: bool = False
    uncorrectable: int = 0
    resetting: bool = False

    @property
    def is_amd(self):
        return bool(self.product.target)

    @property
    def partitions(self):
        return PARTITIONS.get(self.compute, self.product.dies)


@dataclass
class Process:
    command: str
    devices: list  # of (pci, partition); empty for one that only has /dev/kfd open
    cgroup: str = "/user.slice"
    render_only_kib: int | None = None  # it has opened render nodes but not /dev/kfd


@dataclass(eq=False)
class FakeHost:
    """Change any field inside `with host.changing():`, so that the files follow."""

    gpus: list
    family: str = "debian"  # or rhel
    stock_driver: bool = False  # as in Linux 6.12: no memory modes, and any KFD user blocks every GPU
    reset_method_writable: bool = True
    free_minors: int = 64  # 63 when the BMC's display has taken one
    ignored: set = field(default_factory=set)  # names of files whose writes succeed and do nothing
    broken: dict = field(default_factory=dict)  # the start of a command line, and its error message
    busy_writes: int = 0  # how many more partition writes meet a lingering EBUSY
    extra_args: str = ""  # added by the bootloader, after all that the host configures
    bootloader_ignores_config: bool = False
    has_cpufreq: bool = True
    processes: dict = field(default_factory=dict)
    writes: list = field(default_factory=list)  # (path, text) of every accepted write
    commands: list = field(default_factory=list)  # every command line run
    root: Path | None = None  # where /etc and /boot are, once it is installed
    loads: int = 0
    boots: int = 0

    def __post_init__(self):
        self.changed = None  # called after each change, by whatever shows the files
        self.boot()

    def __getstate__(self):
        return {**self.__dict__, "changed": None}

    @contextmanager
    def changing(self):
        try:
            yield
        finally:
            if self.changed:
                self.changed()

    def gpu(self, pci):
        return next(gpu for gpu in self.gpus if gpu.pci == pci)

    def hold(self, pid, command, *devices, **details):
        """Starts a process on devices, each a PCI address or (address, partition)."""
        with self.changing():
            places = [(device, 0) if isinstance(device, str) else device for device in devices]
            self.processes[pid] = Process(command, places, **details)

    def release(self, pid):
        with self.changing():
            self.processes.pop(pid, None)

    def boot(self, boot_id=None):
        with self.changing():
            self.boots += 1
            self.boot_id = boot_id or str(uuid.uuid4())
            self.processes = {}
            configured = None if self.bootloader_ignores_config else self.stored("boot/entry")
            self.cmdline = f"{configured or BOOT_ARGS} {self.extra_args}".strip()
            balancing = re.findall(r"^kernel\.numa_balancing *= *(\d)", self.config("etc/sysctl.d"), re.M)
            self.numa_balancing = int(balancing[-1]) if balancing else 1
            self.huge_pages = "madvise"
            self.governors = ["schedutil"] * 4
            for gpu in self.gpus:
                gpu.queued_memory, gpu.persistence, gpu.cap = None, False, gpu.product.watts
            self.loaded = False
            if any(gpu.is_amd for gpu in self.gpus) and "modprobe.blacklist=amdgpu" not in self.cmdline:
                self.load(self.stored("boot/initramfs") or "")

    def stored(self, path):
        return (self.root / path).read_text() if self.root and (self.root / path).exists() else None

    def config(self, folder):
        return (
            "".join(file.read_text() for file in sorted((self.root / folder).glob("*.conf")))
            if self.root
            else ""
        )

    def load(self, modprobe_config):
        options = "\n".join(re.findall(r"^options amdgpu (.*)", modprobe_config, re.M))
        methods = re.findall(r"reset[-_]method=(-?\d+)", f"{options} {self.cmdline}")
        self.reset_method = int(methods[-1]) if methods else -1
        self.loaded = True
        self.loads += 1
        amd = [gpu for gpu in self.gpus if gpu.is_amd]
        for gpu in amd:
            gpu.compute = MODE_AT_LOAD[gpu.memory]
            gpu.cap, gpu.level, gpu.clock_limit = gpu.product.watts, "auto", None
        self.kfd_order = [gpu.pci for gpu in amd]

    def unload(self):
        self.loaded = False
        for gpu in self.gpus:
            gpu.memory, gpu.queued_memory = gpu.queued_memory or gpu.memory, None

    def set_compute(self, gpu, text):
        mode = text.upper()
        if mode == gpu.compute:
            return
        if mode not in gpu.product.modes[gpu.memory]:
            raise refusal(errno.EINVAL)
        users = [process for process in self.processes.values() if process.render_only_kib is None]
        on_this_gpu = any(pci == gpu.pci for process in users for pci, _ in process.devices)
        if on_this_gpu or (users and self.stock_driver) or self.busy_writes:
            self.busy_writes = max(0, self.busy_writes - 1)
            raise refusal(errno.EBUSY)
        gpu.compute = mode
        self.kfd_order = [*(pci for pci in self.kfd_order if pci != gpu.pci), gpu.pci]

    def set_memory(self, gpu, text):
        mode = _choice(text.upper(), gpu.product.modes)
        if mode != gpu.memory:  # the active mode does not cancel a request
            for member in self.gpus:
                if member is gpu or (gpu.hive and member.hive == gpu.hive):
                    member.queued_memory = mode

    def set_cap(self, gpu, text):
        watts = _number(text) // 1_000_000
        if not gpu.has_cap or watts > gpu.product.watts:
            raise refusal(errno.EINVAL)
        gpu.cap = watts or (gpu.product.watts if gpu.product.target == 90000 else gpu.cap)

    def set_level(self, gpu, text):
        gpu.level = _choice(text, gpu.product.levels)
        if gpu.level == "auto":
            gpu.clock_limit = None

    def set_clock(self, gpu, text):
        request = re.fullmatch(r"s 1 (\d+)", text)
        lowest, highest = gpu.product.clocks
        if gpu.level not in ("manual", "perf_determinism"):
            raise refusal(errno.EINVAL)
        if text == "c":
            gpu.clock_limit = gpu.staged_clock
        elif request and lowest <= int(request[1]) <= highest:
            gpu.staged_clock = int(request[1])
        else:
            raise refusal(errno.EINVAL)

    def set_numa_balancing(self, text):
        self.numa_balancing = _choice(_number(text), range(4))

    def set_huge_pages(self, text):
        self.huge_pages = _choice(text, HUGE_PAGES)

    def set_governor(self, cpu, text):
        self.governors[cpu] = _choice(text, GOVERNORS)

    def set_reset_method(self, text):
        self.reset_method = _number(text)


def _number(text):
    if not re.fullmatch(r"-?\d+", text):
        raise refusal(errno.EINVAL)
    return int(text)


def _choice(value, choices):
    if value not in choices:
        raise refusal(errno.EINVAL)
    return value
