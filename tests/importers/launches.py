"""Compares command lines by meaning, with none of the importers' own code."""

import json
import re

from gpufleet.engine.resolve import why_not
from gpufleet.hardware.table import by_name
from gpufleet.plan.render import command_of

LONG = {"-tp": "--tensor-parallel-size", "-cc": "--compilation-config"}


def meaning(argv):
    """The model, and each flag's last value."""
    flags, values = {}, None
    for word in argv[3:]:
        if not re.match(r"--?[a-z]", word):
            values.append(parsed(word))
            continue
        name, equals, value = word.partition("=")
        name, dot, inner = name.partition(".")
        name = LONG.get(name, name).replace("_", "-") + dot + inner
        values = ["off"] if name.startswith("--no-") else [parsed(value)] if equals else []
        flags[name.replace("--no-", "--")] = values
    assert argv[:2] == ["vllm", "serve"]
    return argv[2], flags


def parsed(word):
    if word in ("True", "False"):  # vLLM's configs read these as booleans too
        return word.lower()
    return json.loads(word) if word.startswith("{") else word


def launches(profiles, hardware):
    """What `render --to command` gives, by profile."""
    kind = by_name(hardware)
    return {name: command_of(each, kind) for name, each in profiles.items() if not why_not(each, kind)}
