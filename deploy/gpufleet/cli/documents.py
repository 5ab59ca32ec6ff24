"""The commands that work on documents alone and contact no pool."""

import base64
import shutil
from importlib import resources
from pathlib import Path
from typing import Annotated

import typer

from gpufleet.cli.common import require_known
from gpufleet.cli.console import err
from gpufleet.model.errors import InputError

_NOT_DATA = shutil.ignore_patterns("__init__.py", "__pycache__")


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
