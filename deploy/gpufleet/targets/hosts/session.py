"""A pool of hosts while this run holds its lock."""

import secrets
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import msgspec
from msgspec.structs import replace

from gpufleet.host import lock
from gpufleet.host.files import Json
from gpufleet.model.errors import FleetError
from gpufleet.model.hosts import Observation
from gpufleet.model.launch import SecretRef
from gpufleet.model.record import Record
from gpufleet.spec.objects import ModelDeployment
from gpufleet.targets.holder import holder_is_dead, this_holder
from gpufleet.targets.hosts.pool import HostPool, Operations
from gpufleet.targets.hosts.transport import Reply
from gpufleet.targets.secrets import available_secrets


class Session:
    def __init__(
        self, pool: HostPool, observation: Observation, deployments: Sequence[ModelDeployment]
    ) -> None:
        self.pool, self.observation, self.record = pool, observation, observation.record
        self.hosts = set(observation.machines)  # those that may hold our lock
        self._secrets = {each.name: (each.secrets, available_secrets(each)) for each in deployments}
        self._token = secrets.token_hex(16)

    def ask(self, operations: Operations) -> dict[str, Reply]:
        """A host is sent only the secrets of the replicas that it is to prepare or start."""
        needed = {
            host: {op["spec"]["deployment"]: self._secrets_of(op["spec"]) for op in each if "spec" in op}
            for host, each in operations.items()
        }
        return self.pool.ask(operations, self._token, needed)

    def ask_one(self, host: str, operation: Json) -> Any:
        reply = self.ask({host: [operation]})[host]
        if reply.error:
            raise FleetError(f"{host}: {reply.error}")
        return reply.results[0]

    def look_again(self, found: Observation) -> None:
        """A host that has come back since the lock was taken is left for the next run."""
        late = dict.fromkeys(found.machines.keys() - self.hosts, "it came back during this run")
        self.observation = replace(
            found,
            hosts={name: host for name, host in found.hosts.items() if name not in late},
            outsiders={name: host for name, host in found.outsiders.items() if name not in late},
            unreachable=found.unreachable | late,
        )
        self.record = max(self.record, found.record, key=lambda record: record.number)

    def save(self, record: Record) -> None:
        """Returns once every host has the record, and so before anything is done that it tells of."""
        if replace(record, number=self.record.number) != self.record and (failed := self._write(record, [])):
            raise FleetError(
                "\n".join(f"{host}: the record was not written: {why}" for host, why in failed.items())
            )

    def close(self, record: Record, last: Json) -> dict[str, str]:
        """Writes the record, does one last thing on each host and unlocks it, in a single call."""
        failed = self._write(record, [last, {"op": "unlock"}])
        self.hosts -= self.observation.hosts.keys() - failed.keys()
        return failed

    def _write(self, record: Record, then: list[Json]) -> dict[str, str]:
        """Writes the next number to every host, and returns those that failed, with the reason."""
        self.record = replace(record, number=self.record.number + 1)
        write = {"op": "record", "record": msgspec.to_builtins(self.record)}
        replies = self.ask({host: [write, *then] for host in self.hosts & self.observation.hosts.keys()})
        self.hosts -= {host for host, reply in replies.items() if reply.unreachable}
        return {host: reply.error for host, reply in replies.items() if reply.error}

    def _secrets_of(self, spec: Json) -> dict[str, str]:
        """A recorded launch can refer to another secret than the documents do under the same name."""
        declared, values = self._secrets[spec["deployment"]]
        refs = msgspec.convert(spec["intent"]["launch"]["secrets"], dict[str, SecretRef])
        return {name: value for name, value in values.items() if refs.get(name) == declared[name]}

    @contextmanager
    def locked(self, who: str, since: str, yields: bool, preempts: bool) -> Iterator[None]:
        """A run that pre-empts takes the lock from one that yields, and must then look again."""
        done = threading.Event()
        try:
            self._lock({**this_holder(who, since), "yields": yields}, preempts)
            threading.Thread(target=self._keep_lock, args=(done,), daemon=True).start()
            yield
        finally:
            done.set()
            with suppress(FleetError):  # the lock then expires by itself
                self.ask({host: [{"op": "unlock"}] for host in self.hosts})

    def _lock(self, holder: Json, preempts: bool) -> None:
        operations = {}
        for name, host in sorted(self.observation.machines.items()):
            other = host.lock["holder"] if host.lock else None
            if host.lock and other and not holder_is_dead(other) and not (preempts and other.get("yields")):
                self.hosts.clear()
                raise FleetError(f"{name}: {lock.describe(host.lock)}")
            number, dead = host.record.number if host.record else 0, host.lock and host.lock["token"]
            terms = {"preempt": True} if preempts else {"recordNumber": number}
            operations[name] = [{"op": "lock", "holder": holder, "replacing": dead, **terms}]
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
