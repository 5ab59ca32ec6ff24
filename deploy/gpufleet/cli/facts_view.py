"""One host's facts and settings, as tables for a terminal or as JSON."""

from collections.abc import Callable, Iterable

import msgspec
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from gpufleet.cli.console import out
from gpufleet.hardware.table import identify
from gpufleet.host.files import Json
from gpufleet.host.tuning.settings import KERNEL_ARGS, Values, flatten, nest, satisfies, show
from gpufleet.host.tuning.state import blank, wanted_in
from gpufleet.model.facts import Facts, Gpu
from gpufleet.model.status import HostReport

UNKNOWN = "?"
GIB = 2**30


def report_as_json(report: HostReport) -> Json:
    observed = report.tuning or {}
    state = observed.get("state") or blank()
    return {
        "host": report.host,
        "error": report.error,
        **msgspec.to_builtins(report.facts),
        "settings": nest(_current(observed)),
        "tunedBy": state["pools"],
        "tuningFailure": state["failure"],
    }


def print_host(report: HostReport) -> None:
    out.print(facts_view(report.host, report.facts, report.tuning), soft_wrap=False)
    out.print()


def facts_view(host: str, facts: Facts, observed: Json | None = None) -> RenderableType:
    """`observed` is the host's answer to `tuning.observe`, or only its `settings`."""
    parts: list[RenderableType] = [Text.assemble((host, "bold"), "  ", _summary(facts))]
    if facts.gpus:
        parts.append(_gpu_table(facts.gpus))
    parts += [Text(line) for line in _holders(facts)]
    if observed:
        parts += _settings(observed)
    parts += [Text(f"problem: {problem}", style="yellow") for problem in facts.problems]
    return Group(*parts)


def _summary(facts: Facts) -> str:
    kinds = [f"{identify(gpu).name} ({gpu.arch or UNKNOWN})" for gpu in facts.gpus]
    counts = [f"{kinds.count(kind)} x {kind}" for kind in dict.fromkeys(kinds)] or ["no GPUs"]
    versions = {
        "kernel": _distinct([facts.kernel_version]),
        "ROCm": _distinct([facts.rocm_version]),
        "driver": _distinct(gpu.driver_version for gpu in facts.gpus),
        "VBIOS": _distinct((gpu.firmware or {}).get("vbios") for gpu in facts.gpus),
    }
    return ", ".join(counts + [f"{name} {version}" for name, version in versions.items() if version])


def _distinct(values: Iterable[str | None]) -> str:
    return " and ".join(sorted({value for value in values if value}))


def _gpu_table(gpus: tuple[Gpu, ...]) -> Table:
    hives = list(dict.fromkeys(gpu.hive for gpu in gpus if gpu.hive))
    several_types = len({identify(gpu).name for gpu in gpus}) > 1
    columns: dict[str, Callable[[Gpu], str | None]] = {
        "PCI": lambda gpu: gpu.pci,
        "Type": lambda gpu: identify(gpu).name if several_types else None,
        "NUMA": lambda gpu: _figures(gpu.numa_node),
        "Hive": lambda gpu: str(hives.index(gpu.hive)) if gpu.hive else None,
        "Mode": lambda gpu: "mig" if gpu.mig else _mode(gpu),
        "Devs": lambda gpu: str(len(gpu.devices)),
        "Used/GiB": lambda gpu: _figures(gpu.vram_used_bytes, gpu.vram_bytes, unit=GIB),
        "W/cap": lambda gpu: _figures(gpu.power_watts, gpu.power_cap_watts),
        "°C": lambda gpu: _figures(gpu.temperature_celsius),
        "MHz": lambda gpu: _figures(gpu.shader_clock_mhz),
        "UE": lambda gpu: _figures(gpu.uncorrectable_errors),
    }
    cells = {title: [cell(gpu) for gpu in gpus] for title, cell in columns.items()}
    shown = {title: column for title, column in cells.items() if any(column)}
    table = Table(box=None, pad_edge=False, header_style="dim")
    for title in shown:
        table.add_column(title, overflow="fold")
    for gpu, row in zip(gpus, zip(*shown.values(), strict=True), strict=True):
        table.add_row(*(Text(cell or "-") for cell in row), style="red" if gpu.uncorrectable_errors else None)
    return table


def _mode(gpu: Gpu) -> str:
    return "/".join(filter(None, (gpu.compute_partition, gpu.memory_partition)))


def _figures(*values: float | None, unit: int = 1) -> str | None:
    if all(value is None for value in values):
        return None
    return "/".join(UNKNOWN if value is None else f"{value / unit:.0f}" for value in values)


def _holders(facts: Facts) -> list[str]:
    held: dict[str, list[str]] = {}
    for gpu in facts.gpus:
        for holder in dict.fromkeys(holder for device in gpu.devices for holder in device.holders):
            held.setdefault(f"{holder.command or 'a process'} (pid {holder.pid})", []).append(gpu.pci)
    return [f"{process} holds {', '.join(addresses)}" for process, addresses in held.items()]


def _current(observed: Json) -> Values:
    return {key: reading["value"] for key, reading in flatten(observed.get("settings")).items()}


def _settings(observed: Json) -> list[Text]:
    state, current = observed.get("state") or blank(), _current(observed)
    listed = [key for key in current if key.gpu is None and key != KERNEL_ARGS]
    lines = (
        [Text(", ".join(f"{key.name} {show(key.name, current[key])}" for key in listed))] if listed else []
    )
    if state["pools"]:
        lines.append(Text(f"tuned by {', '.join(state['pools'])}{' (on trial)' if state['onTrial'] else ''}"))
    drift = {
        f"{key.name} is {show(key.name, current[key])}, wanted {show(key.name, wanted)}"
        for key, wanted in flatten(wanted_in(state)).items()
        if key in current and key != KERNEL_ARGS and not satisfies(key, current[key], wanted)
    }
    warnings = [*sorted(drift), *([f"tuning failed: {state['failure']}"] if state["failure"] else [])]
    return lines + [Text(warning, style="yellow") for warning in warnings]
