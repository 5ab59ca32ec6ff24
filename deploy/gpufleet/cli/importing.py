"""The import command."""

import os
import re
from typing import Annotated

import typer

from gpufleet.cli.common import Offline
from gpufleet.cli.console import notice
from gpufleet.model.errors import InputError


def import_(
    source: Annotated[
        str, typer.Argument(metavar="SOURCE", help="A file, - for standard input, or a command in quotes.")
    ],
    variants: Annotated[
        list[str] | None, typer.Option("--variant", help="Only this variant of a recipe. Can be repeated.")
    ] = None,
    strategy: Annotated[str | None, typer.Option(help="A recipe's strategy: tp, tep or dep.")] = None,
    features: Annotated[
        list[str] | None,
        typer.Option("--feature", help="A recipe's feature: NAME, NAME=MODE or NAME=off. Can be repeated."),
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(help="The model for a command or a vLLM config. Of MAD and InferenceX, only this one."),
    ] = None,
    pool: Annotated[str | None, typer.Option(help="The Pool that Sweeps and deployments name.")] = None,
    overlay: Annotated[str | None, typer.Option(metavar="FILE", help="MAD's perf.yaml, to apply.")] = None,
    offline: Offline = False,
) -> None:
    """Write documents from a vLLM recipe, a MAD or InferenceX config, or a pasted command.

    Nothing in SOURCE is run. What could not be carried over is listed on standard error.

    Example: gpufleet import gpt-oss-120b.yaml --variant default > gpt-oss.yaml
    """
    from gpufleet.importers.draft import Choices
    from gpufleet.importers.formats import import_text

    choices = Choices(tuple(variants or ()), strategy, tuple(features or ()), model, pool, overlay)
    draft = import_text(*_read(source), choices)
    print(draft.text(), end="", flush=True)  # not through rich, which would turn tabs into spaces
    for note in draft.notes:
        notice("note", note, "yellow")


def _read(source: str) -> tuple[str, str]:
    """The text, and what to call it in messages."""
    from gpufleet.spec.problems import DocumentError
    from gpufleet.spec.sources import STDIN, read_text

    if re.match(r"https?://", source):
        raise InputError("import downloads nothing; use: curl -sL URL | gpufleet import -")
    # No command is taken for a file's name, which an error would repeat with its secrets.
    if re.search(r"vllm\s|\s-|\n|=.*\s", source) and not os.path.exists(source):  # noqa: PTH110 (never raises)
        return source.encode(errors="replace").decode(), "<command>"
    name = STDIN if source == "-" else source
    try:
        return read_text(name), name
    except DocumentError as error:
        raise InputError(str(error.problems[0])) from None
