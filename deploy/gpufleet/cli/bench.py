"""Registers `gpufleet bench`. Nothing of the load generator is imported until it runs."""

import typer


def register(app: typer.Typer) -> None:
    # The arguments go to argparse, because vLLM's flags take several values each (--goodput a:1 b:2).
    passing_on = {"ignore_unknown_options": True, "allow_extra_args": True}
    app.command(context_settings=passing_on, add_help_option=False)(bench)


def bench(context: typer.Context) -> None:
    """Load-test a deployment, or any URL with the flags of `vllm bench serve`."""
    from gpufleet.cli.bench_run import run

    raise typer.Exit(run(context.args))
