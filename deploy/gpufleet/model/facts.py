"""What a host says about its GPUs. None always means that the host did not tell."""

from gpufleet.model.base import Value


class Holder(Value, frozen=True, kw_only=True):
    """A process that uses a device."""

    pid: int
    command: str | None = None


class Device(Value, frozen=True, kw_only=True):
    """What an engine sees as one GPU: a whole one, or one partition."""

    partition: int
    index: int | None = None  # as HIP or CUDA numbers it now; it changes with partitions and reboots
    render_node: str | None = None
    vram_bytes: int | None = None
    holders: tuple[Holder, ...] = ()


class Gpu(Value, frozen=True, kw_only=True):
    """A physical GPU."""

    pci: str
    vendor: str  # amd or nvidia
    device_id: str | None = None  # four hex digits
    product: str | None = None
    arch: str | None = None
    uuid: str | None = None
    numa_node: int | None = None
    hive: str | None = None  # an unsigned 64-bit number, which JSON cannot carry
    vram_bytes: int | None = None
    compute_partition: str | None = None
    memory_partition: str | None = None
    power_watts: float | None = None
    power_cap_watts: float | None = None
    uncorrectable_errors: int | None = None
    devices: tuple[Device, ...] = ()


class Facts(Value, frozen=True, kw_only=True):
    boot_id: str | None = None
    gpus: tuple[Gpu, ...] = ()
    problems: tuple[str, ...] = ()
