"""Judges a canary's transcript. Each limit grows with the old revision's noise against itself."""

from collections.abc import Iterator, Sequence

from gpufleet.gates import prompts
from gpufleet.gates.asking import Reply, Token
from gpufleet.gates.distances import (
    cosine_distance,
    decode_gaps,
    mean,
    reply_distance,
    score_gaps,
    worst_stretch,
)
from gpufleet.gates.transcript import Transcript
from gpufleet.model.gates import Check
from gpufleet.spec.rollout import AnswersGate

# In nats for each token. Working models stay under 1, and random weights give the vocabulary's log, over 10.
_COPYING_LIMIT = 5.0
# In tolerances: where a single reply, or an engine with nothing to compare it to, is plainly broken.
_GROSS = 10
_QUOTED = 40


def judge_answers(gate: AnswersGate, old: Transcript | None, new: Transcript) -> list[Check]:
    checks = list(_questions(gate, old, new))
    if old and (bool(old.alone), bool(old.embeddings)) != (bool(new.alone), bool(new.embeddings)):
        return [Check(name="what it offers", verdict="fail", old=_offer(old), new=_offer(new)), *checks]
    if old and new.embeddings:
        distance = max(map(cosine_distance, old.embeddings, new.embeddings))
        return [_at_most("cosine distance of embeddings", None, distance, gate.tolerance / 10), *checks]
    if not new.alone:
        return checks
    gross = _GROSS * gate.tolerance
    return [
        *_copying(old, new),
        *(_against_old(gate.tolerance, old, new) if old else ()),
        *_long_output(gate.tolerance, old, new),
        *_strays(gross, old, new),
        *checks,
    ]


def remarks(new: Transcript) -> Iterator[str]:
    if not new.alone and not new.embeddings:
        yield "the engine offers neither completions nor embeddings, so its answers were not checked"
    elif new.alone and not _has_logprobs(new):
        yield "the engine gives no log-probabilities, so only the first word of each reply was compared"
    elif new.alone and not any(new.scores.values()):
        yield "the engine scores no prompts, so replies were compared only as far as they agree"


def is_cure(old: Transcript, new: Transcript) -> bool:
    """Whether the old revision talks nonsense and the new one does not, so that they ought to differ."""
    before, after = _surprise(old), _surprise(new)
    return before is not None and after is not None and before > _COPYING_LIMIT > 2 * after


