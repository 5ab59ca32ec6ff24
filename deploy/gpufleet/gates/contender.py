"""A replica before the gates, and its runs of a load test."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass

from msgspec.structs import replace

from gpufleet.gates.performance import Run
from gpufleet.load.result import Result, objectives
from gpufleet.load.runner import Subject, run_load_test
from gpufleet.load.server import Server
from gpufleet.load.team import Channel, local_workers
from gpufleet.load.worker.failure import CLIENT_LIMIT
from gpufleet.model.errors import FleetError
from gpufleet.spec.loadtest import LoadTest


@dataclass(frozen=True, kw_only=True)
class Contender:
    server: Server
    in_traffic: bool = False  # users' requests reach it too
    # Watches its GPUs for a few seconds, and says how they were throttled if they were.
    throttling: Callable[[], str | None] | None = None
    workers: Callable[[int], AbstractContextManager[Sequence[Channel]]] = local_workers


class Loader:
    """Each call is one repeat of the test."""

    def __init__(self, test: LoadTest, contender: Contender, say: Callable[[str], None]) -> None:
        # With a fixed seed, each repeat but the first would measure the prefix cache.
        self._test, self._contender, self._say = replace(test, seed=None), contender, say
        self._repeats = 0
        self.throttled: str | None = None

    def __call__(self) -> list[Run]:
        self._repeats += 1
        self._say(f"load test {self._test.name} on {self._contender.server.name}, run {self._repeats}")
        subject = Subject(servers=[self._contender.server], workers=self._contender.workers)
        runs = []
        for level in self._test.levels:
            # Kernels are compiled for each size of batch when it first comes.
            warm_ups = max(self._test.num_warmups, level or 1) if self._repeats == 1 else 0
            test = replace(self._test, concurrency=level, num_warmups=warm_ups)
            (result,) = run_load_test(test, subject)
            if result.interrupted:
                raise KeyboardInterrupt
            runs.append(_run_of(result))
        return runs

    @contextmanager
    def watching_gpus(self) -> Iterator[None]:
        done, look = threading.Event(), self._contender.throttling

        def watch() -> None:
            with suppress(FleetError):  # what a host does not tell is unknown
                while look and not self.throttled and not done.is_set():
                    self.throttled = look()
                    done.wait(0.2)

        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        try:
            yield
        finally:
            done.set()
        watcher.join()


def _run_of(result: Result) -> Run:
    test, waited = result.test, sum(sample.e2el for sample in result.samples)
    level = f"at concurrency {result.concurrency}" if result.concurrency else "with no limit on concurrency"
    speed = result.output_throughput
    if test.request_rate:  # throughput then only mirrors the rate
        level, speed = f"for each request {level}", result.output_tokens / waited if waited else 0.0
    engines_fault = result.failures.keys() - {CLIENT_LIMIT}
    return Run(
        level=level,
        speed=speed,
        latencies={
            each.name: result.latencies[each.metric].percentile(each.percentile) * 1000
            for each in objectives(test)
            if result.latencies[each.metric].count
        },
        failure=result.failure_examples[0] if engines_fault else None,
        doubt=next(iter(result.invalid_reasons), None),
    )
