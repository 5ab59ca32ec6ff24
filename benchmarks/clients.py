"""Compares `gpufleet bench` with vLLM's Python and Rust clients: python -m benchmarks.clients

The clients take turns within each repeat, so that a change in the machine's speed meets them all.
docs/performance.md has the method and the figures. The exit status is 1 if a target is missed.
"""

import argparse
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from statistics import median
from typing import NamedTuple

from benchmarks import peers
from benchmarks.measure import measure, paced_server

Clients = dict[str, list[str]]
Figures = dict[str, float]
STEADY = {"max_concurrency": 256, "random_output_len": 200}
CPU, MEMORY, TTFT, ITL = "CPU us/token", "peak RSS MB", "TTFT error ms", "ITL error ms"


class Check(NamedTuple):
    name: str
    value: float
    limit: float


def take_turns(clients: Clients, repeats: int, once: Callable[[list[str]], Figures]) -> dict[str, Figures]:
    """For each figure, each client's median."""
    values: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for _ in range(repeats):
        for name, client in clients.items():
            figures = once(client)
            print(
                f"{name:<10}", *(f"{key} {value:.2f}" for key, value in figures.items()), sep="  ", flush=True
            )
            for key, value in figures.items():
                values[key][name].append(value)
    medians = {key: {name: median(each) for name, each in rows.items()} for key, rows in values.items()}
    for key, row in medians.items():
        print(f"Median {key}:", ", ".join(f"{name} {value:.2f}" for name, value in row.items()), flush=True)
    return medians


def cost(clients: Clients, url: str, repeats: int) -> Iterator[Check]:
    def once(client: list[str]) -> Figures:
        short, long = (measure(client, url, **STEADY, num_prompts=count) for count in (256, 1024))
        each = (long.cpu_seconds - short.cpu_seconds) / (long.tokens - short.tokens)
        return {CPU: each * 1e6, MEMORY: long.peak_megabytes}

    found = take_turns(clients, repeats, once)
    for key, ours, theirs, limit in (
        (CPU, "gpufleet", "rust", 0.9),
        (CPU, "gpufleet", "python", 0.4),
        (CPU, "sampled", "rust", 0.25),
        (MEMORY, "gpufleet", "rust", 1.5),
    ):
        if theirs in clients:
            yield Check(f"{key}, {ours} / {theirs}", found[key][ours] / found[key][theirs], limit)


def accuracy(clients: Clients, url: str, repeats: int) -> Iterator[Check]:
    def once(client: list[str]) -> Figures:
        run = measure(client, url, max_concurrency=1024, random_output_len=100, num_prompts=4096)
        return {TTFT: abs(run.ttft_error_ms), ITL: abs(run.itl_error_ms), "marked invalid": not run.valid}

    found = take_turns(clients, repeats, once)
    for key in (TTFT, ITL):
        yield Check(f"{key}, gpufleet - rust", found[key]["gpufleet"] - found[key]["rust"], 1.0)
    yield Check("gpufleet's median run is marked invalid", found["marked invalid"]["gpufleet"], 0)


def growth(clients: Clients, url: str, repeats: int) -> Iterator[Check]:
    def once(client: list[str]) -> Figures:
        return {
            f"MB in {time}": measure(client, url, **STEADY, duration=time).peak_megabytes
            for time in ("12s", "120s")
        }

    short, long = take_turns({"gpufleet": clients["gpufleet"]}, repeats, once).values()
    yield Check(f"{MEMORY}, 120 s / 12 s", long["gpufleet"] / short["gpufleet"], 1.2)


def main() -> int:
    parts = {"cost": cost, "accuracy": accuracy, "growth": growth}
    parser = argparse.ArgumentParser(description="Compares gpufleet bench with vLLM's two clients.")
    parser.add_argument("--only", nargs="+", choices=list(parts), default=list(parts), help="parts to run")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--no-python", action="store_true", help="leave out the client that is slow to start")
    flags = parser.parse_args()
    clients = peers.clients()
    if flags.no_python:
        del clients["python"]
    with paced_server() as url:
        for client in clients.values():  # fills the caches of bytecode and of files
            measure(client, url, num_prompts=1, random_output_len=2)
        checks = [check for part in flags.only for check in parts[part](clients, url, flags.repeats)]
    print()
    for name, value, limit in checks:
        print(f"{name:<42}{value:7.2f}  at most {limit:<5g} {'met' if value <= limit else 'MISSED'}")
    return int(any(value > limit for _, value, limit in checks))


if __name__ == "__main__":
    sys.exit(main())
