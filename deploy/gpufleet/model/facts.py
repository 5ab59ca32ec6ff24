"""What a host says about its GPUs. None always means that the host did not tell."""

from gpufleet.model.base import Value


class Holder(Value, frozen=True, kw_only=True):
    """A process that uses a device."""

    pid: int  # as the host numbers it
    command: str | None = None  # the name only: arguments can hold secrets
    cgroup: str | None = None  # tells which unit or container it belongs to


class Device(Value, frozen=True, kw_only=True):
    """What an engine sees as one GPU: a whole one, or one partition."""

    partition: int
    index: int | None = None  # as HIP or CUDA numbers it now; it changes with partitions and reboots
    render_node: str | None = None
    vram_bytes: int | None = None
    compute_units: int | None = None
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
    cpus: str | None = None  # the nearest CPUs, like 0-47,96-143
    hive: str | None = None  # an unsigned 64-bit number, which JSON cannot carry
    vram_bytes: int | None = None
    vram_used_bytes: int | None = None
    compute_partition: str | None = None  # lower case, like cpx
    memory_partition: str | None = None
    mig: bool | None = None
    power_watts: float | None = None
    power_cap_watts: float | None = None
    power_cap_min_watts: float | None = None
    power_cap_max_watts: float | None = None
    power_cap_default_watts: float | None = None
    persistence_mode: bool | None = None
    performance_level: str | None = None
    temperature_celsius: float | None = None  # the junction's, where there are several sensors
    memory_temperature_celsius: float | None = None
    busy_percent: int | None = None
    shader_clock_mhz: int | None = None
    max_shader_clock_mhz: int | None = None
    memory_clock_mhz: int | None = None
    throttling: tuple[str, ...] | None = None  # what holds its clock down: power, thermal or other
    correctable_errors: int | None = None
    uncorrectable_errors: int | None = None
    driver_version: str | None = None
    firmware: dict[str, str] | None = None  # versions by component, like vbios
    devices: tuple[Device, ...] = ()


class NumaNode(Value, frozen=True, kw_only=True):
    id: int
    cpus: str | None = None  # like 0-47,96-143; None for a node with memory only
    memory_bytes: int | None = None


class Facts(Value, frozen=True, kw_only=True):
    boot_id: str | None = None
    kernel_version: str | None = None
    rocm_version: str | None = None
    numa_nodes: tuple[NumaNode, ...] = ()
    gpus: tuple[Gpu, ...] = ()  # in order of PCI address
    # All that have amdgpu open, monitoring daemons too. They can block a change of partitions.
    driver_users: tuple[Holder, ...] = ()
    problems: tuple[str, ...] = ()
