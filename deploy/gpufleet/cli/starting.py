"""The init command."""

from importlib import resources
from pathlib import Path
from typing import Annotated

import typer

from gpufleet.cli.console import err
from gpufleet.model.errors import InputError


def init(
    file: Annotated[
        Path, typer.Option("--file", "-f", help="Where to write it, or - for standard output.")
    ] = Path("quickstart.yaml"),
) -> None:
    """Write the quick start: a small model on this machine's CPU."""
    text = (resources.files("gpufleet.manifests") / "quickstart.yaml").read_text(encoding="utf-8")
    if str(file) == "-":
        print(text, end="")
        return
    try:
        with file.open("x", encoding="utf-8") as new:
            new.write(text)
    except OSError as error:
        raise InputError(f"{file}: {error.strerror}; choose another place with --file") from error
    err.print(f"Wrote {file}. Its first apply downloads about 3.5 GB. Next: gpufleet apply {file}")
