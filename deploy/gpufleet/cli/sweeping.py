"""The sweep command."""

from collections import Counter
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gpufleet.cli.common import Format, HardwareName, Offline, Output, Paths, Pools, load, require_known
from gpufleet.cli.console import err, notice, print_json, print_table
from gpufleet.model.errors import InputError

if TYPE_CHECKING:
    from gpufleet.hardware.table import Hardware
    from gpufleet.spec.fleet import Fleet
    from gpufleet.spec.sweep import Sweep


def sweep(
    paths: Paths,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the runs, and start nothing.")] = False,
    hardware: HardwareName = None,
    names: Annotated[
        list[str] | None, typer.Option("--name", help="Only this Sweep. Can be repeated.")
    ] = None,
    pools: Pools = None,
    offline: Offline = False,
    output: Output = Format.TEXT,
) -> None:
    """List the runs of each Sweep. Running them is not available yet.

    Example: gpufleet sweep fleet/ --dry-run --hardware mi300x
    """
    if not dry_run:
        raise InputError("running sweeps is not available yet; --dry-run lists the runs")
    fleet = load(paths)
    items = [
        item
        for each in _selected(fleet, names, pools)
        for item in _items(each, fleet, _hardware(each, fleet, hardware), offline)
    ]
    if output is Format.JSON:
        print_json(items)
    else:
        _print(items)


def _selected(fleet: "Fleet", names: list[str] | None, pools: list[str] | None) -> list["Sweep"]:
    require_known("--name", "Sweep", names, list(fleet.sweeps))
    require_known("--pool", "pool", pools, list(fleet.pools))
    sweeps = [
        each
        for each in fleet.sweeps.values()
        if (not names or each.name in names) and (not pools or each.pool in pools)
    ]
    if not sweeps:
        raise InputError(
            "no Sweep matches --name and --pool" if fleet.sweeps else "these documents hold no Sweep"
        )
    return sweeps


def _hardware(sweep: "Sweep", fleet: "Fleet", given: str | None) -> "Hardware":
    from gpufleet.hardware.table import by_name

    if name := given or (sweep.pool and fleet.pools[sweep.pool].hardware):
        return by_name(name)
    raise InputError(f"no Pool names the hardware for {sweep.name}; give it, such as --hardware mi300x")


def _items(sweep: "Sweep", fleet: "Fleet", hardware: "Hardware", offline: bool) -> list[dict[str, Any]]:
    from gpufleet.plan.sweep import expand
    from gpufleet.sweep.skipping import vetted_runs

    expansion = expand(sweep, fleet, hardware)
    for note in expansion.notes:
        notice(sweep.name, note, "yellow")
    return [
        {
            "sweep": sweep.name,
            "kind": run.kind,
            "profile": each.profile.name,
            "hardware": hardware.name,
            "gpus": each.launch.gpus,
            "matrix": {"args": each.args, "env": each.env, "host": each.host},
            "workload": run.workload,
            "skipped": reason is not None,
            "reason": reason,
        }
        for each, run, reason in vetted_runs(sweep, expansion.configurations, fleet, hardware, offline)
    ]


def _print(items: list[dict[str, Any]]) -> None:
    from gpufleet.plan.sweep import describe

    rows = [
        [
            *(str(item[key]) for key in ("sweep", "profile", "gpus")),
            " ".join(filter(None, map(describe, item["matrix"].values()))) or "-",
            item["kind"],
            describe(item["workload"]),
            item["reason"] or "",
        ]
        for item in items
    ]
    print_table(["SWEEP", "PROFILE", "GPUS", "MATRIX", "KIND", "WORKLOAD", "SKIPPED"], rows)
    kinds = ", ".join(f"{count} {kind}" for kind, count in Counter(item["kind"] for item in items).items())
    err.print(f"Runs: {kinds or 'none'}. Skipped: {sum(item['skipped'] for item in items)}.")
