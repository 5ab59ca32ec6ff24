"""Reads from an engine's /metrics what it has to do and what it has done. Missing is never zero."""

from __future__ import annotations

import math
import re
from typing import NamedTuple

# Some releases write `vllm_` for `vllm:`.
_SAMPLE = re.compile(rb"vllm[:_]\w+(?:\{(.*)\})? +(\S+)")
_ENGINE = re.compile(rb'\bengine="([^"]*)"')
_STARTED = re.compile(rb"\nprocess_start_time_seconds (\S+)")
# Where a figure has several names, the first that is present counts.
_NAMES = {
    "running": (b"num_requests_running",),
    "waiting": (b"num_requests_waiting",),
    "generated": (b"generation_tokens_total",),
    "prompted": (b"prompt_tokens_total",),
    "kv_usage": (b"kv_cache_usage_perc", b"gpu_cache_usage_perc"),
    "awake": (b"engine_sleep_state",),
}


class Reading(NamedTuple):
    engines: dict[str, dict[str, float]]  # a data-parallel server has several
    started: float | None = None  # when its process began

    def values(self, figure: str) -> list[float]:
        return [figures[figure] for figures in self.engines.values() if figure in figures]

    def total(self, figure: str) -> float | None:
        values = self.values(figure)
        return sum(values) if values else None

    @property
    def kv_usage(self) -> float | None:
        return max(self.values("kv_usage"), default=None)

    @property
    def has_work(self) -> bool:
        return bool(self.total("running") or self.total("waiting"))

    @property
    def is_asleep(self) -> bool:
        return self.total("awake") == 0

    def advanced_since(self, before: Reading) -> set[str]:
        """The engines that have made progress."""
        return {
            name for name, now in self.engines.items() if _has_advanced(now, before.engines.get(name, {}))
        }

    def plus(self, **tokens: float) -> Reading:
        engines = {
            engine: {name: value + tokens.get(name, 0) for name, value in figures.items()}
            for engine, figures in self.engines.items()
        }
        return self._replace(engines=engines)

    def stalled_since(self, before: Reading) -> list[str]:
        """The engines of a data-parallel server that sit on requests. The others would cover for them."""
        if len(self.engines) < 2:
            return []
        return sorted(
            engine
            for engine in self.engines.keys() - self.advanced_since(before)
            if self.engines[engine].get("running") and before.engines.get(engine, {}).get("running")
        )

    def restarted_since(self, before: Reading) -> bool:
        if self.started and before.started:
            return abs(self.started - before.started) > 1
        now, then = self.total("prompted"), before.total("prompted")
        return now is not None and then is not None and now < then


def read_progress(exposition: bytes) -> Reading:
    """Searches for its few names, since parsing all of a page costs a hundred times as much."""
    page = b"\n" + exposition
    prefix = b"\nvllm:" if b"\nvllm:" in page else b"\nvllm_"
    engines: dict[str, dict[str, float]] = {}
    for figure, names in _NAMES.items():
        for labels, value in next(filter(None, (_samples(page, prefix + name) for name in names)), []):
            if figure != "awake" or b'sleep_state="awake"' in labels:
                engine = _ENGINE.search(labels)
                figures = engines.setdefault(engine[1].decode(errors="replace") if engine else "", {})
                figures[figure] = figures.get(figure, 0) + value
    started = _STARTED.search(page)
    return Reading(engines, _number(started[1]) if started else None)


def _has_advanced(now: dict[str, float], before: dict[str, float]) -> bool:
    change = {name: now[name] - before[name] for name in now.keys() & before.keys()}
    # A long prefill makes no token for a while, but it fills the KV cache.
    return change.get("generated", 0) > 0 or change.get("prompted", 0) > 0 or change.get("kv_usage", 0) != 0


def _samples(page: bytes, start: bytes) -> list[tuple[bytes, float]]:
    """The labels and values of one name."""
    found: list[tuple[bytes, float]] = []
    at = page.find(start)
    while at >= 0:
        after = at + len(start)
        sample = _SAMPLE.match(page, at + 1) if page[after : after + 1] in b"{ " else None
        if sample and (value := _number(sample[2])) is not None:
            found.append((sample[1] or b"", value))
        at = page.find(start, after)
    return found


def _number(text: bytes) -> float | None:
    try:
        value = float(text)
    except ValueError:
        return None
    return value if math.isfinite(value) else None
