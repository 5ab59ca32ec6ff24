"""Prints the catalogue of the vLLM that this Python can import: its flags, their values, its variables.

It is sent to the engine's own interpreter on standard input, so it needs Python 3.9 and nothing of gpufleet.
vLLM wraps its types in closures, so they are found by trying values rather than by reading them.
"""

from __future__ import annotations

import argparse
import ast
import contextlib
import json
import os
import re
import typing
from collections.abc import Callable, Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

Entry = dict[str, Any]

# Names that vLLM looks up only after parsing, by the modules in which releases have kept them.
REGISTRIES = {
    "attention-backend": (
        "AttentionBackendEnum",
        ["vllm.v1.attention.backends.registry", "vllm.attention.backends.registry"],
    ),
    "quantization": ("QUANTIZATION_METHODS", ["vllm.model_executor.layers.quantization"]),
    "reasoning-parser": ("ReasoningParserManager", ["vllm.reasoning"]),
    "tool-call-parser": ("ToolParserManager", ["vllm.tool_parsers", "vllm.entrypoints.openai.tool_parsers"]),
}
DIRECT_READ = re.compile(rb"""(?:environ\.get\(|getenv\(|environ\[)\s*["'](VLLM_[A-Z0-9_]+)["']""")


def find(name: str, modules: list[str]) -> Any:
    for module in modules:
        with contextlib.suppress(ImportError, AttributeError):
            return getattr(import_module(module), name)
    return None


def serve_parser() -> tuple[Any, Any]:
    """The parser of `vllm`, and that of its `serve` command."""
    platforms: Any = import_module("vllm.platforms")
    if not platforms.current_platform.device_type:  # no GPU here
        platforms.current_platform = import_module("vllm.platforms.cpu").CpuPlatform()
    root = find("FlexibleArgumentParser", ["vllm.utils.argparse_utils", "vllm.utils"])()
    command = import_module("vllm.entrypoints.cli.serve").ServeSubcommand()
    return root, command.subparser_init(root.add_subparsers(dest="subparser"))


def accepts(convert: Callable[[str], Any], text: str) -> bool:
    try:
        convert(text)
    except Exception:
        return False
    return True


def value_type(convert: Callable[[str], Any]) -> str | None:
    if accepts(convert, "word") or accepts(convert, "word=1"):
        return None
    if accepts(convert, "{}"):
        return "json"
    if accepts(convert, "8k"):
        return "length" if accepts(convert, "auto") else "size"
    if accepts(convert, "auto") or accepts(convert, "true") or not accepts(convert, "8"):
        return None
    return "number" if accepts(convert, "0.5") else "integer"


def registered_names(flag: str, action: argparse.Action) -> list[str]:
    if isinstance(action.metavar, list):
        return [str(name) for name in action.metavar]
    registry: Any = find(*REGISTRIES[flag]) if flag in REGISTRIES else None
    if hasattr(registry, "list_registered"):
        return list(registry.list_registered())
    for holder in ("__members__", "tool_parsers", "reasoning_parsers"):
        registry = getattr(registry, holder, registry)
    return list(registry or ())


def describe_flag(parser: Any, flag: str, action: Any) -> Entry:
    several = action.nargs in ("+", "*") or (isinstance(action.nargs, int) and action.nargs > 1)
    entry: Entry = {
        "takes": "several" if several else {0: "nothing", "?": "optional"}.get(action.nargs),
        "deprecated": action in getattr(parser, "_deprecated", ()) or getattr(action, "deprecated", False),
    }
    if action.choices:
        entry["choices"] = sorted({str(choice) for choice in action.choices})
    elif action.nargs != 0:
        entry["type"] = value_type(action.type or str)
        entry["names"] = sorted(set(registered_names(flag, action)))
    if flag == "gpu-memory-utilization":
        entry["default"] = action.default
    return entry


def fields_of(config: Any) -> dict[str, Any]:
    """Types by name, of a dataclass or a pydantic model. Anything else has none."""
    if not isinstance(config, type):
        return {}
    if hasattr(config, "__dataclass_fields__"):
        return {name: field.type for name, field in config.__dataclass_fields__.items()}
    return {name: field.annotation for name, field in getattr(config, "model_fields", {}).items()}


def describe_keys(config: Any, action: Any, path: tuple[str, ...]) -> Iterator[tuple[str, Entry]]:
    """An entry for the object at `path`, saying how the parser takes a strange key, and one for each key."""

    def parses(value: Any) -> bool:
        for key in reversed(path[1:]):
            value = {key: value}
        return accepts(action.type or str, json.dumps(value))

    yield ".".join(path), {"keys": "closed" if parses({}) and not parses({"no_such_key": 1}) else "open"}
    for key, hint in fields_of(config).items():
        inner = next((each for each in (hint, *typing.get_args(hint)) if fields_of(each)), None)
        if inner and len(path) == 1 and path[0] != "speculative-config":  # that one holds whole engines
            yield from describe_keys(inner, action, (*path, key))
        elif not key.startswith("_"):
            yield ".".join((*path, key)), {}


def flags(parser: Any) -> dict[str, Entry]:
    configs = {name.lower(): value for name, value in vars(import_module("vllm.config")).items()}
    found: dict[str, Entry] = {}
    for option, action in parser._option_string_actions.items():
        if option.startswith("--"):
            flag = option[2:]
            found[flag] = describe_flag(parser, flag, action)
            config = configs.get(flag.replace("-", ""))
            if flag.endswith("-config") and fields_of(config):
                for name, entry in describe_keys(config, action, (flag,)):
                    found.setdefault(name, {}).update(entry)
    return found


def describe_variable(name: str, read: Callable[[], Any]) -> Entry:
    def convert(text: str) -> None:
        os.environ[name] = text
        read()

    before = dict(os.environ)
    try:
        convert("word")
    except Exception as refusal:
        if options := re.search(r"Valid options: (\[.*])", str(refusal)):
            return {"choices": sorted(map(str, ast.literal_eval(options[1])))}
        return {"type": value_type(convert)}
    finally:
        os.environ.clear()
        os.environ.update(before)
    return {}


def variables() -> dict[str, Entry]:
    envs = import_module("vllm.envs")
    found: dict[str, Entry] = {}
    for source in Path(str(envs.__file__)).parent.rglob("*.py"):  # some are read past the registry
        found.update((name.decode(), {}) for name in DIRECT_READ.findall(source.read_bytes()))
    for name, read in envs.environment_variables.items():
        if name.startswith("VLLM_"):
            found[name] = describe_variable(name, read)
    return found


def compact(entries: dict[str, Entry]) -> dict[str, Entry]:
    return {name: {key: value for key, value in entry.items() if value} for name, entry in entries.items()}


def main() -> None:
    result = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # vLLM logs to standard output
    version = import_module("vllm").__version__
    _, parser = serve_parser()
    catalogue = {"format": 1, "version": version, "flags": compact(flags(parser))}
    with result:
        json.dump({**catalogue, "variables": compact(variables())}, result, sort_keys=True)


if __name__ == "__main__":
    main()
