"""Chooses one of several controllers by a Lease. No two clocks are ever compared."""

import contextlib
import math
import secrets
import threading
import time
from collections.abc import Callable
from datetime import UTC, datetime
from http import HTTPStatus

from gpufleet.host.files import Json
from gpufleet.model.errors import FleetError
from gpufleet.targets.cluster.client import KINDS, Client, ignoring

LEASE_SECONDS = 15
# The leader stops this long after its last renewal began, well before another may take over.
LEAD_SECONDS = 10
_RESIGN_SECONDS = 3


class Election:
    def __init__(
        self, client: Client, lease: str, who: str, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._client, self._name, self._clock = client, lease, clock
        self._identity = f"{who}/{secrets.token_hex(3)}"
        self._leads_until = -math.inf
        self._seen: tuple[Json, float] = ({}, 0)  # the Lease's spec, and when it was first seen so
        self._has_resigned = False
        self._lock = threading.Lock()

    @property
    def leads(self) -> bool:
        return not self._has_resigned and self._clock() < self._leads_until

    def campaign(self) -> None:
        """Takes or renews the Lease if it may. Call it every few seconds."""
        with self._lock:
            began = self._clock()
            lease = self._client.get("Lease", self._name)
            if self._has_resigned or self._is_anothers((lease or {}).get("spec", {})):
                self._leads_until = -math.inf
                return
            with ignoring(HTTPStatus.CONFLICT):  # another copy was faster
                self._seen = self._write(lease)["spec"], self._clock()
                self._leads_until = began + LEAD_SECONDS

    def resign(self) -> None:
        """Lets another copy take over at once. If that fails or takes long, the Lease simply expires."""
        self._has_resigned = True
        thread = threading.Thread(target=self._release, daemon=True)
        thread.start()
        thread.join(_RESIGN_SECONDS)

    def _is_anothers(self, spec: Json) -> bool:
        # A holder whose Lease was deleted goes on believing that it leads, so it is waited out too.
        if spec and spec != self._seen[0]:
            self._seen = spec, self._clock()
        held, since = self._seen
        has_expired = self._clock() > since + held.get("leaseDurationSeconds", LEASE_SECONDS)
        return held.get("holderIdentity") not in (None, "", self._identity) and not has_expired

    def _write(self, lease: Json | None) -> Json:
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        old = (lease or {}).get("spec", {})
        spec = {
            "holderIdentity": self._identity,
            "leaseDurationSeconds": LEASE_SECONDS,
            "acquireTime": old.get("acquireTime") if old.get("holderIdentity") == self._identity else now,
            "renewTime": now,
        }
        if lease:
            return self._client.update(lease | {"spec": spec})
        head = {"apiVersion": KINDS["Lease"].api_version, "kind": "Lease", "metadata": {"name": self._name}}
        return self._client.create(head | {"spec": spec})

    def _release(self) -> None:
        with self._lock, contextlib.suppress(FleetError):
            lease = self._client.get("Lease", self._name)
            if lease and lease["spec"].get("holderIdentity") == self._identity:
                self._client.update(lease | {"spec": lease["spec"] | {"holderIdentity": ""}})
