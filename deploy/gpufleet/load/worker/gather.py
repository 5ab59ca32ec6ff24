"""How long tokens may gather in the kernel between turns of the loop.

Waking costs more than reading, and the kernel's stamps say when each token came however late it is read.
"""

from collections.abc import Collection
from itertools import islice

from .stream import Stream

_MAX_GATHER_SECONDS = 0.01
_MIN_STREAMS = 32  # with fewer there is little to save
_SHARE_OF_GAP = 0.5  # two tokens in one read would share a stamp
_SHARE_OF_REQUEST = 0.01  # a slot stays empty until the end of its reply is read


def gather_seconds(streams: Collection[Stream], now: float, shortest_lately: float = 0.0) -> float:
    """`shortest_lately` is the E2EL of the shortest request that has ended of late."""
    if len(streams) < _MIN_STREAMS:
        return 0.0
    timed = list(islice((one for one in streams if one.timed and len(one.stamps) > 1), 32))
    if not timed:
        return 0.0
    gaps = sorted(one.stamps[-1] - one.stamps[-2] for one in timed)
    short_gap, age = gaps[len(gaps) // 10], max(now - timed[0].start, shortest_lately)
    return max(0.0, min(short_gap * _SHARE_OF_GAP, age * _SHARE_OF_REQUEST, _MAX_GATHER_SECONDS))
