"""Statistics as NumPy, and so vLLM, defines them: population deviation and interpolated percentiles."""

import bisect
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate

from gpufleet.load.worker.sketch import Sketch


@dataclass(frozen=True)
class Distribution:
    """Durations in seconds. Every statistic of an empty one is 0, as in vLLM's results."""

    values: Sequence[float]  # rising
    counts_up_to: Sequence[int]  # how many samples are at or below each value
    total: float
    total_of_squares: float

    @classmethod
    def of_samples(cls, samples: Iterable[float]) -> "Distribution":
        values = sorted(samples)
        return cls(values, range(1, len(values) + 1), math.fsum(values), math.fsum(x * x for x in values))

    @classmethod
    def of_sketch(cls, sketch: Sketch) -> "Distribution":
        counted = sketch.counted_values()
        counts = list(accumulate(count for _, count in counted))
        return cls([value for value, _ in counted], counts, sketch.total, sketch.total_of_squares)

    @property
    def count(self) -> int:
        return self.counts_up_to[-1] if self.values else 0

    @property
    def mean(self) -> float:
        return self.total / self.count if self.values else 0.0

    @property
    def deviation(self) -> float:
        return math.sqrt(max(0.0, self.total_of_squares / self.count - self.mean**2)) if self.values else 0.0

    def count_up_to(self, bound: float) -> int:
        """What a Prometheus bucket with this bound holds."""
        index = bisect.bisect(self.values, bound)
        return self.counts_up_to[index - 1] if index else 0

    def percentile(self, percent: float) -> float:
        if not self.values:
            return 0.0
        rank = (self.count - 1) * percent / 100
        low, high = (self.values[bisect.bisect(self.counts_up_to, n)] for n in (int(rank), math.ceil(rank)))
        return low + (high - low) * (rank - int(rank))
