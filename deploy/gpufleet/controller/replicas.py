"""A replica as the controller knows it, from its own probe and from its pool's last word."""

import time
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from gpufleet.controller.events import log
from gpufleet.health.watcher import Finding
from gpufleet.host.judgement import Health
from gpufleet.model.status import ReplicaStatus

LISTENING = ("ready", "hung")


class Key(NamedTuple):
    """An endpoint that gpufleet did not deploy has no pool or deployment, and its URL for a name."""

    pool: str
    deployment: str
    replica: str


class Replica(NamedTuple):
    key: Key
    health: Health
    since: float  # when it came into this state, on the monotonic clock
    finding: Finding | None = None
    status: ReplicaStatus | None = None

    @property
    def state(self) -> str:
        return self.health.state


def combined(status: ReplicaStatus, surveyed_at: float, finding: Finding | None) -> Health:
    """The probe is fresher, but only the pool knows why a port is closed."""
    told = Health(status.state, status.reason)
    if finding is None or status.state == "draining":
        return told
    found, pool_knows_better = finding.health, surveyed_at > finding.since
    if status.state == "ready" and found.state != "ready" and pool_knows_better:
        return Health("unknown", f"its pool finds it ready, but from here: {found.reason}")
    return found if found.state in LISTENING or status.state in (*LISTENING, "unknown") else told


def follow(
    before: Mapping[Key, Replica], now: Iterable[tuple[Key, Health, Finding | None, ReplicaStatus | None]]
) -> dict[Key, Replica]:
    """Carries each state's beginning over, and logs each change."""
    replicas, moment = {}, time.monotonic()
    for key, health, finding, status in now:
        old = before.get(key)
        since = old.since if old and old.state == health.state else moment
        replicas[key] = Replica(key, health, since, finding, status)
        if since == moment:
            is_well = health.state in ("ready", "starting", "draining")
            fields = {**key._asdict(), **health._asdict(), "was": old and old.state}
            log("replica-state", "info" if is_well else "warning", **fields)
    return replicas