def _surprise(found: Transcript | None) -> float | None:
    tokens = found.scores.get(2 * prompts.PASSAGE) if found else None
    return -mean(token.logprob for token in tokens[len(tokens) // 2 + 2 :]) if tokens else None


def _copying(old: Transcript | None, new: Transcript) -> Iterator[Check]:
    before, after = _surprise(old), _surprise(new)
    if after is not None:
        limit = max(_COPYING_LIMIT, (before or 0) + 1)
        yield _at_most("surprise at a repeated passage", before, after, limit)


def _against_old(tolerance: float, old: Transcript, new: Transcript) -> Iterator[Check]:
    starts = old.continuations()

    def forced(other: dict[str, list[Token]]) -> list[float]:
        pairs = ((old.scores.get(text, [])[n:], other.get(text, [])[n:]) for text, n in starts.items())
        return [gap for pair in pairs for gap in score_gaps(*pair)]

    if gaps := forced(new.scores):
        noise = mean(forced(old.rescored))
        yield _at_most("drift in scoring the old replies", noise, mean(gaps), tolerance + 2 * noise)
    if _has_logprobs(old) and _has_logprobs(new):
        noise = mean(gap for pair in _pairs(old, old) for gap in decode_gaps(*pair))
        drift = mean(gap for pair in _pairs(old, new) for gap in decode_gaps(*pair))
        yield _at_most("drift in generating", noise, drift, 2 * (tolerance + noise))


def _long_output(tolerance: float, old: Transcript | None, new: Transcript) -> Iterator[Check]:
    """Decoding must agree with a fresh reading of the same text, wherever the text has gone."""

    def decay(found: Transcript | None) -> float | None:
        if not found or not (reply := found.long_output):
            return None
        reread = found.scores.get(prompts.LONG_OUTPUT.prompt + reply.text, [])[reply.prompt_tokens :]
        gaps = list(score_gaps(reply.tokens, reread))
        return worst_stretch(gaps) if gaps else None

    before, after = decay(old), decay(new)
    if after is not None:
        limit = _GROSS * tolerance if before is None else 3 * (tolerance + before)
        yield _at_most("decay in a long output", before, after, limit)


def _strays(gross: float, old: Transcript | None, new: Transcript) -> Iterator[Check]:
    """A fault that hits one reply in many hides in a mean."""
    pairs = _pairs(old or new, new)
    if old and old.long_output and new.long_output:
        pairs.append((old.long_output, new.long_output))
    # Without log-probabilities, a near tie on a first word cannot be told from a fault.
    spared = 0 if _has_logprobs(new) and _has_logprobs(old or new) else len(pairs) // 3
    yield _count_strays("replies gone astray", gross, _pairs(old, old) if old else [], pairs, spared)
    if new.recall:
        asked_alike = old if old and old.recall == new.recall else None
        reference = (asked_alike or new).alone[new.recall]
        name = f"recalls from {reference.prompt_tokens} tokens gone astray"
        own = [(reference, each) for each in asked_alike.recalled] if asked_alike else []
        replies = [new.alone[new.recall], *new.recalled]
        yield _count_strays(name, gross, own, [(reference, each) for each in replies], 0)


def _count_strays(
    name: str,
    gross: float,
    own: Sequence[tuple[Reply, Reply]],
    pairs: Sequence[tuple[Reply, Reply]],
    spared: int,
) -> Check:
    before = [pair for pair in own if reply_distance(*pair) > gross]
    after = [pair for pair in pairs if reply_distance(*pair) > gross]
    allowed = spared + 2 * len(before)
    old, new = f"{len(before)} of {len(own)}" if own else None, f"{len(after)} of {len(pairs)}"
    if len(after) <= allowed:
        return Check(name=name, verdict="pass", old=old, new=new, limit=str(allowed))
    expected, found = (_quote(text) for text in _where_they_part(*(each.text for each in after[0])))
    old = f"{old}: {expected}" if old else expected
    return Check(name=name, verdict="fail", old=old, new=f"{new}: {found}", limit=str(allowed))


def _questions(gate: AnswersGate, old: Transcript | None, new: Transcript) -> Iterator[Check]:
    for index, (question, answer) in enumerate(zip(gate.prompts, new.answers, strict=True)):
        yield Check(
            name=f"answer to {_quote(question.prompt)}",
            verdict="pass" if question.expect.casefold() in answer.casefold() else "fail",
            old=_quote(old.answers[index]) if old else None,
            new=_quote(answer),
            limit=f"has {_quote(question.expect)}",
        )


def _pairs(reference: Transcript, other: Transcript) -> list[tuple[Reply, Reply]]:
    """Each short reply of `other`, with the reply that the reference gave alone."""
    alone = [] if other is reference else list(other.alone.items())
    replies = [*alone, *other.together]
    return [(reference.alone[probe], reply) for probe, reply in replies if probe in prompts.SHORT]


def _at_most(name: str, old: float | None, new: float, limit: float) -> Check:
    return Check(
        name=name,
        verdict="pass" if new <= limit else "fail",
        old=None if old is None else f"{old:.3f}",
        new=f"{new:.3f}",
        limit=f"{limit:.3f}",
    )


def _has_logprobs(found: Transcript) -> bool:
    return any(reply.tokens for reply in found.alone.values())


def _offer(found: Transcript) -> str:
    return "completions" if found.alone else "embeddings" if found.embeddings else "neither"


def _where_they_part(one: str, other: str) -> tuple[str, str]:
    same = next((n for n, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), 0)
    return one[max(0, same - 10) :], other[max(0, same - 10) :]


def _quote(text: str) -> str:
    return repr(text if len(text) <= _QUOTED else f"{text[:_QUOTED]}...")
