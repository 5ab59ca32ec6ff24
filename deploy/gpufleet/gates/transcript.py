"""All that the answers gate learns from one engine. A transcript outlasts the replica that gave it."""

import secrets
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TypeVar

from gpufleet.gates import prompts
from gpufleet.gates.asking import Asker, RefusalError, Reply, Token
from gpufleet.gates.prompts import Probe
from gpufleet.spec.rollout import AnswersGate

A = TypeVar("A")
R = TypeVar("R")
Say = Callable[[str], None]

_CONCURRENCY = 8
_LONGEST_SHORT_PROMPT = 96  # in tokens, with any tokenizer
_SAMPLE_LINES = 10
_FRESH_PREFILL_SECONDS = 8  # the other repeats of the long prompt may come from the prefix cache


@dataclass
class Transcript:
    alone: dict[Probe, Reply] = field(default_factory=dict)
    together: list[tuple[Probe, Reply]] = field(default_factory=list)  # the same probes, side by side
    recall: Probe | None = None
    recalled: list[Reply] = field(default_factory=list)
    scores: dict[str, list[Token]] = field(default_factory=dict)  # by text
    rescored: dict[str, list[Token]] = field(default_factory=dict)  # the same texts, side by side
    embeddings: list[list[float]] = field(default_factory=list)
    answers: list[str] = field(default_factory=list)  # to the user's own prompts

    @property
    def long_output(self) -> Reply | None:
        return next((reply for probe, reply in self.together if probe == prompts.LONG_OUTPUT), None)

    def continuations(self) -> dict[str, int]:
        """Each prompt with its reply, and the number of tokens in the prompt."""
        replies = [(probe, self.alone[probe]) for probe in prompts.SHORT if probe in self.alone]
        replies += [(prompts.LONG_OUTPUT, self.long_output)] if self.long_output else []
        return {probe.prompt + reply.text: reply.prompt_tokens for probe, reply in replies}


def transcribe(
    asker: Asker, gate: AnswersGate, old: Transcript | None, is_baseline: bool, say: Say
) -> Transcript:
    """Given the old revision's transcript, it also scores that revision's replies."""
    found = Transcript()
    try:
        _generate(asker, gate, old, is_baseline, found, say)
    except RefusalError as refusal:
        if found.alone or not refusal.is_missing:
            raise
        found.embeddings = _embeddings(asker)
    if gate.prompts:
        say("your own prompts")
        found.answers = _side_by_side(asker.answer, gate.prompts)
    return found


def _generate(
    asker: Asker, gate: AnswersGate, old: Transcript | None, is_baseline: bool, found: Transcript, say: Say
) -> None:
    context = asker.server.max_model_len or gate.long_prompt_tokens
    say("short prompts")
    room = max(1, context - _LONGEST_SHORT_PROMPT)
    for probe in prompts.SHORT:
        found.alone[probe] = asker.generate(probe._replace(max_tokens=min(probe.max_tokens, room)))
    say("a long output, and short ones beside it")
    probes = [prompts.LONG_OUTPUT, *prompts.SHORT]
    fitting = [probe._replace(max_tokens=min(probe.max_tokens, room)) for probe in probes]
    found.together = list(zip(probes, _side_by_side(asker.generate, fitting), strict=True))
    say("scoring")
    # The short replies that get scored are the old revision's.
    compared = found if is_baseline else old
    texts = {*(compared.continuations() if compared else ()), 2 * prompts.PASSAGE}
    texts.add(prompts.LONG_OUTPUT.prompt + found.together[0][1].text)
    # Text can take more tokens than were generated, and the old revision's context can be longer.
    roomy = context > 2 * (_LONGEST_SHORT_PROMPT + prompts.LONG_OUTPUT.max_tokens)
    scored = [text for text in sorted(texts) if roomy or len(text.encode()) < context]
    found.scores = {text: asker.score(text) for text in scored}
    if is_baseline:
        found.rescored = dict(zip(scored, _side_by_side(asker.score, scored), strict=True))
    if context >= prompts.LONG_OUTPUT.max_tokens:
        say("recall from a long prompt")
        _recall(asker, _recall_probe(asker, min(context, gate.long_prompt_tokens), old), found)


def _recall_probe(asker: Asker, tokens: int, old: Transcript | None) -> Probe:
    if old and old.recall and old.alone[old.recall].prompt_tokens + prompts.RECALL_TOKENS <= tokens:
        return old.recall
    # The last lines of a diary are its longest, so the prompt ends up a little short of the limit.
    sample = "".join(prompts.diary(tokens // 8)[-_SAMPLE_LINES:])
    per_line = (asker.generate(Probe(sample, 1)).prompt_tokens or len(sample)) / _SAMPLE_LINES
    return prompts.recall(int(0.95 * (tokens - _LONGEST_SHORT_PROMPT) / per_line))


def _recall(asker: Asker, probe: Probe, found: Transcript) -> None:
    began, salt = time.monotonic(), secrets.token_hex(8)
    found.recall, found.alone[probe] = probe, asker.generate(probe, salt)
    fresh = _FRESH_PREFILL_SECONDS / (time.monotonic() - began)
    salts = [f"{salt}{n}" if n + 1 < fresh else salt for n in range(prompts.RECALL_REPEATS)]
    found.recalled = _side_by_side(lambda each: asker.generate(probe, each), salts)


def _embeddings(asker: Asker) -> list[list[float]]:
    try:
        return _side_by_side(asker.embed, [probe.prompt for probe in prompts.SHORT])
    except RefusalError as refusal:
        if refusal.is_missing:
            return []
        raise


def _side_by_side(ask: Callable[[A], R], items: Iterable[A]) -> list[R]:
    threads = ThreadPoolExecutor(_CONCURRENCY)
    try:
        return list(threads.map(ask, items))
    finally:
        threads.shutdown(wait=False, cancel_futures=True)  # Ctrl-C must not wait for a hung engine
