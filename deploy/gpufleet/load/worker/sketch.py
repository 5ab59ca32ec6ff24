"""A distribution of durations in bounded memory, which merges without loss."""

import math
import operator
from collections import Counter
from dataclasses import dataclass, field
from itertools import repeat

# Buckets are 0.05% wide, so a percentile is within 0.025% of the exact one (and a few nanoseconds).
_BUCKETS_PER_E = 2000
_UNIT = 1e-6


@dataclass
class Sketch:
    buckets: dict[int, int] = field(default_factory=dict)
    total: float = 0.0
    total_of_squares: float = 0.0

    def __post_init__(self) -> None:
        self._counts = self.buckets = Counter(self.buckets)

    def add(self, seconds: list[float]) -> None:
        logarithms = map(math.log1p, map(operator.truediv, seconds, repeat(_UNIT)))
        self._counts.update(map(math.floor, map(operator.mul, logarithms, repeat(float(_BUCKETS_PER_E)))))
        self.total += sum(seconds)
        self.total_of_squares += math.hypot(*seconds) ** 2

    def merge(self, other: "Sketch") -> None:
        self._counts.update(other.buckets)
        self.total += other.total
        self.total_of_squares += other.total_of_squares

    def counted_values(self) -> list[tuple[float, int]]:
        """Each bucket's middle and its count, in rising order."""
        ordered = sorted(self.buckets.items())
        return [(math.expm1((bucket + 0.5) / _BUCKETS_PER_E) * _UNIT, count) for bucket, count in ordered]
