"""AMD GPUs: the PCI devices bound to amdgpu, joined with KFD's logical devices by PCI address."""

from __future__ import annotations

import re
from collections import defaultdict
from pathlib import Path

from ..files import Json
from ..machine import names, numbered, read, read_int
from . import kfd
from .holders import read_holders
from .products import FIXED_COUNTS, device_count, product_of
from .sensors import clock_steps, read_sensors

DRIVER = "sys/bus/pci/drivers/amdgpu"
PCI_ADDRESS = re.compile(r"[0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
FIRMWARE = ("mec", "sdma", "smc", "sos")


def device_folders(root: Path) -> dict[str, Path]:
    """Each physical GPU's folder, by PCI address."""
    bound = {name: root / DRIVER / name for name in names(root / DRIVER) if PCI_ADDRESS.fullmatch(name)}
    if bound:
        return bound
    # A partial copy of sysfs may hold only the DRM class.
    for number in numbered(root / "sys/class/drm", "card"):
        folder = root / f"sys/class/drm/card{number}/device"
        event = dict(line.partition("=")[::2] for line in (read(folder / "uevent") or "").splitlines())
        if event.get("DRIVER") == "amdgpu" and "PCI_SLOT_NAME" in event:
            bound[event["PCI_SLOT_NAME"]] = folder
    return bound


def read_amd(root: Path) -> tuple[list[Json], list[Json], list[str]]:
    """The GPUs, the processes that have the driver open, and what is wrong."""
    folders = device_folders(root)
    nodes = kfd.read_nodes(root)
    holders, users = read_holders(root, nodes)
    devices: dict[str, dict[int, kfd.Node]] = defaultdict(dict)
    for node in nodes:
        # Virtual functions and passed-through GPUs can really sit at a function other than 0.
        own_address = f"{node.pci[:-1]}{node.function}"
        if node.function and own_address in folders:
            devices[own_address].setdefault(0, node)
        else:
            devices[node.pci].setdefault(node.partition, node)
    driver_version = read(root / "sys/module/amdgpu/version")
    gpus = []
    for pci in sorted({*folders, *devices}):
        partitions = dict(sorted(devices[pci].items()))
        gpu = _gpu(pci, folders.get(pci), list(partitions.values()))
        gpu["driverVersion"] = driver_version
        gpu["devices"] = [
            {
                "partition": partition,
                "index": node.position,
                "renderNode": node.render_node,
                "vramBytes": node.vram_bytes(),
                "computeUnits": node.compute_units,
                "holders": holders.get(node.position, []),
            }
            for partition, node in partitions.items()
        ]
        gpus.append(gpu)
    return gpus, users, [problem for problem in map(missing_devices, gpus) if problem]


def missing_devices(gpu: Json) -> str | None:
    found, mode = len(gpu["devices"]), gpu["computePartition"]
    if not found:
        return f"{gpu['pci']} has no compute device: KFD does not list it, or this process may not open it"
    expected = device_count(gpu["deviceId"], mode)
    if mode and expected and found < expected:
        return (
            f"{gpu['pci']} is in {mode.upper()} but has {found} of {expected} devices; the kernel may have "
            "run out of DRM minors: blacklist the BMC's display driver (ast) and reload amdgpu"
        )
    return None


def _gpu(pci: str, folder: Path | None, nodes: list[kfd.Node]) -> Json:
    told = _from_pci(folder) if folder else {}
    if nodes:
        fallback = _from_kfd(nodes, has_pci_folder=folder is not None)
        told = {**fallback, **{key: value for key, value in told.items() if value is not None}}
        told["maxShaderClockMhz"] = (
            max(told.get("maxShaderClockMhz") or 0, fallback["maxShaderClockMhz"] or 0) or None
        )
    gpu: Json = {"pci": pci, "vendor": "amd", "deviceId": None, "computePartition": None, **told}
    product = product_of(gpu["deviceId"])
    if product:
        gpu.update(product=product.name, arch=gpu.get("arch") or product.arch)
    return gpu


def _from_pci(folder: Path) -> Json:
    numa_node = read_int(folder / "numa_node")
    unique_id = read(folder / "unique_id")
    firmware = {name: read(folder / f"fw_version/{name}_fw_version") for name in FIRMWARE}
    firmware["vbios"] = read(folder / "vbios_version")
    return {
        "deviceId": (read(folder / "device") or "").removeprefix("0x") or None,
        "product": read(folder / "product_name"),
        "uuid": f"GPU-{unique_id}" if unique_id and unique_id.strip("0") else None,
        "numaNode": None if numa_node == -1 else numa_node,
        "cpus": read(folder / "local_cpulist"),
        "vramBytes": read_int(folder / "mem_info_vram_total"),
        "vramUsedBytes": read_int(folder / "mem_info_vram_used"),
        "computePartition": _mode(folder / "current_compute_partition"),
        "memoryPartition": _mode(folder / "current_memory_partition"),
        "performanceLevel": read(folder / "power_dpm_force_performance_level"),
        "maxShaderClockMhz": max(clock_steps(folder), default=None),
        "firmware": {name: version for name, version in firmware.items() if version} or None,
        **read_sensors(folder),
    }


def _mode(path: Path) -> str | None:
    mode = (read(path) or "unknown").lower()
    return None if mode == "unknown" else mode


def _from_kfd(nodes: list[kfd.Node], has_pci_folder: bool) -> Json:
    first = nodes[0].properties
    told: Json = {
        "deviceId": f"{first['device_id']:04x}" if first.get("device_id") else None,
        "arch": nodes[0].arch,
        "uuid": f"GPU-{first['unique_id']:016x}" if first.get("unique_id") else None,
        "hive": str(first["hive_id"]) if first.get("hive_id") else None,
        "maxShaderClockMhz": first.get("max_engine_clk_fcompute"),
    }
    # These are weaker than the PCI device's answers: KFD says node 0 for "unknown", and newer drivers
    # can let partitions share memory, so that their sizes add up to more than there is.
    if not has_pci_folder:
        sizes = [node.vram_bytes() or 0 for node in nodes]
        told["numaNode"] = nodes[0].numa_node()
        told["vramBytes"] = sum(sizes) if all(sizes) else None
        told["computePartition"] = _mode_from_dies(told["deviceId"], first.get("num_xcc"))
    return told


def _mode_from_dies(device_id: str | None, dies_per_device: int | None) -> str | None:
    product = product_of(device_id)
    if not product or product.dies == 1 or not dies_per_device:
        return None
    if dies_per_device == 1:
        return "cpx"
    return next(
        (mode for mode, count in FIXED_COUNTS.items() if count * dies_per_device == product.dies), None
    )
