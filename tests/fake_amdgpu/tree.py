"""A FakeHost as the files under /sys, /proc and /dev."""

import errno
import zlib
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from tests.fake_amdgpu.model import GOVERNORS, HUGE_PAGES, refusal

KFD = "sys/class/kfd/kfd"
NODE_CPUS = ("0", "1")  # real on any test machine, so that an engine can be bound to them


class File(NamedTuple):
    text: str | None  # None fails to read with EPERM
    store: Callable | None = None

    @property
    def mode(self):
        return 0o644 if self.store else 0o444


class Link(NamedTuple):
    target: str


def render(host):
    """Every file and link by its path. Folders are implied."""
    tree = _kernel(host)
    for gpu in host.gpus:
        tree.update(_pci_device(host, gpu))
    if host.loaded:
        tree.update(_driver(host))
    return {
        path: File(f"{entry}\n") if isinstance(entry, str | int) else entry for path, entry in tree.items()
    }


def write(host, path, entry, text):
    if not entry.store:
        raise refusal(errno.EACCES)
    if entry.text is None:
        raise refusal(errno.EPERM)
    with host.changing():
        if path.rpartition("/")[2] not in host.ignored:
            entry.store(text.strip())
        host.writes.append((path, text.strip()))


def _knob(value, store):
    return File(f"{value}\n", store)


def _kernel(host):
    pages = " ".join(f"[{mode}]" if mode == host.huge_pages else mode for mode in HUGE_PAGES)
    tree = {
        "proc/cmdline": host.cmdline,
        "proc/sys/kernel/osrelease": "6.12.0",
        "proc/sys/kernel/random/boot_id": host.boot_id,
        "proc/sys/kernel/numa_balancing": _knob(host.numa_balancing, host.set_numa_balancing),
        "sys/kernel/mm/transparent_hugepage/enabled": _knob(pages, host.set_huge_pages),
    }
    for node, cpus in enumerate(NODE_CPUS):
        tree[f"sys/devices/system/node/node{node}/cpulist"] = cpus
        tree[f"sys/devices/system/node/node{node}/meminfo"] = f"Node {node} MemTotal:       1056763904 kB"
    for cpu, governor in enumerate(host.governors if host.has_cpufreq else ()):
        folder = f"sys/devices/system/cpu/cpu{cpu}/cpufreq"
        tree[f"{folder}/scaling_governor"] = _knob(governor, partial(host.set_governor, cpu))
        tree[f"{folder}/scaling_available_governors"] = " ".join(GOVERNORS)
    for pid, process in host.processes.items():
        tree[f"proc/{pid}/comm"] = process.command
        tree[f"proc/{pid}/cgroup"] = f"0::{process.cgroup}"
    return tree


def _pci_device(host, gpu):
    files = {
        "vendor": "0x1002" if gpu.is_amd else "0x10de",
        "device": f"{gpu.product.device_id:#06x}",
        "numa_node": gpu.numa_node,
        "local_cpulist": NODE_CPUS[gpu.numa_node],
    }
    folder = f"devices/pci0000:00/{gpu.pci}"
    tree = {f"sys/bus/pci/devices/{gpu.pci}": Link(f"../../../{folder}")}
    if gpu.is_amd and host.loaded:
        files.update(_amdgpu_files(host, gpu))
        # Like the real ones, these numbers are not the same after a reload.
        hwmon = f"hwmon/hwmon{host.loads + host.gpus.index(gpu)}"
        files.update({f"{hwmon}/{name}": entry for name, entry in _hwmon(host, gpu).items()})
        tree[f"sys/bus/pci/drivers/amdgpu/{gpu.pci}"] = Link(f"../../../../{folder}")
    return {**tree, **{f"sys/{folder}/{name}": entry for name, entry in files.items()}}


def _amdgpu_files(host, gpu):
    product = gpu.product
    lowest, highest = product.clocks
    limit = gpu.clock_limit or highest
    files = {
        "product_name": "",
        "unique_id": f"{_unique_id(gpu):016x}",
        "vbios_version": "113-FAKE-001",
        "fw_version/smc_fw_version": "0x00556f00",
        "mem_info_vram_total": product.vram,
        "mem_info_vram_used": 297766912,
        "gpu_busy_percent": 0,
        "pp_dpm_sclk": f"S: 132Mhz *\n0: {lowest}Mhz \n1: {limit}Mhz ",
        "power_dpm_force_performance_level": _knob(gpu.level, partial(host.set_level, gpu)),
        "pp_od_clk_voltage": _knob(f"OD_SCLK:\n0: {lowest}Mhz\n1: {limit}Mhz", partial(host.set_clock, gpu)),
    }
    if product.target != 90000:
        errors = "Query currently inaccessible" if gpu.resetting else f"ue: {gpu.uncorrectable}\nce: 0\nde: 0"
        files.update({"ras/umc_err_count": errors, "ras/gfx_err_count": "ue: 0\nce: 0"})
    if product.modes:
        files["current_compute_partition"] = _knob(gpu.compute, partial(host.set_compute, gpu))
        files["available_compute_partition"] = ", ".join(
            product.modes["NPS1" if host.stock_driver else gpu.memory]
        )
        files["current_memory_partition"] = gpu.memory
        if not host.stock_driver:
            files["current_memory_partition"] = _knob(gpu.memory, partial(host.set_memory, gpu))
            files["available_memory_partition"] = ", ".join(product.modes)
    return files


