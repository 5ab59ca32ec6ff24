"""This host's share of a pool's lock. It expires by this host's clock, so clocks need not agree."""

from __future__ import annotations

import time
from pathlib import Path

from .errors import HostError
from .files import Json, read_json, write_json
from .site import Site, remove_if_empty

LOCK_SECONDS = 180


def current_lock(site: Site) -> Json | None:
    lock = read_json(_path(site))
    if lock is None or lock["expires"] <= time.time():
        return None
    return {**lock, "secondsLeft": round(lock["expires"] - time.time())}


def acquire(site: Site, token: str, holder: Json, replacing: str | None, preempt: bool = False) -> None:
    with site.exclusively():
        lock = current_lock(site)
        if (
            lock
            and lock["token"] not in (token, replacing)
            and not (preempt and lock["holder"].get("yields"))
        ):
            raise HostError(describe(lock))
        _write(site, token, holder)


def renew(site: Site, token: str | None) -> None:
    """Every write starts here, so that a run which lost the lock changes nothing more."""
    with site.exclusively():
        lock = read_json(_path(site))
        if lock is None or lock["token"] != token:
            raise HostError("this run has lost the pool's lock; run it again")
        _write(site, lock["token"], lock["holder"])


def release(site: Site, token: str) -> None:
    with site.exclusively():
        lock = read_json(_path(site))
        if lock and lock["token"] == token:
            _path(site).unlink()
        remove_if_empty(site.pool_folder, site.pool_folder.parent, site.state)


def describe(lock: Json) -> str:
    holder = lock["holder"]
    return (
        f"the pool is locked by {holder['who']} (pid {holder['pid']}) since {holder['since']}; "
        f"wait for that run, or {lock['secondsLeft']} s if it is dead"
    )


def _path(site: Site) -> Path:
    return site.pool_folder / "lock.json"


def _write(site: Site, token: str, holder: Json) -> None:
    lock = {"version": 1, "token": token, "holder": holder, "expires": time.time() + LOCK_SECONDS}
    write_json(_path(site), lock)
