"""The judgement against scripted engines, on a clock that takes no time."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client import CollectorRegistry, Gauge, generate_latest

from gpufleet.host.judgement import SILENCE, Call, Judge, Reply
from gpufleet.host.progress import read_progress

CAPTURED = Path(__file__).parents[3] / "shared/data/vllm"
ANSWERS = Reply(200, b'{"choices": []}')


def page(engine=0, prefix="vllm:", **figures):
    return "".join(f'{prefix}{name}{{engine="{engine}",model_name="m"}} {x}\n' for name, x in figures.items())


def figures(running=0, waiting=0, tokens=0, **more):
    return page(
        num_requests_running=running, num_requests_waiting=waiting, generation_tokens_total=tokens, **more
    )


class Scripted:
    """`metrics` gives the page for a moment in time. Each call takes `delay`."""

    def __init__(self, metrics, completion=Reply(SILENCE), delay=0.01, key=None, **routes):  # noqa: B008
        self.now, self.calls, self.metrics, self.delay = 0.0, [], metrics, delay
        self.routes = {
            "models": Reply(200, json.dumps({"data": [{"id": "m"}]}).encode()),
            "completions": completion,
            "embeddings": Reply(404),
            **routes,
        }
        self.judge = Judge("m", key, lambda: self.now)

    def examine(self, timeout=30):
        self.calls, began = [], self.now
        steps, reply = self.judge.examine(timeout), None
        try:
            while True:
                reply = self._answer(steps.send(reply))
        except StopIteration as end:
            health = end.value
        assert self.now - began <= timeout + 1e-9
        self.now += 15
        return health

    def _answer(self, step):
        if not isinstance(step, Call):
            self.now += step
            return None
        self.calls.append(name := step.path.rpartition("/")[2])
        reply = self.routes.get(name) or Reply(200, self.metrics(self.now + self.delay).encode())
        if reply.status == SILENCE or self.delay > step.seconds:
            self.now += step.seconds
            return Reply(SILENCE)
        self.now += self.delay
        return reply


def test_queued_work_with_flat_counters_is_a_hang():
    health = Scripted(lambda now: figures(waiting=3, tokens=70)).examine()
    assert (*health, health.is_surely_hung) == ("hung", "made no token in 30 s", True)


def test_a_busy_engine_that_answers_slowly_is_ready_and_is_sent_nothing():
    engine = Scripted(lambda now: figures(running=256, waiting=900, tokens=now), delay=5)
    assert engine.examine().state == "ready"
    assert "completions" not in engine.calls
    assert (engine.examine().state, engine.calls) == ("ready", ["metrics"])


@pytest.mark.parametrize("name", ["kv_cache_usage_perc", "gpu_cache_usage_perc"])
def test_a_long_prefill_is_not_a_hang_under_either_name(name):
    engine = Scripted(lambda now: figures(running=1, **{name: now // 20 / 100}))
    assert [engine.examine().state for _ in range(5)] == ["ready"] * 5


def test_an_idle_engine_is_asked_for_a_token_unless_others_have_had_some():
    made = [0]
    engine = Scripted(lambda now: figures(tokens=made[0]), ANSWERS)
    assert engine.examine().reason == "generated a token"
    made[0] += 1  # ours
    assert (engine.examine().reason, engine.calls) == ("generated a token", ["metrics", "completions"])
    made[0] += 40
    assert (engine.examine().state, engine.calls) == ("ready", ["metrics"])


def test_one_frozen_data_parallel_engine_is_not_covered_for_by_the_others():
    engine = Scripted(lambda now: figures(4, tokens=now) + figures(2, tokens=9, engine=1), ANSWERS)
    assert [engine.examine() for _ in range(2)] == [
        ("hung", "data-parallel engine 1 made no token in 30 s")
    ] * 2


def test_an_engine_without_metrics_is_never_surely_hung():
    health = Scripted(lambda now: "").examine()
    assert (health.state, health.is_surely_hung) == ("hung", False)


def test_a_sleeping_engine_is_sent_no_request():
    engine = Scripted(lambda now: figures() + 'vllm:engine_sleep_state{engine="0",sleep_state="awake"} 0.0\n')
    assert (engine.examine().state, engine.calls) == ("unknown", ["metrics", "models"])


@pytest.mark.parametrize(
    ("routes", "state", "reason"),
    [
        ({"models": Reply(503)}, "starting", "503"),
        ({"models": Reply(502)}, "down", "proxy"),
        ({"models": Reply(200, b"<html>")}, "failed", "no list of models"),
        ({"models": Reply(200, b'{"data": []}')}, "failed", "it serves nothing, not m"),
        ({"completions": Reply(500, b"bad key hunter2")}, "failed", "HTTP 500: bad key [secret]"),
        ({"completions": Reply(429)}, "ready", "turning requests away"),
        ({"completions": Reply(200, b"does not support it"), "embeddings": Reply(200)}, "ready", "embedded"),
        ({"completions": Reply(404)}, "ready", "neither"),
    ],
)
def test_other_answers_are_told_apart(routes, state, reason):
    health = Scripted(lambda now: figures(), key="hunter2", **routes).examine()
    assert health.state == state
    assert reason in health.reason


def test_a_restart_is_counted_and_the_model_checked_again():
    engine = Scripted(lambda now: figures(prompt_tokens_total=500 if now < 10 else 3), ANSWERS)
    engine.examine()
    engine.routes["models"] = Reply(200, b'{"data": [{"id": "other"}]}')
    assert (engine.examine().reason, engine.judge.restarts) == ("it serves other, not m", 1)


@pytest.mark.parametrize(
    ("text", "usage"),
    [
        (page(gpu_cache_usage_perc=0.25), 0.25),
        (page(kv_cache_usage_perc=0.25, gpu_cache_usage_perc=0.25), 0.25),
        (page(prefix="vllm_", kv_cache_usage_perc=0.25), 0.25),
        (page(kv_cache_usage_perc="NaN", num_requests_running=0), None),
        (page(kv_cache_usage_perc_by_reason=1), None),
    ],
)
def test_old_and_new_names_give_one_figure_and_none_is_unknown(text, usage):
    assert read_progress(text.encode()).total("kv_usage") == usage


@given(st.text('a é"\\\n{}=,#1', max_size=30), st.lists(st.integers(0, 999), min_size=1, max_size=4))
def test_figures_are_read_whatever_the_model_is_called(model, counts):
    registry = CollectorRegistry()
    gauge = Gauge("vllm:num_requests_running", "Running.", ["engine", "model_name"], registry=registry)
    for engine, count in enumerate(counts):
        gauge.labels(engine, model).set(count)
    assert read_progress(generate_latest(registry)).values("running") == counts


@pytest.mark.skipif(not CAPTURED.exists(), reason="the captured pages are in ../shared")
@pytest.mark.parametrize("name", ["metrics.txt", "0.11.0/metrics.txt"])
def test_real_pages_are_read(name):
    reading = read_progress((CAPTURED / name).read_bytes())
    assert (reading.total("waiting"), reading.kv_usage is None, reading.is_asleep) == (0, False, False)
    assert min(reading.total("generated"), reading.total("prompted"), reading.started) > 20
