"""Finds a hung engine from beside it, so that it is restarted with no controller running."""

from __future__ import annotations

import re
import threading
import time
from collections.abc import Mapping

from ..probe import probe
from .spec import ReplicaSpec, local_url

HANG_VARIABLE = "GPUFLEET_HANG_SECONDS"
# Longer than the controller's, which has a budget and so should come first.
_DEFAULT_HANG_SECONDS = 300
PROBES_PER_HANG = 5


def hang_seconds(env: Mapping[str, str]) -> int:
    """How long an engine with these variables may be hung. Zero is for ever."""
    given = env.get(HANG_VARIABLE, "")
    return int(given) if re.fullmatch("[0-9]{1,6}", given) else _DEFAULT_HANG_SECONDS


class Watchdog:
    """Watches while it is entered. One sign of life clears all that went before."""

    def __init__(self, spec: ReplicaSpec, api_key: str | None) -> None:
        self.verdict: str | None = None
        self._spec, self._key = spec, api_key
        self._limit = hang_seconds(spec["env"])
        self._over = threading.Event()

    def __enter__(self) -> Watchdog:
        if self._limit:
            threading.Thread(target=self._watch, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._over.set()

    def _watch(self) -> None:
        period = pause = self._limit / PROBES_PER_HANG
        hung_since = None
        while not self._over.wait(pause):
            began = time.monotonic()
            if not probe(local_url(self._spec), None, self._key, period).is_surely_hung:
                hung_since, pause = None, period
                continue
            # With no pause, no progress can slip by between two probes.
            hung_since, pause = hung_since or began, 0
            if time.monotonic() - hung_since >= self._limit:
                self.verdict = f"made no token in {self._limit} s, and was killed"
                return
