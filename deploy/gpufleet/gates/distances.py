"""How far two replies are apart, in nats. Equal strings are no test: batching alone changes greedy text."""

import math
from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean

from gpufleet.gates.asking import Reply, Token

# Stands for two distributions that have no likely token in common.
NOTHING_IN_COMMON = 10.0
# Rounding moves the log-probabilities of rarer tokens much, and to no effect.
_LIKELY = -6.0
_WINDOW = 32


def mean(values: Iterable[float]) -> float:
    return fmean(list(values) or [0.0])


def decode_gaps(one: Reply, other: Reply) -> list[float]:
    """A gap for each token until the two replies part, since after that they continue different texts."""
    if not (one.tokens and other.tokens):
        return [0.0 if one.text.split()[:1] == other.text.split()[:1] else NOTHING_IN_COMMON]
    gaps = []
    for ours, theirs in zip(one.tokens, other.tokens, strict=False):
        gaps.append(_between(ours.top, theirs.top))
        if ours.name != theirs.name:
            break
    return gaps


def reply_distance(one: Reply, other: Reply) -> float:
    gaps = decode_gaps(one, other)
    return NOTHING_IN_COMMON if NOTHING_IN_COMMON in gaps else mean(gaps)


def score_gaps(one: Sequence[Token], other: Sequence[Token]) -> Iterator[float]:
    """For two readings of one text, for as long as they split it into the same tokens."""
    for ours, theirs in zip(one, other, strict=False):
        if ours.name != theirs.name:
            return
        yield min(abs(ours.logprob - theirs.logprob), NOTHING_IN_COMMON)


def worst_stretch(gaps: Sequence[float]) -> float:
    """Decay that sets in late would vanish in the mean of a long output."""
    return max(mean(gaps[start : start + _WINDOW]) for start in range(max(1, len(gaps) - _WINDOW + 1)))


def cosine_distance(one: Sequence[float], other: Sequence[float]) -> float:
    lengths = math.hypot(*one) * math.hypot(*other)
    if len(one) != len(other) or not lengths:
        return 1.0
    return 1 - sum(a * b for a, b in zip(one, other, strict=True)) / lengths


def _between(one: dict[str, float], other: dict[str, float]) -> float:
    if one.keys().isdisjoint(other):
        return NOTHING_IN_COMMON
    # A token that one side does not list is at most as likely as the last that it does.
    pairs = (
        (one.get(name, min(one.values())), other.get(name, min(other.values()))) for name in {*one, *other}
    )
    return mean(min(abs(a - b), NOTHING_IN_COMMON / 2) for a, b in pairs if max(a, b) > _LIKELY)
