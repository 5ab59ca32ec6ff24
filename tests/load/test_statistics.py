"""Percentiles, schedules and server counters, without a server."""

import math
import statistics
from itertools import pairwise
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpufleet.load.counters import ServerStats, parse
from gpufleet.load.distribution import Distribution
from gpufleet.load.worker.gather import gather_seconds
from gpufleet.load.worker.schedule import schedule, slots
from gpufleet.load.worker.sketch import Sketch

seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)
durations = st.lists(st.floats(0, 100), min_size=2, max_size=60)


def task(**fields):
    usual = {"rate": None, "burstiness": 1.0, "count": 100, "concurrency": None, "worker": 0, "workers": 1}
    return SimpleNamespace(**{**usual, "seed": 1, **fields})


@seeded
@given(durations, st.integers(1, 99))
def test_percentiles_interpolate_as_numpy_does(samples, rank):
    found = Distribution.of_samples(samples)
    expected = statistics.quantiles(samples, n=100, method="inclusive")[rank - 1]
    assert found.percentile(rank) == pytest.approx(expected)
    assert found.deviation == pytest.approx(statistics.pstdev(samples), abs=1e-5)


@seeded
@given(durations, durations, st.floats(0, 100))
def test_merged_sketches_give_the_percentiles_of_all_samples(first, second, rank):
    merged, other = Sketch(), Sketch()
    merged.add(first)
    other.add(second)
    merged.merge(other)
    found, exact = Distribution.of_sketch(merged), Distribution.of_samples(first + second)
    assert found.percentile(rank) == pytest.approx(exact.percentile(rank), rel=2.6e-4, abs=1e-8)
    assert (found.count, found.mean) == (exact.count, pytest.approx(exact.mean))


@seeded
@given(st.integers(1, 5), st.none() | st.integers(5, 20), st.none() | st.floats(0.1, 100))
def test_workers_together_send_what_one_would(workers, concurrency, rate):
    shares = [task(worker=n, workers=workers, concurrency=concurrency, rate=rate) for n in range(workers)]
    assert sorted(due for share in shares for due in schedule(share)) == list(schedule(task(rate=rate)))
    if concurrency:
        assert [slot for share in shares for slot in slots(share)] == list(range(concurrency))


@pytest.mark.parametrize(("burstiness", "variation"), [(1.0, 1.0), (0.25, 2.0), (None, 0.0)])
def test_arrivals_have_the_rate_and_the_burstiness(burstiness, variation):
    times = [time for _, time in schedule(task(rate=50, count=5000, burstiness=burstiness))]
    gaps = [later - earlier for earlier, later in pairwise(times)]
    assert times[-1] == pytest.approx(100)
    assert statistics.pstdev(gaps) * 50 == pytest.approx(variation, rel=0.1, abs=1e-6)


@pytest.mark.parametrize(
    ("streams", "gap", "age", "expected"),
    [(256, 0.1, 9, 0.01), (256, 0.004, 9, 0.002), (256, 0.1, 0.2, 0.002), (256, 0, 9, 0), (4, 0.1, 9, 0)],
)
def test_tokens_gather_for_less_than_would_blur_them(streams, gap, age, expected):
    stream = SimpleNamespace(timed=True, start=0.0, stamps=[0.0, gap])
    assert gather_seconds([stream] * streams, age) == pytest.approx(expected)


def cache(queries, hits, prefix=""):
    return parse(
        f'vllm:{prefix}prefix_cache_queries_total{{engine="0"}} {queries}\n'
        f'vllm:{prefix}prefix_cache_hits_total{{engine="0"}} {hits}\n'
    )


def test_young_streams_gather_fully_where_requests_are_known_to_be_long():
    streams = [SimpleNamespace(timed=True, start=0.0, stamps=[0.1, 0.14])] * 64
    assert [gather_seconds(streams, 0.2, lately) for lately in (0.0, 4.0)] == pytest.approx([0.002, 0.01])


def test_a_histogram_bucket_holds_the_samples_up_to_and_at_its_bound():
    latency = Distribution.of_samples([0.3, 0.1, 0.2, 0.2])
    assert [latency.count_up_to(bound) for bound in (0.05, 0.2, 0.25, 9)] == [0, 3, 3, 4]


def test_the_hit_ratio_is_over_all_servers_under_old_and_new_names():
    stats = ServerStats.between(
        [cache(10, 10), cache(0, 0, "gpu_")], [cache(110, 10), cache(300, 100, "gpu_")]
    )
    assert stats.prefix_cache_hit_ratio == 0.25


@pytest.mark.parametrize("after", [{}, cache(5, 0), cache(math.nan, 0)], ids=["silent", "restarted", "nan"])
def test_a_counter_that_cannot_be_trusted_is_unknown_and_not_zero(after):
    stats = ServerStats.between([cache(0, 0), cache(50, 0)], [cache(10, 0), after])
    assert (stats.prefix_cache_hit_ratio, stats.preemptions) == (None, None)


def test_acceptance_is_given_for_each_drafted_position():
    def counters(scale):
        values = {"drafts_total": 10, "draft_tokens_total": 20, "accepted_tokens_total": 12}
        values |= {f'accepted_tokens_per_pos_total{{position="{n}"}}': x for n, x in enumerate([8, 4])}
        return parse("\n".join(f"vllm:spec_decode_num_{name} {x * scale}" for name, x in values.items()))

    found = ServerStats.between([counters(1)], [counters(2)]).speculation()
    assert found["spec_decode_acceptance_rate"] == 60
    assert found["spec_decode_acceptance_length"] == 2.2
    assert found["spec_decode_per_position_acceptance_rates"] == [0.8, 0.4]
