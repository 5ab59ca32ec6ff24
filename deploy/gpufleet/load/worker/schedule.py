"""Which requests a worker sends, and when each is due."""

import itertools
import random
from collections import deque
from collections.abc import Iterator

from .task import Task


def schedule(task: Task) -> Iterator[tuple[int, float]]:
    """The number of each of this worker's requests, and its time in seconds from the start.

    Every worker draws the same schedule from the seed and takes its share, so together they send
    just what one would.
    """
    times: Iterator[float] = itertools.repeat(0.0)
    if task.rate:
        scale = 1.0
        if task.count:  # as in vLLM, the last request is due at exactly count / rate
            last = deque(itertools.islice(_arrivals(task, task.rate), task.count), maxlen=1).pop()
            scale = task.count / task.rate / last if last else 1.0
        times = (time * scale for time in _arrivals(task, task.rate))
    mine, period = slots(task) or [task.worker], task.concurrency or task.workers
    return (due for due in enumerate(itertools.islice(times, task.count)) if due[0] % period in mine)


def slots(task: Task) -> range | None:
    """This worker's share of the concurrency, as a run of the slots numbered from zero."""
    if task.concurrency is None:
        return None
    each, extra = divmod(task.concurrency, task.workers)
    first = task.worker * each + min(task.worker, extra)
    return range(first, first + each + (task.worker < extra))


def _arrivals(task: Task, rate: float) -> Iterator[float]:
    if task.burstiness is None:
        return (number / rate for number in itertools.count(1))
    draw, shape = random.Random(task.seed).gammavariate, task.burstiness
    return itertools.accumulate(draw(shape, 1 / (rate * shape)) for _ in itertools.count())
