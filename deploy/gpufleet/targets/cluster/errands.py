"""Pods that do one thing and are then deleted."""

import contextlib
import time
from collections.abc import Iterator

from gpufleet.host.files import Json
from gpufleet.model.errors import FleetError
from gpufleet.plan.cluster.names import name_of
from gpufleet.targets.cluster.client import Client

_FIRST_PAUSE, _LONGEST_PAUSE = 0.2, 2.0


@contextlib.contextmanager
def errand(client: Client, pod: Json) -> Iterator[Json]:
    created = client.create(pod)
    try:
        yield created
    finally:
        with contextlib.suppress(FleetError):  # what happened before matters more than a finished pod
            client.delete(created, gracePeriodSeconds=0)


def watch(client: Client, pod: Json, seconds: float) -> Iterator[tuple[Json, float]]:
    """The pod as it is, again and again until the time is up, with the seconds that have passed."""
    start, pause = time.monotonic(), _FIRST_PAUSE
    while (passed := time.monotonic() - start) < seconds:
        time.sleep(pause)
        pause = min(pause * 1.2, _LONGEST_PAUSE)
        current = client.get("Pod", name_of(pod), namespace=pod["metadata"]["namespace"])
        if current is None:
            raise FleetError(f"Pod/{name_of(pod)} was deleted before it had finished")
        yield current, passed
