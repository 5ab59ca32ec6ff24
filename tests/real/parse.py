"""Runs in a vLLM's own Python: `python parse.py SURVEY IN OUT` gives what its parser says of each argv."""

import contextlib
import io
import json
import runpy
import sys
from pathlib import Path


def refusal(parser, argv):
    said = io.StringIO()
    try:
        with contextlib.redirect_stderr(said):
            parser.parse_args(argv)
    except (SystemExit, Exception) as error:
        return said.getvalue().partition("error:")[2][:400] or repr(error)
    return None


if __name__ == "__main__":
    survey, (given, result) = runpy.run_path(sys.argv[1]), map(Path, sys.argv[2:])
    root, serve = survey["serve_parser"]()
    result.write_text(
        json.dumps(
            {
                "refusals": [refusal(root, argv) for argv in json.loads(given.read_text())],
                "flags": survey["compact"](survey["flags"](serve)),
            }
        )
    )
