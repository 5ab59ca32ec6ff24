"""Expands the entries of a ROCm MAD config into runs, as MAD's runner does."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from msgspec import Struct

from gpufleet.engine.command import as_text
from gpufleet.importers.draft import Draft, Spec
from gpufleet.importers.shapes import Scalar, as_pyyaml_reads, shaped
from gpufleet.importers.workloads import load_test_of
from gpufleet.spec.flags import flag_name
from gpufleet.spec.located import Map
from gpufleet.spec.problems import suggest

MAX_RUNS = 10_000
MAPS = ("env", "extra_args", "bench_args")
SPLIT = ("model", "tp", "inp", "out", "bs", "num_prompts", "max_concurrency")

_FIXED_FLAGS = ("--no-enable-prefix-caching", "--trust-remote-code", "--disable-uvicorn-access-log")
_ACCURACY_SWITCHES = ("run-accuracy", "lmeval-apply-chat-template")
_NEEDS = {
    "serving": ("inp", "out", "max_concurrency"),
    "latency": ("inp", "out", "bs"),
    "throughput": ("inp", "out", "num_prompts"),
    "accuracy": (),
}

Entry = dict[str, Any]


class _Shape(Struct):
    env: dict[str, Scalar] = {}
    extra_args: dict[str, Any] = {}
    bench_args: dict[str, Any] = {}
    arch_overrides: dict[str, dict[str, Any]] = {}
    benchmark: str = ""
    dtype: str = ""
    docker_base: str = ""


class Work(NamedTuple):
    kind: str
    workload: Spec


def read_entry(written: Map, draft: Draft) -> Entry:
    shaped(written, _Shape, draft, "not a usable MAD entry")
    entry = {key: value for key, value in written.items() if value is not None}
    for key in entry.keys() & MAPS:
        entry[key] = {name: value for name, value in as_pyyaml_reads(entry[key]).items() if value is not None}
    entry |= {key: {} for key in MAPS if key in written and key not in entry}  # an override can empty one
    for key in (key for key in SPLIT if key in entry):
        items = entry[key] if isinstance(entry[key], list) else [entry[key]]
        entry[key] = list(dict.fromkeys(word for item in items for word in str(item).split()))
        if key != "model" and not all(re.fullmatch(r"[0-9]{1,9}", word) for word in entry[key]):
            raise draft.error(
                f"{key}: must be whole numbers with spaces between", written.positions[key].line
            )
    for key in sorted(entry.keys() - {*SPLIT, *_Shape.__struct_fields__}):
        draft.note(f"the key {key} is left out")
    return entry


def run_count(entry: Entry) -> int:
    return math.prod(len(entry[key]) for key in SPLIT if entry.get(key))


def runs_of(entry: Entry) -> Iterator[Entry]:
    """The product follows the order in which the keys are written."""
    keys = [key for key in entry if key in SPLIT and entry[key]]
    fixed = {key: value for key, value in entry.items() if key not in SPLIT}
    for values in itertools.product(*(entry[key] for key in keys)):
        yield fixed | dict(zip(keys, values, strict=True))


def server_words(run: Entry, draft: Draft) -> list[str]:
    words = [run["model"], *(["--dtype", run["dtype"]] if run.get("dtype") else []), "-tp", run["tp"]]
    return [*words, *_FIXED_FLAGS, *_words(run.get("extra_args", {}), draft)]


def work_of(run: Entry, accuracy_follows: bool, draft: Draft) -> Iterator[Work]:
    named = run.get("benchmark", "serving").strip().lower()
    if named == "all":
        kinds = [kind for kind in ("serving", "latency", "throughput") if run.keys() >= {*_NEEDS[kind]}]
    else:
        kinds = [named]
    options = {flag_name(key): value for key, value in run.get("bench_args", {}).items()}
    for kind in kinds:
        if kind not in _NEEDS:
            hint = "" if kind == "agentic" else suggest(kind, _NEEDS)
            draft.note(f'"{kind}" runs are left out, and only their servers are imported{hint}')
        elif lacking := [key for key in _NEEDS[kind] if key not in run]:
            draft.note(f"the {kind} runs of {run['model']} are left out: they have no {lacking[0]}")
        elif kind == "serving":
            yield from _serving(run, options, draft)
            if _is_on(options.get("run-accuracy", accuracy_follows or named == "all")):
                yield _accuracy({"apply-chat-template": options.get(_ACCURACY_SWITCHES[1])}, draft)
        elif kind == "accuracy":
            yield _accuracy(options, draft)
        else:
            count = {"batchSize": run["bs"]} if kind == "latency" else {"numPrompts": run["num_prompts"]}
            sizes = {"inputLen": run["inp"], "outputLen": run["out"], **count}
            yield Work(kind, {name: int(size) for name, size in sizes.items()})
            if options and named != "all":
                draft.note(f"the bench_args of {kind} runs are left out")


def _serving(run: Entry, options: Mapping[str, Any], draft: Draft) -> Iterator[Work]:
    prompts = run.get("num_prompts", str(10 * int(run["max_concurrency"])))
    words = ["--dataset-name", "random", "--random-input-len", run["inp"], "--random-output-len", run["out"]]
    words += ["--max-concurrency", run["max_concurrency"], "--num-prompts", prompts]
    words += ["--ignore-eos", "--temperature", "0"]
    words += _words({f"--{k}": v for k, v in options.items() if k not in _ACCURACY_SWITCHES}, draft)
    if spec := load_test_of(words, draft):
        yield Work("serving", spec)


def _accuracy(options: Mapping[str, Any], draft: Draft) -> Work:
    fields = {"tasks": "task", "limit": "limit", "num-fewshot": "fewShot"}
    workload = {"task": "gsm8k", "limit": 250} | {
        fields[key]: options[key] for key in fields if key in options
    }
    if _is_on(options.get("apply-chat-template")):
        workload["chatTemplate"] = True
    for key in sorted(options.keys() - {*fields, "apply-chat-template"}):
        draft.note(f"lm-eval's --{key} is left out")
    return Work("accuracy", workload)


def _is_on(value: Any) -> bool:
    return str(value).lower() in ("true", "1")


def _words(flags: Mapping[str, Any], draft: Draft) -> Iterator[str]:
    for key, value in flags.items():
        flag = key if key.startswith("-") else f"--{key}"
        if isinstance(value, bool) and "." in key:
            yield f"{flag}={as_text(value)}"
        elif value is False:
            draft.note(f"{key}: false is left out, as MAD's newest runner does; older ones pass the flag")
        elif value is True:
            yield flag
        elif isinstance(value, list):
            yield from (flag, *map(as_text, value))
        else:
            # Files for the oldest runner have no dashes, and escape their values for a shell.
            text = as_text(value) if key.startswith("-") else re.sub(r"\\(.)", r"\1", as_text(value))
            quoted = re.fullmatch(r"'(.*)'", text)
            yield f"{flag}={quoted[1] if quoted else text}"
