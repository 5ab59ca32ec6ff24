"""The commands that plan and change pools."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer
from msgspec.structs import replace

from gpufleet.cli.common import Format, Names, Offline, Output, Paths, Pools, Yes, load, select
from gpufleet.cli.console import err, live_progress, notice, out, print_json
from gpufleet.cli.plan_view import print_outcome, print_plan
from gpufleet.model.errors import ExitCode, FleetError, InputError
from gpufleet.model.plan import Failure, Outcome, Plan

if TYPE_CHECKING:
    from gpufleet.plan.goal import Goal
    from gpufleet.rollout.driver import Proposal

Prune = Annotated[bool, typer.Option("--prune", help="Remove the pools' deployments that no document names.")]
Refresh = Annotated[bool, typer.Option("--refresh", help="Look up image digests and model commits anew.")]
SkipGates = Annotated[bool, typer.Option("--skip-gates", help="Roll out with no canary. History says so.")]
Host = Annotated[str, typer.Option("--host", help="The host or node, by its name in the pool.")]


def plan(
    paths: Paths,
    names: Names = None,
    pools: Pools = None,
    prune: Prune = False,
    refresh: Refresh = False,
    skip_gates: SkipGates = False,
    exit_code: Annotated[
        bool, typer.Option("--exit-code", help="Exit with 3 if changes are pending.")
    ] = False,
    offline: Offline = False,
    output: Output = Format.TEXT,
) -> None:
    """Show what apply would change. It changes nothing.

    Example: gpufleet plan fleet/ --exit-code
    """
    goals = goals_of(
        paths, names, pools, prune=prune, refresh=refresh, skip_gates=skip_gates, offline=offline
    )
    plans = [proposal.plan for proposal in _propose(goals)]
    _show(plans, output)
    if output is Format.JSON:
        print_json(plans)
    if any(each.blockers or each.unreachable for each in plans):
        raise typer.Exit(ExitCode.FAILED)
    if exit_code and any(each.steps for each in plans):
        raise typer.Exit(ExitCode.CHANGES_PENDING)
    if exit_code and any(each.decisions for each in plans):
        raise typer.Exit(ExitCode.NEEDS_DECISION)


def apply(
    paths: Paths,
    names: Names = None,
    pools: Pools = None,
    prune: Prune = False,
    refresh: Refresh = False,
    skip_gates: SkipGates = False,
    yes: Yes = False,
    offline: Offline = False,
    output: Output = Format.TEXT,
) -> None:
    """Make the pools match the documents, with each new revision through its gates first.

    Example: gpufleet apply fleet/ --name chat
    """
    change(
        goals_of(paths, names, pools, prune=prune, refresh=refresh, skip_gates=skip_gates, offline=offline),
        yes,
        output,
    )


def destroy(
    paths: Paths,
    names: Names = None,
    pools: Pools = None,
    purge: Annotated[
        bool, typer.Option("--purge", help="With a host's last deployment, empty its weight cache.")
    ] = False,
    yes: Yes = False,
    offline: Offline = False,
    output: Output = Format.TEXT,
) -> None:
    """Remove deployments. With a pool's last one, its hosts get their own settings back.

    Example: gpufleet destroy fleet/ --name chat
    """
    goals = [
        replace(goal, deployments=(), destroy=frozenset(each.name for each in goal.deployments))
        for goal in goals_of(paths, names, pools, purge=purge, offline=offline)
    ]
    change(goals, yes, output)


def drain(
    paths: Paths,
    host: Host,
    pools: Pools = None,
    yes: Yes = False,
    offline: Offline = False,
    output: Output = Format.TEXT,
) -> None:
    """Move a host's replicas to where there is room, and leave it alone until undrain. It may be dead.

    Example: gpufleet drain fleet/ --host n3
    """
    change(goals_of(paths, None, pools, drain=host, offline=offline), yes, output)


def undrain(
    paths: Paths,
    host: Host,
    pools: Pools = None,
    yes: Yes = False,
    offline: Offline = False,
    output: Output = Format.TEXT,
) -> None:
    """Bring a drained host back, and apply the documents to its pool.

    Example: gpufleet undrain fleet/ --host n3
    """
    change(goals_of(paths, None, pools, undrain=host, offline=offline), yes, output)


def goals_of(
    paths: list[str], names: list[str] | None, pools: list[str] | None, **options: Any
) -> list["Goal"]:
    goals = [replace(goal, **options) for goal in select(load(paths), names, pools)]
    if len(goals) > 1 and (goals[0].drain or goals[0].undrain):
        raise InputError(
            f"say which pool the host is in, with --pool: {', '.join(g.pool.name for g in goals)}"
        )
    return goals


def _propose(goals: Sequence["Goal"]) -> list["Proposal"]:
    from gpufleet.rollout.driver import Proposal, open_driver
    from gpufleet.rollout.preflight import propose

    proposals = []
    for goal in goals:
        try:
            with err.status(f"Looking at pool {goal.pool.name}"):
                proposals.append(propose(open_driver(goal.pool), goal))
        except InputError:
            raise
        except FleetError as failure:
            if len(goals) == 1:
                raise
            # One pool that cannot be reached holds up no other.
            missing = Plan(pool=goal.pool.name, unreachable={f"pool {goal.pool.name}": str(failure)})
            proposals.append(Proposal(missing, lambda _: Outcome()))
    return proposals


def _show(plans: Sequence[Plan], output: Format) -> None:
    for each in plans:
        print_plan(each, out if output is Format.TEXT else err)


def change(goals: Sequence["Goal"], yes: bool, output: Format) -> None:
    proposals = _propose(goals)
    plans = [proposal.plan for proposal in proposals]
    _show(plans, output)
    blocked = any(each.blockers for each in plans)
    if blocked:
        err.print("Nothing was changed.")
    elif any(each.steps for each in plans) and not yes:
        _confirm()
    outcomes = [Outcome() if blocked else _carry_out(proposal) for proposal in proposals]
    if output is Format.JSON:
        print_json(
            [{"plan": plan, "outcome": outcome} for plan, outcome in zip(plans, outcomes, strict=True)]
        )
    if blocked or any(each.failures for each in outcomes) or any(each.unreachable for each in plans):
        raise typer.Exit(ExitCode.FAILED)
    if any(each.decisions for each in outcomes):
        raise typer.Exit(ExitCode.NEEDS_DECISION)


def _confirm() -> None:
    if not sys.stdin or sys.stdin.closed or not sys.stdin.isatty():
        raise InputError("there is no terminal to ask on; pass --yes to carry out this plan")
    if not typer.confirm("Go ahead?", err=True):
        err.print("Nothing was changed.")
        raise typer.Exit(ExitCode.FAILED)


def _carry_out(proposal: "Proposal") -> Outcome:
    plan = proposal.plan
    if not plan.steps:
        return Outcome(decisions=plan.decisions)
    try:
        with live_progress() as progress:
            outcome = proposal.carry_out(progress)
    except KeyboardInterrupt:
        err.print(
            f"pool {plan.pool}: interrupted, perhaps with a replica stopped; the next apply takes it up"
        )
        raise
    except FleetError as failure:
        outcome = Outcome(failures=(Failure(subject=f"pool {plan.pool}", message=str(failure)),))
    print_outcome(outcome)
    for decision in (each for each in outcome.decisions if each not in plan.decisions):
        notice("pending", decision, "yellow")
    if not outcome.failures and not outcome.restored:
        err.print(f"pool {plan.pool}: done")
    return outcome
