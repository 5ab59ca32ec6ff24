"""What sysfs does not tell about AMD's products. `product_name` is often empty."""

from __future__ import annotations

from typing import NamedTuple


class Product(NamedTuple):
    name: str
    arch: str
    dies: int  # compute dies, which is how many devices CPX gives
    device_ids: tuple[str, ...]
    virtual_ids: tuple[str, ...] = ()  # as an SR-IOV guest sees it


PRODUCTS = (
    Product("AMD Radeon Pro V340", "gfx900", 1, ("6860", "6864"), ("686c",)),
    Product("AMD Radeon RX Vega", "gfx900", 1, ("687f",)),
    Product("AMD Instinct MI100", "gfx908", 1, ("738c", "738e")),
    Product("AMD Instinct MI210", "gfx90a", 1, ("740f",), ("7410",)),
    Product("AMD Instinct MI250", "gfx90a", 1, ("7408", "740c")),
    Product("AMD Instinct MI300A", "gfx942", 6, ("74a0",)),
    Product("AMD Instinct MI300X", "gfx942", 8, ("74a1", "74a9"), ("74b5", "74bd")),
    Product("AMD Instinct MI308X", "gfx942", 4, ("74a2", "74a8"), ("74b6", "74bc")),
    Product("AMD Instinct MI325X", "gfx942", 8, ("74a5",), ("74b9",)),
    Product("AMD Instinct MI350X", "gfx950", 8, ("75a0",), ("75b0",)),
    Product("AMD Instinct MI355X", "gfx950", 8, ("75a3",), ("75b3",)),
)
FIXED_COUNTS = {"spx": 1, "dpx": 2, "tpx": 3, "qpx": 4}


def product_of(device_id: str | None) -> Product | None:
    return next((one for one in PRODUCTS if device_id in one.device_ids + one.virtual_ids), None)


def device_count(device_id: str | None, compute_partition: str | None) -> int | None:
    """How many devices a GPU gives in a compute mode. None for CPX on an unknown product."""
    if compute_partition == "cpx":
        product = product_of(device_id)
        return product.dies if product else None
    return FIXED_COUNTS.get(compute_partition or "spx")