def _hwmon(host, gpu):
    microwatts = 1_000_000 * gpu.has_cap
    files = {
        "power1_cap": File(
            None if gpu.resetting else f"{gpu.cap * microwatts}\n", partial(host.set_cap, gpu)
        ),
        "power1_cap_min": 0,
        "power1_cap_max": gpu.product.watts * microwatts,
        "power1_cap_default": gpu.product.watts * microwatts,
        gpu.product.power_file: gpu.product.watts // 5 * microwatts,
        "freq1_input": 132_000_000,
        "freq2_input": 900_000_000,
    }
    for number, (label, degrees) in enumerate((("edge", 35), ("junction", 41), ("mem", 38)), start=1):
        if label in gpu.product.sensors:
            files.update({f"temp{number}_label": label, f"temp{number}_input": degrees * 1000})
    return files


def _driver(host):
    store = host.set_reset_method if host.reset_method_writable else None
    tree = {
        "sys/module/amdgpu/parameters/reset_method": _knob(host.reset_method, store),
        "sys/bus/pci/drivers/amdgpu/bind": "",
        "dev/kfd": File("", lambda text: None),
    }
    if not host.stock_driver:
        tree["sys/module/amdgpu/version"] = "6.16.6"
    for node in range(len(NODE_CPUS)):
        tree[f"{KFD}/topology/nodes/{node}/properties"] = "cpu_cores_count 1\nsimd_count 0"
    devices = _devices(host)
    for node, ((pci, partition), minor) in enumerate(devices.items(), start=len(NODE_CPUS)):
        files = _kfd_node(host.gpu(pci), partition, minor)
        tree.update({f"{KFD}/topology/nodes/{node}/{name}": entry for name, entry in files.items()})
        tree[f"dev/dri/renderD{minor}"] = ""
    for pid, process in host.processes.items():
        tree.update(_process(host, pid, process, devices))
    return tree


def _devices(host):
    """The render minor of each (pci, partition), in KFD's order. A GPU keeps eight minors even in SPX."""
    devices = {}
    amd = {gpu.pci: gpu for gpu in host.gpus if gpu.is_amd}
    for pci in (pci for pci in host.kfd_order if pci in amd):
        first = list(amd).index(pci) * (8 if amd[pci].product.modes else 1)
        for partition in range(amd[pci].partitions):
            if first + partition < host.free_minors:
                devices[pci, partition] = 128 + first + partition
    return devices


def _kfd_node(gpu, partition, minor):
    domain, bus, _ = gpu.pci.split(":")
    properties = {
        "cpu_cores_count": 0,
        "simd_count": gpu.product.compute_units * 4 // gpu.partitions,
        "simd_per_cu": 4,
        "gfx_target_version": gpu.product.target,
        "vendor_id": 0x1002,
        "device_id": gpu.product.device_id,
        "location_id": int(bus, 16) << 8 | partition,
        "domain": int(domain, 16),
        "drm_render_minor": minor,
        "hive_id": gpu.hive,
        "max_engine_clk_fcompute": gpu.product.clocks[1],
        "local_mem_size": 0,
        "unique_id": _unique_id(gpu) + partition,
        "num_xcc": gpu.product.dies // gpu.partitions,
    }
    return {
        "properties": "\n".join(f"{key} {value}" for key, value in properties.items()),
        "gpu_id": _gpu_id(gpu, partition),
        "mem_banks/0/properties": f"heap_type 1\nsize_in_bytes {gpu.product.vram // gpu.partitions}",
        "io_links/0/properties": f"type 2\nnode_to {gpu.numa_node}\nweight 20",
    }


def _process(host, pid, process, devices):
    tree = {}
    uses_kfd = process.render_only_kib is None
    for descriptor, (device, minor) in enumerate(devices.items(), start=3):
        # ROCm opens every render node and has a vram file for every device, used or not.
        if uses_kfd or device in process.devices:
            tree[f"proc/{pid}/fd/{descriptor}"] = Link(f"/dev/dri/renderD{minor}")
        if uses_kfd:
            gpu_id = _gpu_id(host.gpu(device[0]), device[1])
            tree[f"{KFD}/proc/{pid}/vram_{gpu_id}"] = 2**32 * (device in process.devices)
        elif device in process.devices:
            tree[f"proc/{pid}/fdinfo/{descriptor}"] = f"drm-memory-vram:\t{process.render_only_kib} KiB"
    return tree


def _unique_id(gpu):
    return 0xF000_0000_0000_0000 | zlib.crc32(gpu.pci.encode()) << 8


def _gpu_id(gpu, partition):
    return int(gpu.pci[5:7], 16) << 8 | gpu.partitions << 4 | partition
