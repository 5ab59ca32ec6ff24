"""Repeats a load test on old and new until it is sure, or until the repeats are used up."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import geometric_mean

from gpufleet.gates import intervals
from gpufleet.model.gates import Check, Judgement, worst
from gpufleet.spec.rollout import Gates

# Two runs that happen to agree would give an interval that is far too narrow.
FEWEST_REPEATS = 3


@dataclass(frozen=True, kw_only=True)
class Run:
    """One run at one level of load."""

    level: str  # such as "at concurrency 8"
    speed: float  # in tokens a second
    latencies: Mapping[str, float] = field(default_factory=dict)  # by the name of an objective, in ms
    failure: str | None = None  # of a request
    doubt: str | None = None  # why the figures may not be the engine's


Measure = Callable[[], Sequence[Run]]  # one repeat: a run for each level


def measure_ahead(gates: Gates, measure: Measure) -> list[Run]:
    """Measures a baseline that will be gone, until its own noise takes up a third of the allowed loss."""
    runs: list[Run] = []
    for _ in range(gates.max_repeats):
        runs += measure()
        speeds = [[run.speed for run in _sound(each)] for each in _by_level(runs).values()]
        if all(len(each) >= FEWEST_REPEATS for each in speeds):
            reaches = (1 - found.low / found.middle for found in map(intervals.of_mean, speeds))
            if max(reaches) <= gates.max_regression_percent / 300:
                break
    return runs


def race(
    gates: Gates, slo: Mapping[str, float], new: Measure, old: Measure | Sequence[Run] | None
) -> list[Check]:
    """A live baseline takes turns with the canary, so that a drifting machine treats both alike."""
    old_runs = [] if callable(old) or old is None else list(old)
    new_runs: list[Run] = []
    for repeat in range(gates.max_repeats):
        turns = [(new_runs, new), *([(old_runs, old)] if callable(old) else [])]
        for runs, measure in turns[:: 1 if repeat % 2 else -1]:
            runs.extend(measure())
        checks = judge_runs(gates, slo, old_runs, new_runs)
        if worst(check.verdict for check in checks) != "inconclusive":
            break
    return checks


def judge_runs(gates: Gates, slo: Mapping[str, float], old: Sequence[Run], new: Sequence[Run]) -> list[Check]:
    before = _by_level(old)
    return [
        check
        for level, runs in _by_level(new).items()
        for check in _judge_level(gates, slo, level, before.get(level, []), runs)
    ]


def _judge_level(
    gates: Gates, slo: Mapping[str, float], level: str, old: list[Run], new: list[Run]
) -> Iterator[Check]:
    old_failure, new_failure = (
        next((run.failure for run in side if run.failure), None) for side in (old, new)
    )
    if old_failure or new_failure:
        # Where both fail, the test may be at fault.
        verdict: Judgement = "inconclusive" if old_failure else "fail"
        if new_failure:
            yield Check(
                name=f"requests {level}",
                verdict=verdict,
                old=old_failure,
                new=new_failure,
                limit="none fails",
            )
            return
        old = []  # the canary mends a baseline that has no speed to compare with
    if not old and not slo:
        yield Check(name=f"tokens/s {level}", verdict="pass", new=_speed(new))
    elif any(len(_sound(side)) < FEWEST_REPEATS for side in (old, new) if side):
        old_runs, new_runs = _count(old) if old else None, _count(new)
        limit = f"at least {FEWEST_REPEATS}"
        yield Check(
            name=f"sound runs {level}", verdict="inconclusive", old=old_runs, new=new_runs, limit=limit
        )
    else:
        if old:
            yield _regression(gates, level, _sound(old), _sound(new))
        yield from (_objective(name, limit, level, _sound(old), _sound(new)) for name, limit in slo.items())


def _regression(gates: Gates, level: str, old: list[Run], new: list[Run]) -> Check:
    ratio = intervals.of_ratio([run.speed for run in new], [run.speed for run in old])
    floor = 1 - gates.max_regression_percent / 100
    return Check(
        name=f"tokens/s {level}",
        verdict="pass" if ratio.low >= floor else "fail" if ratio.high < floor else "inconclusive",
        old=_speed(old),
        new=f"{_speed(new)}: {ratio.middle - 1:+.1%} ({ratio.low - 1:+.1%} to {ratio.high - 1:+.1%})",
        limit=f"-{gates.max_regression_percent:g}%",
    )


def _objective(name: str, limit: float, level: str, old: list[Run], new: list[Run]) -> Check:
    if not all(run.latencies.get(name) for run in new):
        return Check(name=f"{name} {level}", verdict="inconclusive", new="not measured", limit=f"{limit:g}")
    found = intervals.of_mean([run.latencies[name] for run in new])
    before = [value for run in old if (value := run.latencies.get(name))]
    return Check(
        name=f"{name} {level}",
        verdict="pass" if found.high <= limit else "fail" if found.low > limit else "inconclusive",
        old=f"{geometric_mean(before):.1f}" if before else None,
        new=f"{found.middle:.1f} ({found.low:.1f} to {found.high:.1f})",
        limit=f"{limit:g}",
    )


def _by_level(runs: Sequence[Run]) -> dict[str, list[Run]]:
    levels = defaultdict(list)
    for run in runs:
        levels[run.level].append(run)
    return levels


def _sound(runs: Sequence[Run]) -> list[Run]:
    return [run for run in runs if not run.doubt and not run.failure]


def _count(runs: Sequence[Run]) -> str:
    doubt = next((run.doubt for run in runs if run.doubt), None)
    return f"{len(_sound(runs))} of {len(runs)}" + (f": {doubt}" if doubt else "")


def _speed(runs: Sequence[Run]) -> str:
    speeds = [run.speed for run in runs if run.speed]
    return f"{geometric_mean(speeds):.1f} in {len(speeds)} run{'s' * (len(speeds) > 1)}" if speeds else "none"
