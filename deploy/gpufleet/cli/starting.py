"""The init command."""

from importlib import resources
from pathlib import Path
from typing import Annotated

import typer

from gpufleet.cli.console import err, print_table
from gpufleet.model.errors import InputError
from gpufleet.spec.problems import suggest

_QUICK_START = "quickstart"


def init(
    name: Annotated[str, typer.Argument(help="A recipe of the catalogue.")] = _QUICK_START,
    file: Annotated[
        Path | None,
        typer.Option("--file", "-f", help="Where to write it, or - for standard output. Default: NAME.yaml."),
    ] = None,
    show: Annotated[bool, typer.Option("--list", help="List the catalogue, and write nothing.")] = False,
) -> None:
    """Write the quick start, a small model on this machine's CPU, or a recipe of the catalogue.

    Example: gpufleet init llama-3-1-fp8
    """
    catalogue = _catalogue()
    if show:
        print_table(["NAME", "SERVES"], [[key, _title(text)] for key, text in catalogue.items()])
        return
    name = name.lower().removesuffix(".yaml")
    if name not in catalogue:
        raise InputError(f'the catalogue has no "{name}"{suggest(name, catalogue)}')
    if str(file) == "-":
        print(catalogue[name], end="")
        return
    file = file or Path(f"{name}.yaml")
    try:
        with file.open("x", encoding="utf-8") as new:
            new.write(catalogue[name])
    except OSError as error:
        raise InputError(f"{file}: {error.strerror}; choose another place with --file") from error
    if name == _QUICK_START:
        err.print(f"Wrote {file}. Its first apply downloads about 3.5 GB. Next: gpufleet apply {file}")
    else:
        err.print(f"Wrote {file}. Its Pool is this machine, which it tunes. Next: gpufleet plan {file}")


def _catalogue() -> dict[str, str]:
    manifests = resources.files("gpufleet.manifests")
    recipes = {
        file.name.removesuffix(".yaml"): file
        for file in (manifests / "recipes").iterdir()
        if file.name.endswith(".yaml")
    }
    files = {_QUICK_START: manifests / f"{_QUICK_START}.yaml", **dict(sorted(recipes.items()))}
    return {name: file.read_text(encoding="utf-8") for name, file in files.items()}


def _title(text: str) -> str:
    return text.partition("\n")[0].removeprefix("# ").partition(": gpufleet")[0]
