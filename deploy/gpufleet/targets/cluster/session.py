"""A changing run's hold on a pool. Every write here first proves that the lock is still ours."""

import threading
from collections.abc import Callable

from msgspec.structs import replace

from gpufleet.host.files import Json
from gpufleet.model.record import DeploymentRecord, Record
from gpufleet.plan.cluster.comparison import stamped
from gpufleet.targets.cluster.client import Client
from gpufleet.targets.cluster.lease import Lock, LockLostError
from gpufleet.targets.cluster.record import write_record


class Session:
    """Threads may share it."""

    def __init__(self, client: Client, pool: str, lock: Lock, record: Record) -> None:
        self.client, self.lock, self.record, self.pool = client, lock, record, pool
        self.ended = threading.Event()  # once set, threads that are still busy write nothing more
        self._recording = threading.RLock()

    def check(self) -> None:
        if not self.ended.is_set():
            self.lock.check()
        if self.ended.is_set():
            raise LockLostError("the run has ended")

    @property
    def writer(self) -> Client:
        """The client, for one write."""
        self.check()
        return self.client

    def save(self, record: Record) -> None:
        with self._recording:
            if record != self.record:
                self.record = write_record(self.writer, self.pool, record)

    def recorded(self, deployment: str) -> DeploymentRecord:
        return self.record.deployments.get(deployment, DeploymentRecord())

    def note(self, deployment: str, change: Callable[[DeploymentRecord], DeploymentRecord]) -> None:
        with self._recording:
            changed = {deployment: change(self.recorded(deployment))}
            self.save(replace(self.record, deployments=self.record.deployments | changed))

    def write(self, item: Json) -> Json:
        if item["kind"] != "Secret":
            item = stamped(item, self.client.apply(item, dry_run=True))
        return self.writer.apply(item)
