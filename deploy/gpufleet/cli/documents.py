"""The commands that work on documents alone and contact no pool."""

import base64
import shutil
from importlib import resources
from pathlib import Path
from typing import Annotated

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
from gpufleet.cli.console import err, notice, out, print_json
from gpufleet.model.errors import InputError

_NOT_DATA = shutil.ignore_patterns("__init__.py", "__pycache__")


def validate(
    paths: Paths,
    hardware: HardwareName = None,
    names: Names = None,
    pools: Pools = None,
    offline: Offline = False,
    output: Output = Format.TEXT,
) -> None:
    """Check documents, and report every mistake at once.

    Example: gpufleet validate fleet/ --hardware mi300x
    """
    from gpufleet.engine.resolve import why_not
    from gpufleet.hardware.table import by_name
    from gpufleet.spec.problems import DocumentError

    kind = by_name(hardware) if hardware else None
    try:
        fleet = load(paths)
    except DocumentError as error:
        if output is Format.JSON:
            print_json({"valid": False, "problems": [problem._asdict() for problem in error.problems]})
        raise
    profiles = list(fleet.profiles.values())
    if names or pools:
        profiles = [each.profile for goal in select(fleet, names, pools) for each in goal.deployments]
    for reason in filter(None, (why_not(profile, kind) for profile in profiles) if kind else ()):
        notice("warning", reason, "yellow")
    if output is Format.JSON:
        print_json({"valid": True, "problems": []})
    else:
        count = sum(map(len, fleet.sources.values()))
        out.print("1 document is valid" if count == 1 else f"{count} documents are valid")


def export(
    what: Annotated[str, typer.Argument(metavar="roles|schemas", help="What to write.")],
    folder: Annotated[
        Path, typer.Argument(file_okay=False, help="Where to put it. Older copies are replaced.")
    ],
) -> None:
    """Write the Ansible roles for a playbook of your own, or the JSON Schemas for an editor.

    Example: gpufleet export roles ansible/roles
    """
    from gpufleet.targets.archive import agent_archive

    require_known("export", "thing to export named", [what], ["roles", "schemas"])
    try:
        shutil.copytree(
            str(resources.files(f"gpufleet.{what}")), folder, ignore=_NOT_DATA, dirs_exist_ok=True
        )
        if what == "roles":
            (folder / "gpufleet_agent/files").mkdir(exist_ok=True)
            (folder / "gpufleet_agent/files/agent.pyz.b64").write_bytes(base64.b64encode(agent_archive()))
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error}") from error
    err.print(f"Wrote the {what} to {folder}.")
