"""A pool of hosts while this run holds its lock."""

import secrets
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

import msgspec
from msgspec.structs import replace

from gpufleet.host import lock
from gpufleet.host.files import Json
from gpufleet.model.errors import FleetError
from gpufleet.model.hosts import Observation
from gpufleet.model.record import Record
from gpufleet.targets.holder import holder_is_dead, this_holder
from gpufleet.targets.hosts.pool import HostPool, Operations
from gpufleet.targets.hosts.transport import Reply, Secrets


class Session:
    def __init__(self, pool: HostPool, observation: Observation, secret_values: Secrets) -> None:
        self.record = observation.record
        self.hosts = set(observation.hosts)  # those that may hold our lock
        self._pool, self._observation, self._secrets = pool, observation, secret_values
        self._token = secrets.token_hex(16)

    def ask(self, operations: Operations) -> dict[str, Reply]:
        """A host is sent only the secrets of the replicas that it is to prepare or start."""
        needed = {
            host: {(name := op["spec"]["deployment"]): self._secrets[name] for op in each if "spec" in op}
            for host, each in operations.items()
        }
        return self._pool.ask(operations, self._token, needed)

    def write_record(self, record: Record, then: Operations | None = None) -> dict[str, str]:
        """Writes the next number to every host, and returns those that failed, with the reason."""
        self.record = replace(record, number=self.record.number + 1)
        write = {"op": "record", "record": msgspec.to_builtins(self.record)}
        replies = self.ask({host: [write, *(then or {}).get(host, ())] for host in self.hosts})
        self.hosts -= {host for host, reply in replies.items() if reply.unreachable}
        return {host: reply.error for host, reply in replies.items() if reply.error}

    def close(self, record: Record, last: Mapping[str, Json]) -> dict[str, str]:
        """Writes the record, does one last thing on each host and unlocks it, in a single call."""
        failed = self.write_record(record, {host: [each, {"op": "unlock"}] for host, each in last.items()})
        self.hosts &= failed.keys()
        return failed

    @contextmanager
    def locked(self, who: str, since: str) -> Iterator[None]:
        done = threading.Event()
        try:
            self._lock(this_holder(who, since))
            threading.Thread(target=self._keep_lock, args=(done,), daemon=True).start()
            yield
        finally:
            done.set()
            with suppress(FleetError):  # the lock then expires by itself
                self.ask({host: [{"op": "unlock"}] for host in self.hosts})

    def _lock(self, holder: Json) -> None:
        operations = {}
        for name, host in sorted(self._observation.hosts.items()):
            if host.lock and not holder_is_dead(host.lock["holder"]):
                self.hosts.clear()
                raise FleetError(f"{name}: {lock.describe(host.lock)}")
            number, dead = host.record.number if host.record else 0, host.lock and host.lock["token"]
            operations[name] = [{"op": "lock", "holder": holder, "recordNumber": number, "replacing": dead}]
        # Of two runs, the one that gets the first host gets them all; so the rest can be locked at once.
        names = list(operations)
        for batch in (names[:1], names[1:]):
            for name, reply in self.ask({name: operations[name] for name in batch}).items():
                if reply.error:
                    raise FleetError(f"{name}: {reply.error}")

    def _keep_lock(self, done: threading.Event) -> None:
        while not done.wait(lock.LOCK_SECONDS / 3):
            with suppress(FleetError):  # the next write says so if the lock is lost
                self.ask({host: [{"op": "renew"}] for host in sorted(self.hosts)})
