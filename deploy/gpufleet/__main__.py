"""Lets `python -m gpufleet` stand for the command."""

from gpufleet.cli.main import main

main()
