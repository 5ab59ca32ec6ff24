"""A changing run's hold on a pool. Every write here first proves that the lock is still ours."""

from gpufleet.host.files import Json
from gpufleet.model.record import Record
from gpufleet.plan.cluster.comparison import stamped
from gpufleet.targets.cluster.client import Client
from gpufleet.targets.cluster.lease import Lock
from gpufleet.targets.cluster.record import write_record


class Session:
    def __init__(self, client: Client, pool: str, lock: Lock, record: Record) -> None:
        self.client, self.lock, self.record = client, lock, record
        self._pool = pool

    @property
    def writer(self) -> Client:
        """The client, for one write."""
        self.lock.check()
        return self.client

    def save(self, record: Record) -> None:
        if record != self.record:
            self.record = write_record(self.writer, self._pool, record)

    def write(self, item: Json) -> Json:
        if item["kind"] != "Secret":
            item = stamped(item, self.client.apply(item, dry_run=True))
        return self.writer.apply(item)
