"""95% confidence intervals for positive measurements, whose noise is in proportion to their size."""

import math
from collections.abc import Sequence
from statistics import fmean, variance
from typing import NamedTuple

# Student's t at 97.5%, by degrees of freedom. Those between two entries take the lower one's.
_T = {1: 12.71, 2: 4.3, 3: 3.18, 4: 2.78, 5: 2.57, 6: 2.45, 7: 2.36, 8: 2.31, 10: 2.23, 14: 2.14, 20: 2.09}


class Interval(NamedTuple):
    low: float
    middle: float
    high: float


def of_mean(values: Sequence[float]) -> Interval:
    """Of the geometric mean. It takes at least two values."""
    logs = [math.log(value) for value in values]
    return _around(fmean(logs), variance(logs) / len(logs), len(logs) - 1)


def of_ratio(new: Sequence[float], old: Sequence[float]) -> Interval:
    """Welch's interval, which allows one side to be noisier than the other."""
    sides = [[math.log(value) for value in side] for side in (new, old)]
    squares = [variance(side) / len(side) for side in sides]
    spread = sum(square**2 / (len(side) - 1) for square, side in zip(squares, sides, strict=True))
    return _around(
        fmean(sides[0]) - fmean(sides[1]), sum(squares), sum(squares) ** 2 / spread if spread else 1
    )


def _around(middle: float, squared_error: float, freedom: float) -> Interval:
    reach = _T[max((n for n in _T if n <= freedom), default=1)] * math.sqrt(squared_error)
    return Interval(math.exp(middle - reach), math.exp(middle), math.exp(middle + reach))
