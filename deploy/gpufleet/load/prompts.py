"""Prepares what the workers make their prompts from."""

import math
import random
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from gpufleet.load import datasets, tokenizer
from gpufleet.load.server import Server
from gpufleet.load.worker.task import RandomPrompts, Row
from gpufleet.model.errors import FleetError, InputError
from gpufleet.spec.loadtest import LoadTest

_RANDOM_OUTPUT_LEN = 128
_CUSTOM_OUTPUT_LEN = 256
_MAX_ROWS = 20_000
_LEAD = "The"
_COMMON_WORDS = (
    "the of and to in is that for it as was with be by on not he this are or his from at which but have an "
    "had they you were their one all we can her has there been if more when will would who so no time people "
    "year way day man thing world life hand part child eye place work week case point number group problem "
    "fact water room money story book word house game line end law car city name team idea body back face"
)


def prepare(
    test: LoadTest, server: Server, count: int | None, seed: int, notes: list[str]
) -> RandomPrompts | list[Row]:
    """`count` is the most requests that any run will send. What the user should know goes to `notes`."""
    if test.dataset == "random":
        if test.dataset_path:
            raise InputError(f"{test.dataset_path}: random prompts use no file; choose sharegpt or custom")
        return _random(test, server, notes)
    if not test.dataset_path:
        raise InputError(f"the {test.dataset} data set needs a file; pass --dataset-path")
    path = Path(test.dataset_path)
    entries = datasets.read_sharegpt(path) if test.dataset == "sharegpt" else datasets.read_jsonl(path)
    if test.shuffle:
        random.Random(seed).shuffle(entries)
    measure = _sharegpt_rows if test.dataset == "sharegpt" else _custom_rows
    rows = list(islice(measure(test, server, entries), min(count or _MAX_ROWS, _MAX_ROWS)))
    if not rows:
        raise InputError(f"{path}: no conversation has a prompt of 4 to 1024 tokens and fits in 2048")
    return rows


def _random(test: LoadTest, server: Server, notes: list[str]) -> RandomPrompts:
    lead = tokenizer.encode(server, _LEAD)
    words = tokenizer.single_token_words(server, _LEAD, len(lead)) if lead else []
    if len(words) < 100:
        words = [f" {word}" for word in _COMMON_WORDS.split()]
        notes.append("the server does not offer its tokenizer, so prompts are common English words")
    overhead = len(lead) if lead else 1
    special = overhead - 1
    inputs = [special + bound for bound in _bounds(test.input_len - special, test.range_ratio)]
    outputs = _bounds(test.output_len or _RANDOM_OUTPUT_LEN, test.range_ratio)
    longest = test.prefix_len + inputs[1]
    if server.max_model_len and longest + outputs[1] > server.max_model_len:
        raise InputError(
            f"prompts of up to {longest} tokens with replies of up to {outputs[1]} do not fit "
            f"{server.name}, whose context is {server.max_model_len}; shorten the input or the output"
        )
    return RandomPrompts(_LEAD, words, overhead, inputs, outputs, test.prefix_len)


def _bounds(length: int, ratio: float) -> list[int]:
    return [max(1, math.floor(length * (1 - ratio))), max(1, math.ceil(length * (1 + ratio)))]


def _sharegpt_rows(test: LoadTest, server: Server, entries: list[datasets.Entry]) -> Iterator[Row]:
    """The conversations that vLLM would keep."""
    for entry in entries:
        input_len = _length(server, entry.prompt)
        output_len = test.output_len or _length(server, entry.answer)
        if 4 <= input_len <= 1024 and input_len + output_len <= 2048 and (test.output_len or output_len >= 4):
            yield Row(entry.prompt, input_len, output_len)


def _custom_rows(test: LoadTest, server: Server, entries: list[datasets.Entry]) -> Iterator[Row]:
    for entry in entries:
        output_len = test.output_len or entry.output_tokens or _CUSTOM_OUTPUT_LEN
        if test.backend == "openai-chat" or test.skip_chat_template:
            yield Row(entry.prompt, len(tokenizer.encode(server, entry.prompt) or []), output_len)
        elif tokens := tokenizer.encode_as_chat(server, entry.prompt):
            yield Row(tokens, len(tokens), output_len)
        else:
            raise FleetError(
                f"{server.name} did not apply a chat template at /tokenize; "
                "pass --skip-chat-template or --backend openai-chat"
            )


def _length(server: Server, text: str) -> int:
    tokens = tokenizer.encode(server, text)
    if tokens is None and tokenizer.encode(server, _LEAD) is None:
        raise FleetError(f"{server.name} does not answer /tokenize, which ShareGPT needs for its lengths")
    return len(tokens or [])
