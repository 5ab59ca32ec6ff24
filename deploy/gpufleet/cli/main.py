"""The gpufleet command. Each command imports its heavy libraries itself, so that the others start fast."""

import signal
from typing import Annotated

import typer

from gpufleet import __version__
from gpufleet.cli import (
    bench,
    changes,
    check,
    controller,
    documents,
    flags,
    importing,
    render,
    revisions,
    starting,
    sweeping,
    validate,
    watching,
)
from gpufleet.cli.console import err, error
from gpufleet.model.errors import FleetError
from gpufleet.spec.problems import DocumentError

app = typer.Typer(
    name="gpufleet",
    no_args_is_help=True,
    pretty_exceptions_enable=False,  # its tracebacks can show local variables, and so secrets
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)

for command in (
    starting.init,
    validate.validate,
    render.render,
    changes.plan,
    changes.apply,
    watching.status,
    watching.logs,
    check.check,
    controller.controller,
    revisions.history,
    revisions.rollback,
    revisions.resume,
    changes.destroy,
    watching.facts,
    changes.drain,
    changes.undrain,
    documents.export,
    flags.flags,
    sweeping.sweep,
):
    app.command()(command)
app.command("import")(importing.import_)
bench.register(app)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"gpufleet {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", is_eager=True, callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Deploy vLLM from schema-checked documents, to hosts or to Kubernetes.

    Start with: gpufleet init
    """


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that locks and tunnels are given back
    try:
        app()
    except DocumentError as failure:
        err.print(str(failure))
        error(f"{len(failure.problems)} mistake{'s' * (len(failure.problems) > 1)} in the documents")
        raise SystemExit(failure.exit_code) from None
    except FleetError as failure:
        error(str(failure))
        raise SystemExit(failure.exit_code) from None
