"""Follows the documents on disk, and keeps the last good ones in force."""

import contextlib
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from gpufleet.controller.events import describe, log
from gpufleet.model.status import Endpoint, PoolStatus
from gpufleet.plan.goal import Goal
from gpufleet.spec.loadtest import LoadTest
from gpufleet.spec.sources import files_of


@dataclass(frozen=True)
class Contents:
    goals: Sequence[Goal] = ()
    load_tests: dict[str, LoadTest] = field(default_factory=dict)
    endpoints: Sequence[Endpoint] = ()


@dataclass(frozen=True)
class Desired:
    """What is wanted of one pool."""

    goal: Goal
    monitors: dict[str, LoadTest]  # by deployment
    vanished: frozenset[str] = frozenset()  # deployments that no document names any more


class Documents:
    def __init__(self, paths: Sequence[str], read: Callable[[], Contents]) -> None:
        """Raises InputError: at the start there is nothing good to fall back on."""
        self.pools: dict[str, Desired] = {}
        self.is_valid = True
        self._paths, self._read = paths, read
        self._lock = threading.Lock()
        self._last_seen = self._last_read = self._stamp()
        self._adopt(read())

    def look(self) -> None:
        """Files must stand still between two looks, so that half a checkout is not applied."""
        before, self._last_seen = self._last_seen, self._stamp()
        if self._last_seen != before or before == self._last_read:
            return
        try:
            contents = self._read()
        except Exception as error:
            log("documents-refused", "error", message=describe(error))
            self.is_valid, self._last_read = False, before
            return
        if self._stamp() == before:
            self._adopt(contents)
            self.is_valid, self._last_read = True, before

    def forget_removed(self, pool: str, status: PoolStatus) -> bool:
        """Lets go of the vanished deployments that somebody has removed from the pool. Says if any were."""
        if status.unreachable and not status.record.number:
            return False
        with self._lock:
            desired = self.pools.get(pool)
            absent = {each.name for each in status.deployments if not (each.revision or each.replicas)}
            if desired is None or not (gone := desired.vanished & absent):
                return False
            kept = tuple(each for each in desired.goal.deployments if each.name not in gone)
            goal = replace(desired.goal, deployments=kept, declared=desired.goal.declared - gone)
            self.pools = self._in_force(
                self.pools | {pool: Desired(goal, desired.monitors, desired.vanished - gone)}
            )
        log("deployments-forgotten", pool=pool, deployments=sorted(gone))
        return True

    def _adopt(self, contents: Contents) -> None:
        with self._lock:
            written = {goal.pool.name: _desired(goal, contents) for goal in contents.goals}
            self._written_pools = set(written)
            kept = {name: _with_vanished(old, written.get(name)) for name, old in self.pools.items()}
            self.pools, self.endpoints = self._in_force(written | kept), contents.endpoints
        log("documents-read", pools=sorted(written), endpoints=len(contents.endpoints))
        for name, desired in kept.items():
            if desired.vanished:
                advice = "they stay in force until `apply --prune` or `destroy` removes them"
                log(
                    "documents-vanished",
                    "warning",
                    pool=name,
                    deployments=sorted(desired.vanished),
                    message=advice,
                )

    def _in_force(self, pools: dict[str, Desired]) -> dict[str, Desired]:
        return {name: each for name, each in pools.items() if name in self._written_pools or each.vanished}

    def _stamp(self) -> list[object]:
        """Links are followed, so a ConfigMap's swap shows as new inodes."""
        stamp: list[object] = []
        for path in self._paths:
            with contextlib.suppress(OSError):
                for file in files_of(Path(path)):
                    found = file.stat() if file.exists() else None
                    stamp.append((file, found and (found.st_ino, found.st_size, found.st_ctime_ns)))
        return stamp


def _desired(goal: Goal, contents: Contents) -> Desired:
    monitors = {each.name: each.deployment.monitor for each in goal.deployments}
    return Desired(
        goal, {name: contents.load_tests[each.load_test] for name, each in monitors.items() if each}
    )


def _with_vanished(old: Desired, new: Desired | None) -> Desired:
    new = new or Desired(replace(old.goal, deployments=()), {})
    written = {each.name for each in new.goal.deployments}
    lost = {each.name: each for each in old.goal.deployments if each.name not in written}
    goal = replace(
        new.goal, deployments=(*new.goal.deployments, *lost.values()), declared=new.goal.declared.union(lost)
    )
    monitors = {name: test for name, test in old.monitors.items() if name in lost}
    return Desired(goal, new.monitors | monitors, frozenset(lost))
