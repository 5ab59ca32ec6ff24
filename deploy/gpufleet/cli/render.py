"""The render command."""

import shlex
from collections.abc import Callable
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gpufleet.cli.common import (
    Format,
    HardwareName,
    Names,
    Offline,
    Output,
    Paths,
    Pools,
    load,
    require_known,
    select,
)
from gpufleet.cli.console import notice, print_json
from gpufleet.model.errors import InputError

if TYPE_CHECKING:
    from gpufleet.hardware.table import Hardware
    from gpufleet.plan.goal import Goal
    from gpufleet.spec.fleet import Fleet

_UNGATED = "# Rendered by gpufleet. Applied by another tool, it passes no gate and is in no history.\n"


class Form(StrEnum):
    COMMAND = "command"
    SYSTEMD = "systemd"
    KUBERNETES = "kubernetes"
    ARTIFACTS = "artifacts"


def render(
    paths: Paths,
    to: Annotated[Form, typer.Option("--to", case_sensitive=False, help="What to show.")] = Form.COMMAND,
    hardware: HardwareName = None,
    names: Annotated[
        list[str] | None, typer.Option("--name", help="Only this profile or deployment.")
    ] = None,
    pools: Pools = None,
    offline: Offline = False,
    output: Output = Format.TEXT,
) -> None:
    """Show each profile's command line, the units or Kubernetes objects, or all that must be mirrored.

    Example: gpufleet render fleet/ --hardware mi355x --to command
    """
    from gpufleet.hardware.table import by_name

    kind, fleet = by_name(hardware) if hardware else None, load(paths)
    if to is Form.COMMAND:
        items = _commands(fleet, names, pools, kind)
    else:
        items = _of_deployments(to, select(fleet, names, pools), kind)
    if output is Format.JSON:
        print_json(items)
    else:
        print(_AS_TEXT[to](items), end="")  # not through rich, which would turn tabs into spaces


def _commands(fleet: "Fleet", names: Names, pools: Pools, kind: "Hardware | None") -> list[dict[str, Any]]:
    from gpufleet.engine.resolve import why_not
    from gpufleet.plan.checks import named_hardware
    from gpufleet.plan.render import command_of

    require_known("--name", "profile or deployment", names, [*fleet.profiles, *fleet.deployments])
    require_known("--pool", "pool", pools, list(fleet.pools))
    items = []
    for profile in fleet.profiles.values():
        uses = [
            d
            for d in fleet.deployments.values()
            if d.profile == profile.name and (not pools or d.pool in pools)
        ]
        if (pools and not uses) or (names and not {profile.name, *(d.name for d in uses)} & set(names)):
            continue
        named = {each.name: each for d in uses for each in named_hardware(fleet.pools[d.pool], d)}
        if not kind and not named:
            raise InputError(
                f"no Pool names the hardware for {profile.name}; give it, such as --hardware mi300x"
            )
        for each in [kind] if kind else named.values():
            if reason := why_not(profile, each):
                notice("left out", reason, "yellow")
            else:
                items.append(command_of(profile, each))
    return items


def _of_deployments(form: Form, goals: list["Goal"], kind: "Hardware | None") -> list[dict[str, Any]]:
    from gpufleet.plan.render import artifacts_of, objects_of, units_of

    if form is Form.ARTIFACTS:
        return artifacts_of(goals, kind)
    fitting = [goal for goal in goals if (goal.pool.kubernetes is not None) == (form is Form.KUBERNETES)]
    if not fitting:
        raise InputError(
            f"--to {form} needs a Pool with {'kubernetes' if form is Form.KUBERNETES else 'ssh or local'}"
        )
    return [
        item for goal in fitting for item in (objects_of if form is Form.KUBERNETES else units_of)(goal, kind)
    ]


def _commands_as_text(items: list[dict[str, Any]]) -> str:
    blocks = []
    for item in items:
        lines = [f"{name}={shlex.quote(value)}" for name, value in item["env"].items()]
        words: list[list[str]] = [[]]
        for word in item["argv"]:
            words += [[]] if word.startswith("--") else []
            words[-1].append(word)
        lines += [shlex.join(words[0]), *(f"  {shlex.join(flag)}" for flag in words[1:])]
        on = f"{item['gpus']} x {item['hardware']}" if item["gpus"] else item["hardware"]
        title = f"# {item['name']} on {on}" + (f", in {item['image']}" if item["image"] else "")
        blocks.append(title + "\n" + " \\\n".join(lines) + "\n")
    return "\n".join(blocks)


def _objects_as_text(items: list[dict[str, Any]]) -> str:
    from gpufleet.spec.writer import write_yaml

    return _UNGATED + write_yaml(items)


_AS_TEXT: dict[Form, Callable[[list[dict[str, Any]]], str]] = {
    Form.COMMAND: _commands_as_text,
    Form.SYSTEMD: lambda items: "\n".join(f"# {item['name']}\n{item['unit']}" for item in items),
    Form.KUBERNETES: _objects_as_text,
    Form.ARTIFACTS: lambda items: "".join(f"{item['kind']:<8}{item['name']}\n" for item in items),
}
