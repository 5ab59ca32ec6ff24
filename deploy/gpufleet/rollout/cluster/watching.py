"""One look at the pool at a time, however many deployments wait for it."""

import threading
import time
from collections import defaultdict
from collections.abc import Iterable

from gpufleet.host.files import Json
from gpufleet.model.errors import TransientError
from gpufleet.plan.cluster import names
from gpufleet.plan.cluster.names import key_of
from gpufleet.plan.cluster.pods import is_leaving, is_lost
from gpufleet.targets.cluster.client import Client
from gpufleet.targets.cluster.observe import engine_pods
from gpufleet.targets.cluster.session import Session

POLL_SECONDS = 0.5
OUTAGE_SECONDS = 120  # of the API server, before a wait is given up


class View:
    """What the pool runs at one moment."""

    def __init__(self, client: Client, pool: str) -> None:
        self.taken = time.monotonic()
        self.deployments = {key_of(item): item for item in client.list("Deployment", {names.POOL: pool})}
        self.replica_sets = _by_workload(client.list("ReplicaSet", {names.POOL: pool}))
        pods = [pod for pod in engine_pods(client, pool) if not is_lost(pod, client.server_time)]
        self.pods = _by_workload(pods)
        self.leaving = _by_workload(filter(is_leaving, pods))
        self.room_is_coming = any(map(is_leaving, pods))


class Watch:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._looking = threading.Lock()
        self._view: View | None = None

    def look(self) -> View:
        """A view from after the caller's last write."""
        asked = time.monotonic()
        with self._looking:
            while self._view is None or self._view.taken < asked:
                self._session.ended.wait(POLL_SECONDS)
                try:
                    self._session.check()
                    self._view = View(self._session.client, self._session.pool)
                except TransientError:
                    if time.monotonic() - asked > OUTAGE_SECONDS:
                        raise
            return self._view


def _by_workload(items: Iterable[Json]) -> dict[str, list[Json]]:
    found = defaultdict(list)
    for item in items:
        found[names.workload_of(item)].append(item)
    return found
