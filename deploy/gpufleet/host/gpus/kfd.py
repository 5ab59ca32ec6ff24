"""AMD's logical devices, from the topology of the compute driver (KFD)."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from ..machine import numbered, read, read_int

NODES = "sys/class/kfd/kfd/topology/nodes"
PCIE_LINK = 2


class Node(NamedTuple):
    folder: Path
    position: int  # among the GPU nodes, which is how HIP numbers them
    properties: dict[str, int]

    @property
    def pci(self) -> str:
        # The low bits, where a PCI function would be, carry the partition.
        location = self.properties.get("location_id", 0)
        domain = self.properties.get("domain", 0)
        return f"{domain:04x}:{location >> 8 & 0xFF:02x}:{location >> 3 & 31:02x}.0"

    @property
    def function(self) -> int:
        return self.properties.get("location_id", 0) & 7

    @property
    def partition(self) -> int:
        return self.properties.get("location_id", 0) >> 28 or self.function

    @property
    def arch(self) -> str | None:
        version = self.properties.get("gfx_target_version")
        return f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}" if version else None

    @property
    def render_node(self) -> str | None:
        minor = self.properties.get("drm_render_minor")
        return f"/dev/dri/renderD{minor}" if minor and minor > 0 else None

    @property
    def compute_units(self) -> int | None:
        per_unit = self.properties.get("simd_per_cu")
        return self.properties["simd_count"] // per_unit if per_unit else None

    def gpu_id(self) -> int | None:
        return read_int(self.folder / "gpu_id")

    def vram_bytes(self) -> int | None:
        return _properties(self.folder / "mem_banks/0").get("size_in_bytes") or None

    def numa_node(self) -> int | None:
        for number in numbered(self.folder / "io_links"):
            link = _properties(self.folder / "io_links" / str(number))
            if link.get("type") == PCIE_LINK:
                return link.get("node_to")
        return None


def read_nodes(root: Path) -> list[Node]:
    """The GPU nodes. One that a container may not read is skipped, as HIP skips it."""
    nodes: list[Node] = []
    for number in numbered(root / NODES):
        folder = root / NODES / str(number)
        properties = _properties(folder)
        if properties.get("simd_count"):
            nodes.append(Node(folder, len(nodes), properties))
    return nodes


def _properties(folder: Path) -> dict[str, int]:
    pairs = (line.partition(" ") for line in (read(folder / "properties") or "").splitlines())
    return {key: int(value) for key, _, value in pairs if value.isdecimal()}
