"""The commands that show a deployment's revisions and go back to one."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer
from msgspec.structs import replace
from rich.text import Text

from gpufleet.cli.changes import change, goals_of
from gpufleet.cli.common import Format, Names, Offline, Output, Paths, Pools, Yes, select
from gpufleet.cli.console import err, notice, out, print_json, print_table
from gpufleet.cli.plan_view import VERDICT_STYLES, print_gate, print_unreachable
from gpufleet.model.errors import ExitCode, InputError
from gpufleet.model.record import Attempt, DeploymentRecord, Record
from gpufleet.spec.problems import DocumentError

if TYPE_CHECKING:
    from gpufleet.spec.fleet import Fleet


def history(
    paths: Paths,
    names: Names = None,
    pools: Pools = None,
    offline: Offline = False,
    output: Output = Format.TEXT,
) -> None:
    """List each deployment's revisions with their verdicts, and the evidence for the last.

    Example: gpufleet history fleet/ --name chat
    """
    from gpufleet.rollout.driver import open_driver

    found = []
    unreachable: dict[str, str] = {}
    for goal in select(_load_in_a_hurry(paths, names), names, pools):
        with err.status(f"Looking at pool {goal.pool.name}"):
            status = open_driver(goal.pool).status([each.deployment for each in goal.deployments])
        unreachable |= status.unreachable
        for name in (each.name for each in goal.deployments):
            found.append(_of_deployment(name, goal.pool.name, status.record))
        if status.record.settings and not names:
            entry = {"kind": "HostProfile", "name": goal.pool.host_profile, "pool": goal.pool.name}
            found.append({**entry, "revision": None, "pinned": None, "history": status.record.settings})
    if output is Format.JSON:
        print_json(found)
    else:
        for each in found:
            title = each["name"] if each["kind"] == "ModelDeployment" else "host settings"
            pinned = f", pinned to {each['pinned']}" if each["pinned"] else ""
            _print_history(f"{title} in pool {each['pool']}{pinned}", each["history"])
    print_unreachable(unreachable)
    if unreachable:
        raise typer.Exit(ExitCode.FAILED)


def rollback(
    paths: Paths,
    names: Names = None,
    pools: Pools = None,
    revision: Annotated[
        str | None, typer.Option(help="One that `history` lists. Default: the good one before this.")
    ] = None,
    yes: Yes = False,
    offline: Offline = False,
    output: Output = Format.TEXT,
) -> None:
    """Go back to an earlier revision at once, with no gates, and stay there until the documents change.

    Example: gpufleet rollback fleet/ --name chat
    """
    found = select(_load_in_a_hurry(paths, names), names, pools)
    target = (revision or "").strip().lower()
    goals = [replace(goal, rollback=target, offline=offline) for goal in found if goal.deployments]
    chosen = [each.name for goal in goals for each in goal.deployments]
    if len(chosen) != 1 and (revision or not names):
        raise InputError(
            f"say which deployment to roll back, with --name: {', '.join(chosen) or 'none here'}"
        )
    change(goals, yes, output)


def resume(
    paths: Paths,
    names: Names = None,
    pools: Pools = None,
    yes: Yes = False,
    offline: Offline = False,
    output: Output = Format.TEXT,
) -> None:
    """End a rollback's pin, and apply the documents again, through the gates.

    Example: gpufleet resume fleet/ --name chat
    """
    change(goals_of(paths, names, pools, resume=True, offline=offline), yes, output)


def _load_in_a_hurry(paths: list[str], names: list[str] | None) -> "Fleet":
    """A mistake in some other document must not stand between a deployment and its rollback."""
    from gpufleet.plan.checks import examined_fleet

    fleet, problems = examined_fleet(paths)
    sound = {
        name: each
        for name, each in fleet.deployments.items()
        if each.pool in fleet.pools and each.profile in fleet.profiles
    }
    if problems and not (names and set(names) <= sound.keys()):
        advice = "--name passes over mistakes in others' documents, and an earlier copy of them will do too"
        notice("note", advice, "yellow")
        raise DocumentError(problems)
    if problems:
        notice("warning", "passing over mistakes in the documents; `validate` lists them", "yellow")
    return dataclasses.replace(fleet, deployments=sound)


def _of_deployment(name: str, pool: str, record: Record) -> dict[str, Any]:
    stored = record.deployments.get(name, DeploymentRecord())
    return {
        "kind": "ModelDeployment",
        "name": name,
        "pool": pool,
        "revision": stored.last_good and stored.last_good.revision,
        "pinned": stored.pinned and stored.pinned.revision,
        "history": stored.history,
    }


def _print_history(title: str, attempts: Sequence[Attempt]) -> None:
    out.print(Text(title if attempts else f"{title}: not deployed", "bold"))
    if attempts:
        rows: list[list[str | Text]] = [
            [
                each.revision,
                each.started_at,
                each.by,
                Text(each.verdict, VERDICT_STYLES[each.verdict]),
                _why(each),
            ]
            for each in attempts
        ]
        print_table(["REVISION", "STARTED", "BY", "VERDICT", ""], rows)
        for result in attempts[-1].gates:
            print_gate(result, out)


def _why(attempt: Attempt) -> str:
    passed = dict.fromkeys(each.gate for each in attempt.gates if each.verdict == "pass")
    parts = [
        attempt.waived and f"not gated: {attempt.waived}",
        attempt.reason or (passed and f"passed {' and '.join(passed)}"),
        attempt.undone and "undone",
    ]
    return "; ".join(map(str, filter(None, parts)))
