"""Turns benchmark settings into LoadTests, and the runs of many profiles into few Sweeps."""

import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from gpufleet.importers.argv import args_of, split_flags
from gpufleet.importers.draft import Draft, Spec, one_or_more, present
from gpufleet.importers.secrets import holds_secret
from gpufleet.spec.writer import Inline

_EVEN = 1_000_000  # the burstiness that stands for vLLM's inf
_PROMPTS_PER_STREAM = 10  # a LoadTest's default


def _whole(value: Any) -> int:
    return int(str(value))


def _number(value: Any) -> float:
    number = float(str(value))
    if not math.isfinite(number):
        raise ValueError
    return int(number) if number.is_integer() else number


def _goodput(value: Any) -> Spec:
    pairs = (str(each).split(":") for each in (value if isinstance(value, list) else [value]))
    return Inline({f"{name}Ms": _number(limit) for name, limit in pairs})


_FIELDS: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "dataset-name": ("dataset", str),
    "dataset-path": ("datasetPath", str),
    **dict.fromkeys(("random-input-len", "input-len"), ("inputLen", _whole)),
    **dict.fromkeys(("random-output-len", "sharegpt-output-len", "output-len"), ("outputLen", _whole)),
    "custom-output-len": ("outputLen", lambda value: None if value == -1 else _whole(value)),
    "random-range-ratio": ("rangeRatio", _number),
    "random-prefix-len": ("prefixLen", _whole),
    "max-concurrency": ("concurrency", _whole),
    "num-prompts": ("numPrompts", _whole),
    "request-rate": ("requestRate", lambda value: None if value == "inf" else _number(value)),
    "burstiness": ("burstiness", lambda value: _EVEN if value == "inf" else _number(value)),
    "num-warmups": ("numWarmups", _whole),
    "ignore-eos": ("ignoreEos", bool),
    "skip-chat-template": ("skipChatTemplate", bool),
    "disable-shuffle": ("shuffle", lambda value: not value),
    "temperature": ("temperature", _number),
    "seed": ("seed", _whole),
    "metric-percentiles": ("percentiles", lambda value: [_number(each) for each in str(value).split(",")]),
    "goodput": ("goodput", _goodput),
    "extra-body": ("extraBody", dict),
}
_SAMPLING = ("top-p", "top-k", "min-p", "frequency-penalty", "presence-penalty", "repetition-penalty")
# They say where to send and where to save, which gpufleet knows from the deployment.
_NOT_THE_LOAD = (
    *("model", "served-model-name", "host", "port", "base-url", "endpoint", "backend", "endpoint-type"),
    *("tokenizer", "tokenizer-mode", "trust-remote-code", "percentile-metrics", "disable-tqdm", "label"),
    *("save-result", "save-detailed", "append-result", "result-dir", "result-filename", "metadata"),
    "ready-check-timeout-sec",
)


def load_test_of(words: Iterable[str], draft: Draft) -> Spec | None:
    """From the words after `vllm bench serve`. None if a LoadTest cannot send that load."""
    flags = args_of(split_flags(words)[1], draft)
    backend = flags.get("backend", flags.get("endpoint-type", "openai"))
    if backend not in ("openai", "vllm", "openai-chat"):
        draft.note(
            f"the benchmark with --backend {backend} is left out: a LoadTest sends completions or chats"
        )
        return None
    spec: Spec = {"backend": "openai-chat" if backend == "openai-chat" else None}
    spec |= _fields(flags, draft)
    dataset = spec.setdefault("dataset", "sharegpt" if "datasetPath" in spec else "random")
    if dataset == "random":
        spec |= {"dataset": None, "datasetPath": None}
    elif dataset not in ("sharegpt", "custom") or "datasetPath" not in spec:
        draft.note(f"the benchmark on {dataset} is left out: a LoadTest takes random, or a file's prompts")
        return None
    if spec.get("rangeRatio") == 1:
        draft.note("--random-range-ratio 1 is read as older benchmarks meant it: fixed lengths")
        del spec["rangeRatio"]
    usual = spec["concurrency"] * _PROMPTS_PER_STREAM if "concurrency" in spec else 1000
    if spec.setdefault("numPrompts", 1000) == usual:
        del spec["numPrompts"]
    return present(spec)


def _fields(flags: Mapping[str, Any], draft: Draft) -> Spec:
    spec: Spec = {}
    for flag, (name, convert) in _FIELDS.items():
        if flag in flags and not holds_secret(str(flags[flag])):
            try:
                spec[name] = convert(flags[flag])
            except (ValueError, TypeError):
                raise draft.error(f"the benchmark's --{flag} has a value that vLLM would not take") from None
    if sampling := {flag.replace("-", "_"): flags[flag] for flag in _SAMPLING if flag in flags}:
        spec["extraBody"] = sampling | spec.get("extraBody", {})
    for flag, value in flags.items():
        if flag not in (*_SAMPLING, *_NOT_THE_LOAD) and (flag not in _FIELDS or holds_secret(str(value))):
            draft.note(f"the benchmark's --{flag} is left out")
    return spec


def merged(workloads: Iterable[Spec], level: str = "concurrency") -> list[Spec]:
    """Workloads that differ only in one field become one, with a list there."""
    groups: dict[str, tuple[Spec, list[Any]]] = {}
    for workload in workloads:
        key = json.dumps({**workload, level: level in workload}, sort_keys=True)
        levels = groups.setdefault(key, (workload, []))[1]
        if level in workload and workload[level] not in levels:
            levels.append(workload[level])
    return [present({**workload, level: one_or_more(levels)}) for workload, levels in groups.values()]


def add_load_test(spec: Spec, stem: str, draft: Draft) -> str:
    for document in draft.documents:
        if document["kind"] == "LoadTest" and document["spec"] == spec:
            return str(document["metadata"]["name"])
    lengths = (
        spec.get("dataset") or f"{_short(spec.get('inputLen', 1024))}-{_short(spec.get('outputLen', 128))}"
    )
    return draft.add("LoadTest", stem, spec, suffix=lengths)


def _short(tokens: int) -> str:
    return f"{tokens // 1024}k" if tokens % 1024 == 0 else str(tokens)


@dataclass
class Sweeps:
    """Profiles with the same work share a Sweep."""

    draft: Draft
    _groups: dict[str, tuple[str, Spec, list[str]]] = field(default_factory=dict)

    def add(
        self, profile: str, stem: str, work: Mapping[str, Sequence[Spec]], more: Spec | None = None
    ) -> None:
        """`work` holds single runs by their kind, and `more` further fields of the Sweep."""
        tests = [add_load_test(spec, stem, self.draft) for spec in merged(work.get("serving", ()))]
        levels = {"latency": "batchSize", "throughput": "", "accuracy": ""}
        jobs = {kind: list(map(Inline, merged(work.get(kind, ()), level))) for kind, level in levels.items()}
        if spec := present({"loadTest": one_or_more(tests), **jobs}):
            spec |= more or {}
            profiles = self._groups.setdefault(json.dumps([stem, spec]), (stem, spec, []))[2]
            profiles += [profile] * (profile not in profiles)

    def write(self) -> None:
        for stem, spec, profiles in self._groups.values():
            self.draft.add("Sweep", stem, {"profiles": profiles, "pool": self.draft.choices.pool, **spec})
        if self._groups and not self.draft.choices.pool:
            self.draft.note("the Sweeps name no pool; give one with --pool")
