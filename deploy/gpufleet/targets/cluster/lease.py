"""The pool's lock: a Lease that names its holder and expires by the API server's clock."""

import contextlib
import json
import os
import secrets
import threading
import time
from collections.abc import Iterator
from datetime import datetime, timedelta
from http import HTTPStatus

from gpufleet.host.files import Json
from gpufleet.model.errors import FleetError, TransientError
from gpufleet.model.retry import retry_transient
from gpufleet.plan.cluster import names
from gpufleet.plan.cluster.names import dig
from gpufleet.plan.cluster.patch import patched
from gpufleet.targets.cluster.client import KINDS, ApiError, Client
from gpufleet.targets.holder import holder_is_dead, this_holder

LEASE_SECONDS = 45
RENEW_SECONDS = 10
_LAST_WRITE_SECONDS = 1  # for one that the old holder had checked just before it lost the lock

_PROCESS = "gpufleet/process"  # lets a run on the same machine see that the holder has died


class LockLostError(FleetError):
    """The run must write nothing more."""


class Lock:
    """One that `preempts` takes the Lease from a holder that `yields`, as a rollback from a controller."""

    def __init__(
        self, client: Client, pool: str, operator: str, *, yields: bool = False, preempts: bool = False
    ) -> None:
        self._client, self._pool, self._operator = client, pool, operator
        self._yields, self._preempts = yields, preempts
        self._name = names.pool_object_name(pool)
        self._holder = f"{operator} (pid {os.getpid()}, run {secrets.token_hex(3)})"
        self._lease: Json = {}

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        self._acquire()
        released = threading.Event()
        renewer = threading.Thread(target=self._renew_until, args=(released,), daemon=True)
        renewer.start()
        try:
            yield
        finally:
            released.set()
            renewer.join()
            with contextlib.suppress(FleetError):  # it expires by itself
                lease = self.check()
                self._client.delete(
                    lease, preconditions={"resourceVersion": lease["metadata"]["resourceVersion"]}
                )

    def check(self) -> Json:
        """Call before each write."""
        lease = self._client.get("Lease", self._name)
        holder = dig(lease, "spec", "holderIdentity")
        if lease is None or holder != self._holder:
            raise LockLostError(
                f"the lock on pool {self._pool} was {f'taken by {holder}' if holder else 'removed'}; stopping"
            )
        return lease

    @property
    def owner_reference(self) -> Json:
        """What has it as its owner is cleared away with the lock, after a crash too."""
        uid = self._lease["metadata"]["uid"]
        return {"apiVersion": KINDS["Lease"].api_version, "kind": "Lease", "name": self._name, "uid": uid}

    @retry_transient
    def _acquire(self) -> None:
        lease = self._client.get("Lease", self._name)
        is_taken_away = lease is not None and self._must_preempt(lease)
        now = self._now()
        spec = {
            "holderIdentity": self._holder,
            "leaseDurationSeconds": LEASE_SECONDS,
            "acquireTime": now,
            "renewTime": now,
        }
        since = self._client.server_time.isoformat(timespec="seconds")
        process = json.dumps(this_holder(self._operator, since) | {"yields": self._yields})
        metadata = {
            "name": self._name,
            "labels": {names.POOL: self._pool},
            "annotations": {_PROCESS: process},
        }
        ours = {"apiVersion": KINDS["Lease"].api_version, "kind": "Lease", "metadata": metadata, "spec": spec}
        try:
            self._lease = self._client.update(patched(lease, ours)) if lease else self._client.create(ours)
        except ApiError as error:
            if error.status == HTTPStatus.CONFLICT or (error.status == HTTPStatus.NOT_FOUND and lease):
                raise TransientError(
                    f"pool {self._pool} was locked by another run just now; try again later"
                ) from error
            if error.status == HTTPStatus.NOT_FOUND:
                namespace = self._client.namespace
                raise FleetError(
                    f"there is no namespace {namespace}; run `kubectl create namespace {namespace}`"
                ) from error
            raise
        if is_taken_away:
            time.sleep(_LAST_WRITE_SECONDS)

    def _must_preempt(self, lease: Json) -> bool:
        """False if it is free. Raises if it cannot be had."""
        if names.label(lease, names.POOL) != self._pool:
            raise FleetError(
                f"Lease/{self._name} exists and was not made by gpufleet; remove it, or rename the pool"
            )
        spec, process = lease["spec"], json.loads(names.annotation(lease, _PROCESS) or "{}")
        if (
            spec.get("holderIdentity") in (None, self._holder)
            or not spec.get("renewTime")
            or holder_is_dead(process)
        ):
            return False
        lasts = timedelta(seconds=spec.get("leaseDurationSeconds", 0))
        left = datetime.fromisoformat(spec["renewTime"]) + lasts - self._client.server_time
        if left > timedelta() and not (self._preempts and process.get("yields")):
            raise FleetError(
                f"pool {self._pool} is locked by {spec['holderIdentity']} since {process.get('since')}; "
                f"wait for that run, or {left.total_seconds():.0f} s if it is dead"
            )
        return left > timedelta()

    def _renew_until(self, released: threading.Event) -> None:
        while not released.wait(RENEW_SECONDS):
            # If the lock is lost meanwhile, the next write finds out.
            with contextlib.suppress(FleetError):
                lease = self.check()
                self._client.update(lease | {"spec": lease["spec"] | {"renewTime": self._now()}})

    def _now(self) -> str:
        return self._client.server_time.strftime("%Y-%m-%dT%H:%M:%S.%fZ")
