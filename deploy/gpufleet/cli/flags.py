"""`gpufleet flags`: the catalogue of a fork or an image, for preflight."""

from typing import Annotated

import typer

from gpufleet.cli.console import err, print_json


def flags(
    python: Annotated[
        list[str],
        typer.Argument(
            metavar="PYTHON...", help="A command that starts the Python in which vLLM is installed."
        ),
    ],
) -> None:
    """Print the flags and variables of your own vLLM, for a profile's preflight.catalogue. It needs no GPU.

    Example: gpufleet flags /opt/venv/bin/python > fork.json

    Example: gpufleet flags -- podman run --rm -i --entrypoint python3 IMAGE > fork.json
    """
    from gpufleet.targets.catalogues import survey

    with err.status("Asking vLLM for its flags"):
        catalogue = survey(python)
    print_json(catalogue)
    count = sum("." not in name for name in catalogue.flags)
    err.print(f"vLLM {catalogue.version}: {count} flags, {len(catalogue.variables)} variables")
