"""The entry point of agent.pyz, which units run."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from . import tuning
from .errors import HostError
from .replicas.command import process_environment, start_command
from .replicas.launcher import Launcher
from .replicas.spec import read_spec
from .site import Site


def main() -> int:
    words = sys.argv[1:]
    split = words.index("--") if "--" in words else len(words)
    parser = argparse.ArgumentParser(prog="agent.pyz")
    parser.add_argument("verb", choices=["launch", "boot"])
    parser.add_argument("--root", type=Path, default=Path("/"))
    parser.add_argument("--state", type=Path, required=True)
    parser.add_argument("--cache", type=Path)
    parser.add_argument("--replica", metavar="POOL.NAME")
    options = parser.parse_args(words[:split])
    try:
        if options.verb == "boot":
            tuning.boot(options.root, options.state)
            return 0
        return _launch(options, words[split + 1 :])
    except HostError as error:
        print(f"gpufleet: {error}", file=sys.stderr)
        return 1


def _launch(options: argparse.Namespace, command: list[str]) -> int:
    pool, _, name = options.replica.partition(".")
    site = Site(pool, state=options.state, cache=options.cache, root=options.root)
    spec = read_spec(site.replica_folder(name))
    if spec is None:
        raise HostError(f"{site.replica_folder(name)} holds no replica")
    if command:
        return Launcher(site, spec).run(command, {})
    # supervisord's file format cannot carry every string, so there the stored launch is used.
    return Launcher(site, spec).run(start_command(site, spec), process_environment(site, spec))
