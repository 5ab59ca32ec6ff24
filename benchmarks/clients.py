"""Compares `gpufleet bench` with vLLM's Python and Rust clients: python -m benchmarks.clients

The clients take turns within each repeat, so that a change in the machine's speed meets them all.
docs/performance.md has the method and the figures. The exit status is 1 if a target is missed.
"""

import argparse
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks import peers
from benchmarks.measure import measure, paced_server

Clients = dict[str, list[str]]
STEADY = {"max_concurrency": 256, "random_output_len": 200}


class Check(NamedTuple):
    name: str
    value: float
    limit: float


def take_turns(title: str, names: list[str], repeats: int, once: Callable[[str], float]) -> dict[str, float]:
    values: dict[str, list[float]] = {name: [] for name in names}
    for _ in range(repeats):
        for name in names:
            values[name].append(once(name))
    return summarise(title, values)


def summarise(title: str, values: dict[str, list[float]]) -> dict[str, float]:
    print(f"\n{title}: median (each repeat)")
    for name, each in values.items():
        print(f"  {name:<12}{median(each):8.2f}  ({', '.join(f'{value:.2f}' for value in each)})", flush=True)
    return {name: median(each) for name, each in values.items()}


def cost(clients: Clients, url: str, repeats: int) -> Iterator[Check]:
    def per_token(name: str) -> float:
        short, long = (measure(clients[name], url, **STEADY, num_prompts=count) for count in (256, 1536))
        return (long.cpu_seconds - short.cpu_seconds) / (long.tokens - short.tokens) * 1e6

    cpu = take_turns("CPU microseconds a token at concurrency 256", list(clients), repeats, per_token)
    yield Check("CPU, every token timed, over Rust's", cpu["gpufleet"] / cpu["rust"], 0.9)
    yield Check("CPU, every token timed, over Python's", cpu["gpufleet"] / cpu["python"], 0.4)
    yield Check("CPU, --itl-sample 16, over Rust's", cpu["sampled"] / cpu["rust"], 0.25)


def accuracy(clients: Clients, url: str, repeats: int) -> Iterator[Check]:
    load = {"max_concurrency": 1024, "random_output_len": 100, "num_prompts": 4096}
    rounds = [{name: measure(clients[name], url, **load) for name in clients} for _ in range(repeats)]
    for metric in ("ttft", "itl"):
        errors = {
            name: [abs(getattr(runs[name], f"{metric}_error_ms")) for runs in rounds] for name in clients
        }
        error = summarise(f"Error of median {metric.upper()} at 1,024 streams, ms", errors)
        yield Check(f"{metric.upper()} error less Rust's, ms", error["gpufleet"] - error["rust"], 1.0)
    yield Check("Runs that gpufleet marked invalid", sum(not runs["gpufleet"].valid for runs in rounds), 0)


def memory(clients: Clients, url: str, repeats: int) -> Iterator[Check]:
    runs: dict[str, tuple[str, dict[str, object]]] = {
        **{name: (name, {"num_prompts": 768}) for name in ("gpufleet", "rust", "python")},
        "for 12 s": ("gpufleet", {"duration": "12s"}),
        "for 120 s": ("gpufleet", {"duration": "120s"}),
    }

    def peak(name: str) -> float:
        client, flags = runs[name]
        return measure(clients[client], url, **STEADY, **flags).peak_megabytes

    megabytes = take_turns("Peak RSS at concurrency 256, MB", list(runs), repeats, peak)
    yield Check("Memory over Rust's", megabytes["gpufleet"] / megabytes["rust"], 1.5)
    yield Check("Memory of a run ten times longer", megabytes["for 120 s"] / megabytes["for 12 s"], 1.2)


def main() -> int:
    parts = {"cost": cost, "accuracy": accuracy, "memory": memory}
    parser = argparse.ArgumentParser(description="Compares gpufleet bench with vLLM's two clients.")
    parser.add_argument("--only", choices=list(parts), help="run one part")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--peers", type=Path, default=peers.default_folder(), help="where vLLM is installed")
    flags = parser.parse_args()
    peers.install(flags.peers)
    clients = peers.clients(flags.peers)
    with paced_server() as url:
        for client in clients.values():  # fills the caches of bytecode and of the tokenizer
            measure(client, url, num_prompts=1, random_output_len=2)
        chosen = [parts[flags.only]] if flags.only else parts.values()
        checks = [check for part in chosen for check in part(clients, url, flags.repeats)]
    print()
    for name, value, limit in checks:
        print(f"{name:<42}{value:7.2f}  at most {limit:<5g} {'met' if value <= limit else 'MISSED'}")
    return int(any(value > limit for _, value, limit in checks))


if __name__ == "__main__":
    sys.exit(main())
