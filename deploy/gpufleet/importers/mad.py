"""Imports a ROCm MAD config: a profile for each server, and LoadTests and Sweeps for the runs."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gpufleet.importers.draft import Draft, Spec, model_stem, one_or_more, present
from gpufleet.importers.factoring import by_arch, changes, sections, settings_of
from gpufleet.importers.mad_runs import (
    MAPS,
    MAX_RUNS,
    Entry,
    Work,
    read_entry,
    run_count,
    runs_of,
    server_words,
    work_of,
)
from gpufleet.importers.server import Server, note_deployment_part, server_of
from gpufleet.importers.shapes import parse_yaml
from gpufleet.importers.workloads import Sweeps
from gpufleet.spec.located import List, Map
from gpufleet.spec.sources import read_text
from gpufleet.spec.writer import Inline

_ELSEWHERE = ""  # stands for every architecture that an entry has no override for
_INSTINCT = ("gfx90a", "gfx942", "gfx950")


@dataclass
class _Configuration:
    """One model at one size, from one entry. Both maps are by architecture."""

    named: list[str]  # the architectures that the entry overrides
    servers: dict[str, Server] = field(default_factory=dict)
    work: dict[str, list[Work]] = field(default_factory=dict)

    @property
    def base(self) -> Server:
        return next(iter(self.servers.values()))

    @property
    def is_offline(self) -> bool:
        kinds = {work.kind for runs in self.work.values() for work in runs}
        return bool(kinds) and kinds <= {"latency", "throughput"}

    def architectures(self, keys: list[str]) -> list[str]:
        rest = [arch for arch in _INSTINCT if arch not in self.named and _ELSEWHERE in keys]
        return sorted({*rest, *keys} - {_ELSEWHERE})

    def profile(self) -> Spec:
        anywhere = len(self.servers) > len(self.named)
        requires = None if anywhere else Inline(arch=one_or_more(self.architectures(list(self.servers))))
        return by_arch(self.base, {arch: each for arch, each in self.servers.items() if arch}, requires)


def import_mad(data: List, draft: Draft) -> None:
    configurations = _configurations(data, draft)
    if not configurations:
        why = "--model matches no entry" if draft.choices.model else next(iter(draft.notes), "it has no runs")
        raise draft.error(f"nothing to import: {why}")
    sweeps, stem = Sweeps(draft), f"mad-{Path(draft.source).stem}"
    names: dict[str, str] = {}
    served: dict[str, list[tuple[str, _Configuration]]] = {}
    for configuration in sorted(configurations, key=lambda each: each.is_offline):
        model, spec = configuration.base.model, configuration.profile()
        name, matrix = _borrowed(configuration, served.get(model, []))
        if not name and not (name := names.get(json.dumps(spec))):
            size = f"tp{configuration.base.args['tensor-parallel-size']}"
            name = names[json.dumps(spec)] = draft.add("ModelProfile", model_stem(model), spec, suffix=size)
            served.setdefault(model, []).append((name, configuration))
        _add_work(configuration, name, matrix, sweeps, stem)
    sweeps.write()
    if not all(each.base.image for each in configurations):
        draft.note("MAD names its image elsewhere: for containers, add engine.image to the profiles")


def _configurations(data: List, draft: Draft) -> list[_Configuration]:
    written = _entries(data, draft)
    if not any(entry.keys() & {"benchmark", "tp"} for entry in written):
        raise draft.error("is a MAD overlay, not a run list; import a config and give this with --overlay")
    overlay = _overlay(draft)
    # Configs with accuracy entries of their own are for runners that do not follow serving with one.
    accuracy_follows = not any(entry.get("benchmark") == "accuracy" for entry in written)
    found, runs = [], 0
    for source in written:
        base = _overlaid(read_entry(source, draft), overlay)
        overrides = source.section("arch_overrides")
        entries = {_ELSEWHERE: base} | {a: base | read_entry(overrides.section(a), draft) for a in overrides}
        if (runs := runs + sum(map(run_count, entries.values()))) > MAX_RUNS:
            raise draft.error(f"expands to more than {MAX_RUNS} runs; split it", source.position.line)
        found += _of_entry(entries, accuracy_follows, source.position.line, draft)
    return found


def _of_entry(entries: dict[str, Entry], accuracy: bool, line: int, draft: Draft) -> list[_Configuration]:
    several_sizes = any(len(entry.get("tp", ())) > 1 for entry in entries.values())
    found: dict[tuple[str, str], _Configuration] = {}
    for arch, entry in entries.items():
        if lacking := [key for key in ("model", "tp") if not entry.get(key)]:
            draft.note(
                f"the entry on line {line} is left out where it has no {lacking[0]}: MAD fails on it too"
            )
            continue
        for run in runs_of(entry):
            if draft.choices.model not in (None, run["model"]):
                continue
            key = (run["model"], run["tp"] if several_sizes else "")
            configuration = found.setdefault(key, _Configuration([name for name in entries if name]))
            if arch not in configuration.servers:
                configuration.servers[arch] = _server(run, draft)
            configuration.work.setdefault(arch, []).extend(work_of(run, accuracy, draft))
    return list(found.values())


def _server(run: Entry, draft: Draft) -> Server:
    env = {name: str(value) for name, value in run.get("env", {}).items()}
    server = server_of(server_words(run, draft), env, draft)
    server.image = run.get("docker_base")
    note_deployment_part(server, draft)
    return server


def _borrowed(offline: _Configuration, served: list[tuple[str, _Configuration]]) -> tuple[str | None, Spec]:
    """Offline runs start no server, so they use a served profile if a Sweep can add what that lacks."""
    for name, other in served if offline.is_offline else ():
        if (other.named, list(other.servers)) == (offline.named, list(offline.servers)):
            pairs = [
                (settings_of(other.servers[a]), settings_of(each)) for a, each in offline.servers.items()
            ]
            added = changes(*pairs[0])
            if all(changes(*pair) == added and not added.keys() & pair[0].keys() for pair in pairs):
                return name, sections({key: [value] for key, value in added.items()})
    return None, {}


def _add_work(configuration: _Configuration, profile: str, matrix: Spec, sweeps: Sweeps, stem: str) -> None:
    alike: dict[str, list[str]] = {}
    for arch, runs in configuration.work.items():
        alike.setdefault(json.dumps(runs), []).append(arch)
    for keys in alike.values():
        work: dict[str, list[Spec]] = {}
        for kind, workload in configuration.work[keys[0]]:
            work.setdefault(kind, []).append(workload)
        others = configuration.architectures([arch for arch in configuration.work if arch not in keys])
        exclude = [Inline(arch=one_or_more(others))] if others else []
        sweeps.add(profile, stem, work, present({"matrix": matrix, "exclude": exclude}))


def _entries(data: Any, draft: Draft, what: str = "a MAD config") -> list[Map]:
    if not isinstance(data, List):
        raise draft.error(f"{what} must be a YAML list of entries")
    for entry, position in zip(data, data.positions, strict=True):
        if not isinstance(entry, Map):
            raise draft.error(f"each entry of {what} must be a map, with keys such as model", position.line)
    return data


def _overlay(draft: Draft) -> list[Entry]:
    if path := draft.choices.overlay:
        of_overlay = Draft(path, notes=draft.notes)
        data = parse_yaml(read_text(path), of_overlay)
        return [read_entry(entry, of_overlay) for entry in _entries(data, of_overlay, "an overlay")]
    if (beside := Path(draft.source).parent / "perf.yaml").is_file():
        draft.note(
            f"MAD's newest runner would add the settings of {beside}; to do so, give it with --overlay"
        )
    return []


def _overlaid(entry: Entry, overlay: list[Entry]) -> Entry:
    """The first overlay entry that shares a model fills in what the entry lacks."""
    for extra in overlay:
        if set(extra.get("model", ())) & set(entry.get("model", ())):
            maps = {key: extra.get(key, {}) | entry.get(key, {}) for key in MAPS}
            return present({"docker_base": extra.get("docker_base")}) | entry | maps
    return entry
