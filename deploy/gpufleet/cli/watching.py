"""The commands that look at pools."""

from pathlib import Path
from typing import Annotated

import msgspec
import typer
from rich.text import Text

from gpufleet.cli.common import Format, Names, Offline, Output, Paths, Pools, load, require_known, select
from gpufleet.cli.console import err, error, notice, out, print_json, print_table
from gpufleet.cli.plan_view import print_unreachable
from gpufleet.model.errors import ExitCode, FleetError, InputError
from gpufleet.model.record import DeploymentRecord
from gpufleet.model.status import DeploymentStatus, HostReport, PoolStatus

_STYLES = {"ready": "green", "starting": "yellow", "draining": "yellow"}


def status(
    paths: Paths,
    names: Names = None,
    pools: Pools = None,
    offline: Offline = False,
    output: Output = Format.TEXT,
) -> None:
    """Show each replica, judged by whether it generates. Exits with 1 if one is in trouble.

    Example: gpufleet status fleet/ -o json
    """
    from gpufleet.rollout.driver import open_driver

    found = []
    for goal in select(load(paths), names, pools):
        try:
            with err.status(f"Looking at pool {goal.pool.name}"):
                found.append(open_driver(goal.pool).status([each.deployment for each in goal.deployments]))
        except InputError:
            raise
        except FleetError as failure:
            found.append(PoolStatus(deployments=(), unreachable={f"pool {goal.pool.name}": str(failure)}))
    deployments = [deployment for pool in found for deployment in pool.deployments]
    if output is Format.JSON:
        print_json(deployments)
    else:
        _print_deployments(deployments, complete=not any(pool.unreachable for pool in found))
    for pool in found:
        for host, reason in pool.drained.items():
            notice("warning", f"{host} is left alone until `undrain`: {reason}", "yellow")
        for name in (each.name for each in pool.deployments):
            latest = pool.record.deployments.get(name, DeploymentRecord()).latest
            if latest and latest.verdict == "in-progress":
                advice = "if no run is at work on it, `apply` takes it up"
                notice(
                    "warning",
                    f"{name}: the rollout of {latest.revision} by {latest.by} is unfinished; {advice}",
                    "yellow",
                )
        print_unreachable(pool.unreachable)
    states = {replica.state for deployment in deployments for replica in deployment.replicas}
    if states - _STYLES.keys() or any(pool.unreachable for pool in found):
        raise typer.Exit(ExitCode.FAILED)


def _print_deployments(deployments: list[DeploymentStatus], complete: bool) -> None:
    for deployment in deployments:
        title = Text(f"{deployment.name} in pool {deployment.pool}: ", "bold")
        if not deployment.replicas:
            absent = "no replicas" if deployment.revision else "not deployed" if complete else "not found"
            out.print(title + Text(absent, "not bold"))
            continue
        ready = sum(replica.state == "ready" for replica in deployment.replicas)
        summary = (
            f"{ready} of {len(deployment.replicas)} ready, last good revision {deployment.revision or 'none'}"
        )
        summary += f", pinned to {deployment.pinned}" if deployment.pinned else ""
        summary += f", at {' and '.join(deployment.urls)}" if deployment.urls else ""
        out.print(title + Text(summary, "not bold"))
        rows: list[list[str | Text]] = [
            [
                each.name,
                Text(each.state, _STYLES.get(each.state, "red")),
                each.host or "-",
                f"{each.gpus} x {each.hardware}" if each.gpus else each.hardware,
                each.revision or "-",
                each.url or "-",
                each.reason if each.state != "ready" else "" if each.routed else "takes no traffic",
            ]
            for each in deployment.replicas
        ]
        print_table(["REPLICA", "STATE", "HOST", "HARDWARE", "REVISION", "URL", ""], rows)


def logs(
    paths: Paths,
    names: Names = None,
    pools: Pools = None,
    replicas: Annotated[
        list[str] | None, typer.Option("--replica", help="Only this replica. Can be repeated.")
    ] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing new lines.")] = False,
    lines: Annotated[
        int, typer.Option("--lines", "-n", min=1, max=100_000, help="How many old lines each.")
    ] = 100,
    offline: Offline = False,
) -> None:
    """Print the engines' logs.

    Example: gpufleet logs fleet/ --replica chat-0 -f
    """
    from gpufleet.rollout.driver import open_driver

    sources = []
    for goal in select(load(paths), names, pools):
        driver = open_driver(goal.pool)
        pool = driver.status([each.deployment for each in goal.deployments])
        print_unreachable(pool.unreachable)
        sources.append((driver, [replica for each in pool.deployments for replica in each.replicas]))
    require_known("--replica", "replica", replicas, [each.name for _, found in sources for each in found])
    sources = [
        (driver, [r for r in found if not replicas or r.name in replicas]) for driver, found in sources
    ]
    readable = [
        (driver, kept) for driver, found in sources if (kept := [r for r in found if r.state != "unknown"])
    ]
    if not readable:
        raise FleetError("there is no replica to read; `gpufleet status` shows what runs")
    if follow and len(readable) > 1:
        raise InputError("--follow reads one pool at a time; narrow it with --pool or --name")
    several = sum(len(found) for _, found in readable) > 1
    for driver, found in readable:
        for name, line in driver.logs(found, lines, follow):
            out.print(Text.assemble((f"{name} | " if several else "", "cyan"), Text.from_ansi(line)))
    if any(replica.state == "unknown" for _, found in sources for replica in found):
        raise typer.Exit(ExitCode.FAILED)


def facts(
    paths: Annotated[
        list[str] | None, typer.Argument(metavar="[PATH...]", help="Documents that hold pools.")
    ] = None,
    root: Annotated[
        Path | None, typer.Option(exists=True, file_okay=False, help="Read /sys and /proc under this folder.")
    ] = None,
    names: Names = None,
    pools: Pools = None,
    offline: Offline = False,
    output: Output = Format.TEXT,
) -> None:
    """Show the GPUs and settings of the pools' hosts or, with no PATH, of this machine. It only reads.

    Example: gpufleet facts fleet/ --pool rack-1
    """
    from gpufleet.cli.facts_view import print_host, report_as_json
    from gpufleet.rollout.driver import open_driver

    if paths and root:
        raise InputError("--root is for this machine; for a pool's hosts, set gpufleet_root in the inventory")
    if not paths and (names or pools):
        raise InputError("--name and --pool need a PATH with documents")
    if paths:
        reports = [
            each for goal in select(load(paths), names, pools) for each in open_driver(goal.pool).facts()
        ]
    else:
        reports = [_this_machine(root or Path("/"))]
    if output is Format.JSON:
        print_json([report_as_json(report) for report in reports])
    for report in reports:
        if report.error:
            error(f"{report.host} is unreachable: {report.error}")
        elif output is Format.TEXT:
            print_host(report)
    if any(report.error for report in reports):
        raise typer.Exit(ExitCode.FAILED)


def _this_machine(root: Path) -> HostReport:
    from gpufleet.host.gpus.discover import read_facts
    from gpufleet.host.tuning.knobs import read_settings

    found = read_facts(root)
    # Only the live values are wanted, and gpufleet's own state is for root's eyes alone.
    observed = {"settings": read_settings(root, found)}
    return msgspec.convert({"host": "localhost", "facts": found, "tuning": observed}, HostReport)
