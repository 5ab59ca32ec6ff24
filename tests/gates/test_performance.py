import random
from collections import Counter

import pytest

from gpufleet.gates import intervals
from gpufleet.gates.performance import Run, measure_ahead, race
from gpufleet.model.gates import worst
from gpufleet.spec.rollout import Gates
from tests.gates.conftest import contender

LOAD = {"inputLen": 8, "outputLen": 8, "concurrency": 4, "numPrompts": 4}
SPEED_ONLY = {"answers": False, "loadTest": "load", "maxRegressionPercent": 50}


def engine(speed, noise=0.0, dice=None, ttft=100, **fields):
    dice = dice or random.Random(speed)

    def measure():
        scale = dice.gauss(1, noise)
        return [
            Run(
                level="at concurrency 8", speed=speed * scale, latencies={"ttftP99Ms": ttft / scale}, **fields
            )
        ]

    return measure


def verdict(new, old, slo=None, **gates):
    return worst(check.verdict for check in race(Gates(**gates), slo or {}, new, old))


@pytest.mark.parametrize("ahead", [False, True], ids=["side by side", "measured ahead"])
def test_with_3_percent_noise_equal_revisions_pass_and_those_20_percent_slower_fail(ahead):
    def verdicts(speed):
        found = Counter()
        for seed in range(100):
            dice = random.Random(seed)
            old = engine(1000, 0.03, dice)
            found[verdict(engine(speed, 0.03, dice), measure_ahead(Gates(), old) if ahead else old)] += 1
        return found

    assert verdicts(1000)["pass"] >= 98
    assert verdicts(800)["fail"] >= 98


def test_a_fall_from_2600_to_1600_fails_with_both_figures():
    (check,) = race(Gates(), {}, engine(1600), engine(2600))
    assert (check.verdict, check.old, check.limit) == ("fail", "2600.0 in 3 runs", "-10%")
    assert check.new.startswith("1600.0 in 3 runs: -38.5%")


def test_too_few_runs_or_too_much_noise_decide_nothing():
    assert verdict(engine(1600), engine(2600), max_repeats=2) == "inconclusive"
    assert verdict(engine(900, 0.15), engine(1000, 0.15)) == "inconclusive"


def test_client_bound_runs_are_inconclusive_however_slow():
    (check,) = race(Gates(), {}, engine(100, doubt="client-bound"), engine(1000))
    assert (check.verdict, check.new) == ("inconclusive", "0 of 8: client-bound")


@pytest.mark.parametrize(("ttft", "expected"), [(100, "pass"), (200, "inconclusive"), (300, "fail")])
def test_the_slo_holds_with_or_without_a_baseline(ttft, expected):
    for old in (engine(1000), None):
        assert verdict(engine(1000, 0.03, ttft=ttft), old, {"ttftP99Ms": 200}) == expected


def test_failed_requests_fail_the_canary_unless_the_baseline_has_them_too():
    broken = engine(1000, failure="HTTP 500")
    assert [verdict(broken, engine(1000)), verdict(broken, broken), verdict(engine(1000), broken)] == [
        "fail",
        "inconclusive",
        "pass",
    ]


def test_the_interval_holds_the_true_ratio_19_times_in_20():
    dice = random.Random(1)

    def draws(mean, noise, count):
        return [mean * dice.lognormvariate(0, noise) for _ in range(count)]

    found = [intervals.of_ratio(draws(80, 0.1, 4), draws(100, 0.03, 6)) for _ in range(1000)]
    assert 930 <= sum(each.low <= 0.8 <= each.high for each in found) <= 985


def test_real_load_tells_a_slow_engine_and_throttling_voids_the_verdict(examination, pair):
    old, new = pair
    old.fault(itl_ms=2)
    new.fault(itl_ms=40)
    (result,) = examination(SPEED_ONLY, load_test=LOAD).judge(contender(new), contender(old, in_traffic=True))
    assert (result.verdict, "open to users" in result.notes[0]) == ("fail", True)
    hot = contender(old, throttling=lambda: "0000:05:00.0: thermal")
    (result,) = examination(SPEED_ONLY, None, LOAD).judge(hot)
    assert (result.verdict, result.checks[0].new) == ("inconclusive", "0000:05:00.0: thermal")
