import pytest

from tests import standin
from tests.gates.conftest import contender

BRIEF = {"longPromptTokens": 1000}


def judged(examination, old, new, **settings):
    (result,) = examination({"answers": BRIEF | settings}).judge(contender(new), contender(old))
    return result


def failed(result):
    return [check.name for check in result.checks if check.verdict == "fail"]


def test_an_equal_revision_passes_every_check_through_noise_above_the_tolerance(examination, pair):
    for engine in pair:
        engine.fault(logprob_noise=0.3)
    result = judged(examination, *pair)
    assert (result.verdict, len(result.checks), result.notes) == ("pass", 6, ())


def test_a_fast_engine_that_talks_nonsense_fails_and_is_quoted(examination, pair):
    pair[1].fault(nonsense=True)
    result = judged(examination, *pair)
    assert {"surprise at a repeated passage", "replies gone astray"} <= set(failed(result))
    assert next(check for check in result.checks if "replies gone" in check.name).new.startswith(
        "13 of 13: ' t"
    )


def test_drift_that_changes_no_word_fails_unless_it_is_tolerated(examination, pair):
    pair[1].fault(logprob_drift=0.35)
    assert "drift in scoring the old replies" in failed(judged(examination, *pair))
    assert judged(examination, *pair, tolerance=0.3).verdict == "pass"


@pytest.mark.parametrize("has_baseline", [True, False])
def test_one_garbled_reply_in_five_above_20000_tokens_fails(examination, pair, has_baseline):
    pair[1].fault(garble_prompts_over=20000, fault_every=5)
    gates = examination({}, old_model="org/model" if has_baseline else None)
    (result,) = gates.judge(contender(pair[1]), contender(pair[0]))
    (name,) = failed(result)
    assert name.startswith("recalls from 3")


@pytest.mark.parametrize("has_baseline", [True, False])
def test_a_long_output_that_decays_late_fails(examination, pair, has_baseline):
    pair[1].fault(garble_outputs_after=220)
    gates = examination({"answers": BRIEF}, old_model="org/model" if has_baseline else None)
    assert "decay in a long output" in failed(*gates.judge(contender(pair[1]), contender(pair[0])))


@pytest.mark.parametrize(
    ("old_model", "why"), [(None, "no earlier revision"), ("org/other", "model changes")]
)
def test_with_no_baseline_it_says_so_and_still_refuses_random_weights(examination, pair, old_model, why):
    old, new = pair
    asked = old.stats()["requests"]
    new.fault(logprob_drift=1)
    (result,) = examination({"answers": BRIEF}, old_model).judge(contender(new), contender(old))
    assert (result.verdict, old.stats()["requests"]) == ("pass", asked)
    assert why in result.notes[0]
    new.fault(nonsense=True)
    assert failed(*examination({"answers": BRIEF}, old_model).judge(contender(new))) == [
        "surprise at a repeated passage"
    ]


def test_a_baseline_that_was_measured_ahead_need_not_be_there(examination, pair):
    gates = examination({"answers": BRIEF})
    gates.measure(contender(pair[0]))
    pair[0].fault(logprob_drift=0.5)
    assert gates.judge(contender(pair[0]))[0].verdict == "fail"


def test_a_revision_that_cures_nonsense_is_not_held_to_it(examination, pair):
    pair[0].fault(nonsense=True)
    result = judged(examination, *pair)
    assert (result.verdict, "talks nonsense" in result.notes[0]) == ("pass", True)


def test_the_users_prompts_must_be_answered(examination, pair):
    prompts = [{"prompt": "Capital?", "expect": "PARIS"}, {"prompt": "2+2=", "expect": "4", "chat": False}]
    assert failed(judged(examination, *pair, prompts=prompts)) == ["answer to '2+2='"]


def test_errors_fail_the_canary_and_excuse_the_baseline(examination, pair):
    pair[0].fault(stream_fault="http_500")
    assert "does not answer" in judged(examination, *pair).notes[0]
    result = judged(examination, *reversed(pair))
    assert (failed(result), "HTTP 500" in result.checks[0].new) == (["requests"], True)


def test_without_logprobs_words_are_compared_and_it_says_so(examination):
    with standin.serve("--max-logprobs", "0") as old, standin.serve("--max-logprobs", "0") as new:
        result = judged(examination, old, new)
        assert (result.verdict, "no log-probabilities" in result.notes[0]) == ("pass", True)
        new.fault(nonsense=True)
        assert judged(examination, old, new).verdict == "fail"


@pytest.mark.parametrize("context", ["128", "400"])
def test_a_shorter_context_is_no_fault(examination, pair, context):
    with standin.serve("--max-model-len", context) as new:
        assert judged(examination, pair[0], new).verdict == "pass"


def test_an_embedding_model_is_compared_by_its_vectors(examination, pair):
    with standin.serve("--runner", "pooling") as embedder:
        (check,) = judged(examination, embedder, embedder).checks
        assert (check.name, check.verdict) == ("cosine distance of embeddings", "pass")
        assert failed(judged(examination, pair[0], embedder)) == ["what it offers"]
