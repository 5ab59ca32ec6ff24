"""Runs a LoadTest against servers: the entry point of this package."""

import math
import secrets
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial

import msgspec

from gpufleet.load import counters, prompts
from gpufleet.load.power import PowerMeter, PowerSampler
from gpufleet.load.result import Result
from gpufleet.load.server import Server
from gpufleet.load.team import Channel, Team, local_workers
from gpufleet.load.worker.report import Report
from gpufleet.load.worker.task import RandomPrompts, Row, Target, Task
from gpufleet.model.errors import FleetError, InputError
from gpufleet.spec.loadtest import LoadTest
from gpufleet.spec.units import seconds

_PATHS = {"openai": "/v1/completions", "openai-chat": "/v1/chat/completions"}
_SEED_BITS = 32


@dataclass(frozen=True, kw_only=True)
class Subject:
    """What is tested, and from where. The load is spread over all the servers at once."""

    servers: Sequence[Server]
    gpus: int | None = None
    power: PowerMeter | None = None
    workers: Callable[[int], AbstractContextManager[Sequence[Channel]]] = local_workers


@dataclass(frozen=True)
class Step:
    """A warm-up or a run, for showing progress."""

    title: str
    count: int | None
    duration: float | None


def measure(test: LoadTest, subject: Subject, tick: Callable[[], None] = lambda: None) -> list[Result]:
    """The whole test, for a caller that has no use for a partial result. Any thread may call it.

    `tick` is called four times a second while requests are open. What it raises ends the load.
    """
    results = list(run_load_test(test, subject, lambda *_: tick()))
    if results[-1].interrupted:
        raise KeyboardInterrupt
    return results


def run_load_test(
    test: LoadTest,
    subject: Subject,
    progress: Callable[[Step, int, int], None] = lambda step, completed, failed: None,
    detailed: bool = False,
) -> Iterator[Result]:
    """One result for each level of concurrency. After Ctrl-C the last is partial and says so."""
    if seconds(test.stall_timeout) <= 0 or (test.duration and seconds(test.duration) <= 0):
        raise InputError(f"load test {test.name}: duration and stallTimeout must be more than zero")
    with ThreadPoolExecutor(16) as pool:
        servers = list(pool.map(Server.identified, subject.servers))
    seed = secrets.randbits(_SEED_BITS) if test.seed is None else test.seed
    counts = [_count(test, level) for level in test.levels]
    notes = _route_notes(servers)
    if test.itl_sample > 1 and any(server.url.startswith("https") for server in servers):
        # A TLS server closes only after the client has answered, which a sleeping stream would not.
        notes.append("ITL cannot be sampled over TLS, so every token was timed")
        test = msgspec.structs.replace(test, itl_sample=1)
    smallest = min(servers, key=lambda server: server.max_model_len or math.inf)
    material = prompts.prepare(test, smallest, max(counts, key=lambda count: count or 0), seed, notes)
    with subject.workers(test.workers) as channels:
        team = Team(channels)
        for index, (level, count) in enumerate(zip(test.levels, counts, strict=True)):
            # Each level and each warm-up has a seed of its own, so that none finds another's prompts cached.
            task = replace(
                _task(test, servers, material, level, count), seed=seed + (2 * index << _SEED_BITS)
            )
            if test.num_warmups:
                _warm_up(team, task, test.num_warmups, servers, progress)
            team.prepare(replace(task, detailed=detailed))
            before = counters.scrape(servers)
            step = Step(f"Concurrency {level}" if level else "Sending", count, task.duration)
            with PowerSampler(subject.power) as power:
                reports = team.run(partial(progress, step))
            yield Result(
                test=test,
                concurrency=level,
                count=count,
                seed=seed,
                servers=servers,
                reports=reports,
                server_stats=counters.ServerStats.between(before, counters.scrape(servers)),
                gpus=subject.gpus,
                watts=power.watts,
                interrupted=team.interrupted,
                finished=datetime.now(),
                notes=[*notes, *_run_notes(test, reports, power)],
            )
            if team.interrupted or any(report.gave_up for report in reports):
                return


def _count(test: LoadTest, concurrency: int | None) -> int | None:
    if test.duration and not (test.num_prompts or concurrency or test.request_rate):
        raise InputError(
            "a timed run needs a concurrency or a request rate, or it would open requests without end"
        )
    return test.num_prompts or (None if test.duration else 10 * concurrency if concurrency else 1000)


def _task(
    test: LoadTest,
    servers: list[Server],
    material: RandomPrompts | list[Row],
    level: int | None,
    count: int | None,
) -> Task:
    path = _PATHS[test.backend]
    ignore_eos = test.ignore_eos or test.dataset == "random"
    return Task(
        targets=[
            Target((one.worker_url or one.url) + (one.path or path), one.model, one.headers, one.insecure)
            for one in servers
        ],
        chat=test.backend == "openai-chat",
        body={"ignore_eos": ignore_eos or None, "temperature": test.temperature, **test.extra_body},
        prompts=material,
        seed=0,
        count=count,
        duration=seconds(test.duration) if test.duration else None,
        concurrency=level,
        rate=test.request_rate,
        burstiness=test.burstiness if math.isfinite(test.burstiness) else None,
        itl_sample=test.itl_sample,
        stall_timeout=seconds(test.stall_timeout),
        detailed=False,
    )


def _warm_up(
    team: Team, task: Task, count: int, servers: list[Server], progress: Callable[[Step, int, int], None]
) -> None:
    team.prepare(replace(task, count=count, duration=None, rate=None, seed=task.seed + (1 << _SEED_BITS)))
    reports = team.run(partial(progress, Step("Warming up", count, None)))
    if team.interrupted:
        raise KeyboardInterrupt
    if not any(report.columns["start"] for report in reports):
        failure = next(one for report in reports for one in report.failures)
        server = servers[failure.target]
        raise FleetError(
            f"the warm-up failed at {server.name}, {failure.cause}: {server.redact(failure.example)}"
        )


def _route_notes(servers: list[Server]) -> list[str]:
    detours = sorted({server.via for server in servers if not server.worker_url} - {"direct"})
    return [
        f"the load went through the {via}, which adds latency and can limit throughput" for via in detours
    ]


def _run_notes(test: LoadTest, reports: list[Report], power: PowerSampler) -> Iterator[str]:
    if count := sum(report.without_usage for report in reports):
        yield f"{count} replies gave no token usage, so each of their events was counted as one token"
    count = sum(report.other_input_len for report in reports)
    if count and (test.dataset, test.backend) == ("random", "openai"):
        yield f"{count} prompts were not of the length asked for; the totals are as the server counted"
    if power.problem:
        yield f"GPU power was not measured: {power.problem}"
