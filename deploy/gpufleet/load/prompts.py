"""Prepares what the workers make their prompts from."""

import math
import random
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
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
_TOKENIZED_AT_ONCE = 16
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
    measure = partial(_sharegpt_row if test.dataset == "sharegpt" else _custom_row, test, server)
    rows = list(islice(_measured(entries, measure), min(count or _MAX_ROWS, _MAX_ROWS)))
    if len(rows) == _MAX_ROWS < min(len(entries), count or math.inf):
        notes.append(f"only {_MAX_ROWS} prompts of {path} were used, over and over")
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


def _measured(
    entries: list[datasets.Entry], measure: Callable[[datasets.Entry], Row | None]
) -> Iterator[Row]:
    """Each entry costs a round trip or two to the server, so several are measured at once."""
    with ThreadPoolExecutor(_TOKENIZED_AT_ONCE) as pool:
        for start in range(0, len(entries), _TOKENIZED_AT_ONCE):
            yield from filter(None, pool.map(measure, entries[start : start + _TOKENIZED_AT_ONCE]))


def _sharegpt_row(test: LoadTest, server: Server, entry: datasets.Entry) -> Row | None:
    """None for a conversation that vLLM would leave out."""
    input_len = _length(server, entry.prompt)
    output_len = test.output_len or _length(server, entry.answer)
    kept = 4 <= input_len <= 1024 and input_len + output_len <= 2048 and (test.output_len or output_len >= 4)
    return Row(entry.prompt, input_len, output_len) if kept else None


def _custom_row(test: LoadTest, server: Server, entry: datasets.Entry) -> Row:
    output_len = test.output_len or entry.output_tokens or _CUSTOM_OUTPUT_LEN
    if test.backend == "openai-chat" or test.skip_chat_template:
        return Row(entry.prompt, len(tokenizer.encode(server, entry.prompt) or []), output_len)
    if tokens := tokenizer.encode_as_chat(server, entry.prompt):
        return Row(tokens, len(tokens), output_len)
    raise FleetError(
        f"{server.name} did not apply a chat template at /tokenize; "
        "pass --skip-chat-template or --backend openai-chat"
    )


def _length(server: Server, text: str) -> int:
    tokens = tokenizer.encode(server, text)
    if tokens is None and tokenizer.encode(server, _LEAD) is None:
        raise FleetError(f"{server.name} does not answer /tokenize, which ShareGPT needs for its lengths")
    return len(tokens or [])
