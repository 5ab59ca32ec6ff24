"""Imports the single-node vLLM entries of an InferenceX master config."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

from msgspec import Meta, Struct

from gpufleet.importers.draft import Draft, Spec, present
from gpufleet.importers.factoring import requiring
from gpufleet.importers.shapes import shaped
from gpufleet.importers.workloads import Sweeps

Count = Annotated[int, Meta(ge=1, le=10_000_000)]

_FIXED_LENGTHS = "fixed-seq-len"
_SPARE_TOKENS = 256


class _Point(Struct, rename="kebab"):
    tp: Count
    ep: Count = 1
    pp: Count = 1
    dcp_size: Count = 1
    pcp_size: Count = 1
    dp_attn: bool = False
    spec_decoding: str = "none"
    kv_offloading: str = "none"
    conc_list: Annotated[list[Count], Meta(max_length=64)] = []
    conc_start: Count | None = None
    conc_end: Count | None = None

    def __post_init__(self) -> None:
        has_range = self.conc_start and self.conc_end and self.conc_start <= self.conc_end
        if (self.conc_start or self.conc_end) if self.conc_list else not has_range:
            raise ValueError("give either conc-list, or conc-start and a conc-end that is no smaller")

    def levels(self) -> list[int]:
        """A range doubles, and always includes its end."""
        if not (self.conc_start and self.conc_end):
            return self.conc_list
        return list(dict.fromkeys(min(self.conc_start << step, self.conc_end) for step in range(25)))

    def args(self) -> Spec:
        sizes = {
            "data-parallel-size": self.tp if self.dp_attn else 1,
            "pipeline-parallel-size": self.pp,
            "decode-context-parallel-size": self.dcp_size,
            "prefill-context-parallel-size": self.pcp_size,
        }
        args: Spec = {"tensor-parallel-size": 1 if self.dp_attn else self.tp}
        args |= {flag: size for flag, size in sizes.items() if size > 1}
        return args | ({"enable-expert-parallel": True} if self.ep > 1 or self.dp_attn else {})

    def label(self) -> str:
        layout = f"{'dp' if self.dp_attn else 'tp'}{self.tp}"
        return layout + "-ep" * (self.ep > 1 and not self.dp_attn) + f"-pp{self.pp}" * (self.pp > 1)


class _Scenario(Struct, rename="kebab"):
    search_space: list[_Point]
    isl: Count | None = None
    osl: Count | None = None


class _Entry(Struct, rename="kebab"):
    image: str
    model: str
    model_prefix: str
    runner: str
    precision: str
    scenarios: dict[str, list[_Scenario]]

    @property
    def gpu(self) -> str:
        return self.runner.removeprefix("cluster:").partition("-")[0].lower()


def import_inferencex(data: Mapping[str, Any], draft: Draft) -> None:
    sweeps = Sweeps(draft)
    left_out: dict[str, int] = {}
    for key, written in data.items():
        if why := _why_not(key, written, draft):
            left_out[why] = left_out.get(why, 0) + 1
        else:
            _add_entry(key, shaped(written, _Entry, draft, key), sweeps, draft)
    others = ", ".join(f"{count} {why}" for why, count in left_out.items())
    if not draft.documents:
        raise draft.error(f"has no single-node vLLM entry to import; left out: {others or 'none'}")
    draft.note(
        "a master config has no server flags or variables: they live in InferenceX's scripts, under "
        "benchmarks/single_node/. These profiles hold the model, image and parallel sizes, "
        "and none of the tuning"
    )
    if others:
        draft.note(f"entries left out: {others}")
    sweeps.write()


def _why_not(key: str, written: Any, draft: Draft) -> str | None:
    if not isinstance(written, dict) or not isinstance(written.get("framework"), str):
        raise draft.error(f"{key}: not an InferenceX entry, which is a map with a framework")
    if written.get("multinode") or written.get("disagg"):
        return "multi-node"
    if written["framework"] != "vllm":
        return f"for {written['framework']}"
    return None if draft.choices.model in (None, written.get("model")) else "for other models"


def _add_entry(key: str, entry: _Entry, sweeps: Sweeps, draft: Draft) -> None:
    stem = re.sub(r"-vllm\b", "", key)
    requires = requiring(entry.gpu, "amd" if entry.gpu.startswith("mi") else "nvidia", draft)
    engine = {"image": entry.image.replace("#", "/")}  # enroot writes registry#path
    servers: dict[str, tuple[str, list[Spec]]] = {}
    for scenario, point, lengths in _points(key, entry, draft):
        args = point.args() | ({"max-model-len": sum(lengths.values()) + _SPARE_TOKENS} if lengths else {})
        absent = {"spec-decoding": point.spec_decoding, "kv-offloading": point.kv_offloading}
        absent = {name: value for name, value in absent.items() if value != "none"}
        for name in absent:
            draft.note(f"{name} is only an annotation: its flags are in the script")
        if (identity := json.dumps([args, absent])) not in servers:
            spec = {"model": entry.model, "engine": engine, "requires": requires, "args": args}
            about = {"config-key": key, **absent}
            servers[identity] = draft.add("ModelProfile", stem, spec, suffix=point.label(), about=about), []
        if lengths:
            runs = servers[identity][1]
            runs += [{**lengths, "concurrency": level, "ignoreEos": True} for level in point.levels()]
            draft.note("the LoadTests use fixed lengths, without InferenceX's range ratio and warm-ups")
        else:
            draft.note(f"{scenario} runs are left out, and only their servers are imported")
    for name, runs in servers.values():
        sweeps.add(name, stem, {"serving": runs})


def _points(key: str, entry: _Entry, draft: Draft) -> Iterator[tuple[str, _Point, Spec]]:
    for name, scenarios in sorted(entry.scenarios.items(), key=lambda item: item[0] != _FIXED_LENGTHS):
        for scenario in scenarios:
            lengths = present({"inputLen": scenario.isl, "outputLen": scenario.osl})
            if name == _FIXED_LENGTHS and len(lengths) < 2:
                raise draft.error(f"{key}: each {name} scenario needs isl and osl")
            for point in scenario.search_space:
                yield name, point, lengths if name == _FIXED_LENGTHS else {}
