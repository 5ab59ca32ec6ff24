"""Prints plans and their outcomes."""

import itertools
from collections import Counter

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from gpufleet.cli.console import err, error, notice
from gpufleet.model.gates import GateResult
from gpufleet.model.plan import Action, Change, Outcome, Plan, Step

_MARKS: dict[Action, tuple[str, str]] = {
    "create": ("+", "green"),
    "update": ("~", "yellow"),
    "restart": ("~", "yellow"),
    "tune": ("~", "magenta"),
    "gate": ("?", "cyan"),
    "route": ("~", "cyan"),
    "remove": ("-", "red"),
    "wait": (".", "dim"),
    "record": ("=", "dim"),
}
VERDICT_STYLES = {
    **dict.fromkeys(["pass", "good"], "green"),
    **dict.fromkeys(["fail", "failed"], "red"),
    **dict.fromkeys(["inconclusive", "in-progress"], "yellow"),
    "superseded": "dim",
}


def print_plan(plan: Plan, console: Console) -> None:
    console.print(Text(f"pool {plan.pool}", "bold"))
    # Replicas that change alike share one diff.
    for (_, changes), steps in itertools.groupby(
        plan.steps, key=lambda step: (step.deployment, step.changes)
    ):
        for step in steps:
            console.print(_headline(step))
        for change in changes:
            console.print(Text("      ") + _difference(change))
    if not plan.steps:
        console.print("  no changes" if not plan.blockers else "  cannot be planned")
    elif len(plan.steps) > 1:
        counts = Counter(step.action for step in plan.steps)
        console.print("  " + ", ".join(f"{count} to {action}" for action, count in counts.items()))
    _print_notes(plan, console)
    for warning in plan.warnings:
        notice("warning", warning, "yellow", console)
    for decision in plan.decisions:
        notice("pending", decision, "yellow", console)
    print_unreachable(plan.unreachable)
    for blocker in plan.blockers:
        error(blocker)


def _print_notes(plan: Plan, console: Console) -> None:
    changing = {step.deployment for step in plan.steps}
    for finding in plan.findings:
        if finding.severity == "note" and finding.deployment in changing:
            notice("note", finding.text, "cyan", console)


def print_unreachable(hosts: dict[str, str]) -> None:
    for host, reason in hosts.items():
        error(f"{host} is unreachable, and its replicas are left as they are: {reason}")


def print_gate(result: GateResult, console: Console) -> None:
    verdict = (result.verdict, VERDICT_STYLES[result.verdict])
    console.print(Text.assemble(f"{result.deployment} on {result.hardware}, {result.gate} gate: ", verdict))
    if result.checks:
        table = Table("CHECK", "OLD", "NEW", "LIMIT", "", box=None, pad_edge=False, header_style="bold")
        for each in result.checks:
            cells = (each.name, each.old or "-", each.new or "-", each.limit)
            table.add_row(*map(Text, cells), Text(each.verdict, VERDICT_STYLES[each.verdict]))
        # Where there is no terminal to fit, each check stays on one line.
        wide = console if console.is_terminal else Console(stderr=console.stderr, width=10_000)
        wide.print(Padding.indent(table, 2), soft_wrap=False)
    for note in result.notes:
        console.print(Text(f"  {note}", "dim"))


def print_outcome(outcome: Outcome) -> None:
    for result in outcome.gates:
        print_gate(result, err)
    for failure in outcome.failures:
        error(f"{failure.subject}: {failure.message}")
        for line in failure.log:
            err.print(Text(f"  | {line}", "dim"))
    for name, revision in outcome.restored.items():
        notice("undone", f"{name} runs its last good revision, {revision}", "yellow")


def _headline(step: Step) -> Text:
    mark, style = _MARKS[step.action]
    where = f" on {step.host}" if step.host else ""
    return Text.assemble(
        (f"  {mark} {step.action:<7} ", style),
        f"{step.subject}{where}",
        f": {step.detail}" * bool(step.detail),
    )


def _difference(change: Change) -> Text:
    before, after = (value and value.replace("\n", "\\n") for value in (change.before, change.after))
    if before is None and after is None:
        return Text(change.field)
    if before is None:
        return Text(f"+ {change.field}: {after}", "green")
    if after is None:
        return Text(f"- {change.field}: {before}", "red")
    return Text.assemble(f"~ {change.field}: ", (before, "red"), " -> ", (after, "green"))
