"""Gives each flag and variable of a profile one spelling, and refuses those that belong elsewhere."""

import re
from collections.abc import Iterator
from typing import Any

from gpufleet.host.replicas.devices import MASKS
from gpufleet.spec.located import List, Map
from gpufleet.spec.problems import FieldPath, Problem, problem_at, suggest

SHORT_FLAGS = {
    "ac": "attention-config",
    "asc": "api-server-count",
    "cc": "compilation-config",
    "dc": "diffusion-config",
    "dcp": "decode-context-parallel-size",
    "dp": "data-parallel-size",
    "dpa": "data-parallel-address",
    "dpb": "data-parallel-backend",
    "dpe": "data-parallel-external-lb",
    "dph": "data-parallel-hybrid-lb",
    "dpl": "data-parallel-size-local",
    "dpm": "data-parallel-multi-port-external-lb",
    "dpn": "data-parallel-rank",
    "dpp": "data-parallel-rpc-port",
    "dpr": "data-parallel-start-rank",
    "ep": "enable-expert-parallel",
    "n": "nnodes",
    "pcp": "prefill-context-parallel-size",
    "pp": "pipeline-parallel-size",
    "q": "quantization",
    "r": "node-rank",
    "sc": "speculative-config",
    "tp": "tensor-parallel-size",
}
PARALLEL_SIZES = (
    "tensor-parallel-size",
    "pipeline-parallel-size",
    "prefill-context-parallel-size",
    "data-parallel-size",
    "data-parallel-size-local",
)

CHOOSING_GPUS = "gpufleet assigns GPUs; to choose them, set placement.gpus in the ModelDeployment"
_SECRET = "is a secret; give the ModelDeployment `secrets: {{{0}: {{env: {0}}}}}`"
_MISPLACED_FLAGS = {
    "host": "set `listen` in the ModelDeployment instead",
    "port": "set `port` in the ModelDeployment instead",
    "uds": "gpufleet needs a TCP port; set `port` in the ModelDeployment",
    "model": "set spec.model instead",
    "api-key": _SECRET.format("VLLM_API_KEY"),
    "hf-token": _SECRET.format("HF_TOKEN"),
}
GPU_MASKS = (*MASKS, "NVIDIA_VISIBLE_DEVICES")
_MISPLACED_VARIABLES = {
    **dict.fromkeys(GPU_MASKS, CHOOSING_GPUS),
    "VLLM_PORT": "is not the API's port, and replicas would clash on it; set `port` in the ModelDeployment",
    "VLLM_API_KEY": _SECRET.format("VLLM_API_KEY"),
    "HF_TOKEN": _SECRET.format("HF_TOKEN"),
    "HUGGING_FACE_HUB_TOKEN": _SECRET.format("HF_TOKEN"),
}
_TRUTHS = {"true": True, "yes": True, "false": False, "no": False}
_FLAG = re.compile(r"[a-z][a-z0-9-]*(\.[\w.+-]+)?", re.ASCII)


def normalise_profile(spec: Map) -> Iterator[Problem]:
    """Rewrites `args` and `env` in place. It runs before `extends`, so that -tp replaces its long form."""
    if "extends" not in spec:
        yield from _empty_values(spec)
    yield from _normalise_block(spec, ("spec",))
    for index, override in spec.sections("overrides"):
        path = ("spec", "overrides", index)
        yield from _normalise_block(override, path)
        yield from _normalise_block(override.section("when"), (*path, "when"))


def flag_name(typed: str) -> str:
    name, dot, inner = typed.lstrip("-").partition(".")
    name = name.replace("_", "-").lower()
    return SHORT_FLAGS.get(name, name) + dot + inner


def _empty_values(spec: Map) -> Iterator[Problem]:
    for field, fix in (("args", "write true for a bare flag"), ("env", 'write "" for an empty one')):
        for key, value in spec.section(field).items():
            if value is None:
                position = spec.section(field).positions[key]
                yield problem_at(position, ("spec", field, key), f"has no value; {fix}")


def _normalise_block(block: Map, path: FieldPath) -> Iterator[Problem]:
    if isinstance(block.get("args"), Map):
        typed, block["args"] = block["args"], Map(block["args"].position)
        for key in typed:
            if message := _add_flag(key, typed, block["args"]):
                yield problem_at(typed.positions[key], (*path, "args", re.split(r"[=\s]", key)[0]), message)
    if isinstance(block.get("env"), Map):
        typed, block["env"] = block["env"], Map(block["env"].position)
        for key, value in typed.items():
            text = None if value is None else typed.spellings.get(key, value)
            block["env"].put(key, text, typed.positions[key])
            if key in _MISPLACED_VARIABLES:
                yield problem_at(typed.positions[key], (*path, "env", key), _MISPLACED_VARIABLES[key])


def _add_flag(key: str, typed: Map, flags: Map) -> str | None:
    """Returns what is wrong with the flag, if it cannot be added."""
    name, value = flag_name(key), _flag_value(key, typed)
    if name.startswith("no-") and (value is None or isinstance(value, bool)):
        name, value = name.removeprefix("no-"), None if value is None else not value
    if not _FLAG.fullmatch(name):
        return "is not a flag's name; write `name: value`"
    if re.fullmatch(r"-\w{1,3}", key) and key[1:].lower() not in SHORT_FLAGS:
        return f"unknown short flag{suggest(key, [f'-{short}' for short in SHORT_FLAGS])}"
    if name in _MISPLACED_FLAGS:
        return _MISPLACED_FLAGS[name]
    if name in flags:
        return f"is --{name}, which line {flags.positions[name].line} sets too"
    if name in PARALLEL_SIZES and value is not None and not (type(value) is int and 1 <= value <= 1024):
        return "must be a whole number from 1 to 1024"
    if isinstance(value, List) and (not value or None in value):
        return "must not be, or hold, an empty item; remove it"
    flags.put(name, value, typed.positions[key])
    return None


def _flag_value(key: str, typed: Map) -> Any:
    """Quotes make no difference, and a number that would print differently stays as it was typed."""
    value = typed[key]
    if isinstance(value, str) and re.fullmatch(r"[1-9][0-9]{0,17}", value):
        return int(value)
    if isinstance(value, str) and value.lower() in _TRUTHS:
        return _TRUTHS[value.lower()]
    if type(value) in (int, float) and str(value) != typed.spellings[key]:
        return typed.spellings[key]
    return value
