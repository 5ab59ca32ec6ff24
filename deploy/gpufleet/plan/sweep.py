"""Expands a Sweep into its runs on one GPU type."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from gpufleet.engine.command import as_text
from gpufleet.engine.resolve import resolve, why_not
from gpufleet.hardware.table import Hardware
from gpufleet.model.base import Value
from gpufleet.model.launch import Launch
from gpufleet.spec.fleet import Fleet
from gpufleet.spec.hostprofile import HostSettings
from gpufleet.spec.objects import ModelProfile
from gpufleet.spec.problems import DocumentError
from gpufleet.spec.sweep import Exclusion, Sweep

MAX_RUNS = 20_000

Point = dict[str, Any]


class Run(Value, frozen=True, kw_only=True):
    kind: Literal["serving", "latency", "throughput", "accuracy"]
    workload: dict[str, Any]  # for serving, the LoadTest's name and one concurrency


class Configuration(Value, frozen=True, kw_only=True):
    """One launch under one set of host settings, with all of its runs."""

    profile: ModelProfile  # with this point of the matrix in it
    launch: Launch
    args: Point
    env: Point
    host: Point  # on top of the pool's HostProfile
    runs: tuple[Run, ...] = ()


class Expansion(Value, frozen=True, kw_only=True):
    configurations: tuple[Configuration, ...]
    notes: tuple[str, ...]


def expand(sweep: Sweep, fleet: Fleet, hardware: Hardware) -> Expansion:
    """Host settings vary slowest, partitions first, because they cost most to change."""
    runs, matrix = list(_runs(sweep, fleet)), sweep.matrix
    axes = [*matrix.args.values(), *matrix.env.values(), *matrix.host.values()]
    if len(runs) * len(sweep.profiles) * math.prod(map(len, axes)) > MAX_RUNS:
        message = f"gives more than {MAX_RUNS} runs; try fewer values, or split the Sweep"
        raise DocumentError([fleet.problem(sweep, ("matrix",), message)])
    unfit = {name: why for name in sweep.profiles if (why := why_not(fleet.profiles[name], hardware))}
    notes = [f"left out: {why}" for why in unfit.values()]
    found: dict[bytes, Configuration] = {}
    for each in _configurations(
        sweep, [fleet.profiles[n] for n in sweep.profiles if n not in unfit], hardware
    ):
        wanted = [run for run in runs if not any(_excludes(x, each, run, hardware) for x in sweep.exclude)]
        if not wanted:
            continue
        first = found.setdefault(key := _identity(each), each)
        if first is not each:
            notes.append(f"{title(each)} is the same launch as {title(first)}, and runs once")
        found[key] = replace(first, runs=(*first.runs, *(run for run in wanted if run not in first.runs)))
    return Expansion(configurations=tuple(found.values()), notes=tuple(notes))


def title(configuration: Configuration) -> str:
    point = describe(configuration.args | configuration.env | configuration.host)
    return f"{configuration.profile.name} {point}".strip()


def describe(values: Mapping[str, Any]) -> str:
    return " ".join(f"{name}={as_text(value)}" for name, value in values.items())


def _runs(sweep: Sweep, fleet: Fleet) -> Iterator[Run]:
    """Those that need the server come first, so that it starts once."""
    for name in _each(sweep.load_test):
        for level in fleet.load_tests[name].levels:
            yield Run(kind="serving", workload={"loadTest": name, "concurrency": level})
    for accuracy in sweep.accuracy:
        yield Run(kind="accuracy", workload=msgspec.to_builtins(accuracy))
    for latency in sweep.latency:
        for size in _each(latency.batch_size):
            yield Run(kind="latency", workload=msgspec.to_builtins(replace(latency, batch_size=size)))
    for throughput in sweep.throughput:
        yield Run(kind="throughput", workload=msgspec.to_builtins(throughput))


def _configurations(
    sweep: Sweep, profiles: list[ModelProfile], hardware: Hardware
) -> Iterator[Configuration]:
    matrix = sweep.matrix
    order = sorted(matrix.host, key=lambda name: (name != "memoryPartition", name != "computePartition"))
    hosts = map(_host_settings, _points({name: matrix.host[name] for name in order}))
    for host, base, args, env in itertools.product(
        hosts, profiles, _points(matrix.args), _points(matrix.env)
    ):
        profile = replace(base, args=_set(base.args, args), env=_set(base.env, env))
        if not why_not(profile, hardware):
            yield Configuration(
                profile=profile, launch=resolve(profile, hardware), args=args, env=env, host=host
            )


def _points(axes: Mapping[str, tuple[Any, ...]]) -> list[Point]:
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def _host_settings(point: Point) -> Point:
    given = msgspec.convert(point, HostSettings).given()
    return {name: given[name] for name in point}


def _set(values: Mapping[str, Any], point: Point) -> Point:
    return {name: value for name, value in {**values, **point}.items() if value is not None}


def _identity(configuration: Configuration) -> bytes:
    launch = replace(configuration.launch, start_seconds=0)
    return msgspec.json.encode([launch, configuration.host], order="sorted")


def _excludes(exclusion: Exclusion, configuration: Configuration, run: Run, hardware: Hardware) -> bool:
    named = [
        (exclusion.profile, configuration.profile.name),
        (exclusion.kind, run.kind),
        (exclusion.load_test, run.workload.get("loadTest")),
        (exclusion.concurrency, run.workload.get("concurrency")),
    ]
    settings = [
        (exclusion.args, configuration.launch.args),
        (exclusion.env, configuration.launch.env),
        (_host_settings(exclusion.host) if exclusion.host else {}, configuration.host),
    ]
    return (
        exclusion.matches(arch=hardware.arch, vendor=hardware.vendor, gpu=hardware.name)
        and all(wanted is None or found in _each(wanted) for wanted, found in named)
        and all(
            found.get(name) == value or (value is False and name not in found)
            for wanted, found in settings
            for name, value in wanted.items()
        )
    )


def _each(values: Any) -> tuple[Any, ...]:
    return values if isinstance(values, tuple) else (values,)
