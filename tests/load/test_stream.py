"""A reply means the same however its bytes are split, and on the fast path as on the slow one."""

import itertools
import json
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpufleet.load.worker.failure import RequestError
from gpufleet.load.worker.requests import Request
from gpufleet.load.worker.stream import Stream

CAPTURES = Path(__file__).parents[3] / "shared/data/vllm"
HEAD = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n"
USAGE = {"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": 40}}
seeded = settings(derandomize=True, deadline=None, max_examples=150, database=None)


def token(text, finish=None, field=None):
    output = {"delta": {field: text}} if field else {"text": text}
    return {"id": "cmpl-1", "created": 17, "choices": [{"index": 0, **output, "finish_reason": finish}]}


def sse(event, ending="\n\n"):
    text = event if isinstance(event, str) else json.dumps(event, separators=(",", ":"), ensure_ascii=False)
    return f"data: {text}{ending}".encode()


def chunked(parts, end=b"0\r\n\r\n"):
    return HEAD + b"".join(b"%x\r\n%b\r\n" % (len(part), part) for part in parts if part) + end


def split(data, cuts):
    edges = [0, *sorted({cut % len(data) for cut in cuts} - {0}), len(data)]
    return [data[start:end] for start, end in itertools.pairwise(edges)]


def read(pieces, chat=False, parse_all=False):
    """Feeds the pieces as the worker's loop does, each stamped with its number, and then the close."""
    stream = Stream(SimpleNamespace(chat=chat, detailed=parse_all), 0, 0, Request(b"", 1, 1), timed=True)
    for number, piece in enumerate([*pieces, b""]):
        if stream.patterns and stream.patterns.is_one_token(piece):
            stream.stamps.append(number)
        elif stream.receive(piece, number):
            return stream
    raise AssertionError("the reply neither ended nor failed")


def outcome(pieces, **options):
    try:
        events = read(pieces, **options).events
    except RequestError as error:
        return error.cause
    return len(events.stamps), events.input_tokens, events.output_tokens


def whole_answer(texts, field=None):
    return [*(token(text, field=field) for text in texts), token(".", "length", field), USAGE, "[DONE]"]


def test_every_split_in_two_or_three_gives_the_same_tokens():
    events = [{"choices": [{"text": text}]} for text in ("a", "b", "é\n")]
    data = chunked(map(sse, [*events, "[DONE]"]))
    found = {
        outcome(split(data, cuts)) for cuts in itertools.combinations_with_replacement(range(len(data)), 2)
    }
    assert found == {(3, None, None)}


texts = st.lists(
    st.text(max_size=6) | st.sampled_from([" a", '"', "\\", "\n\n\r\n", '"error":']), max_size=12
)
cuts = st.lists(st.integers(0, 4000), max_size=25)


@seeded
@given(texts, st.sampled_from([None, "content"]), st.sampled_from(["\n\n", "\r\n\r\n"]), cuts, cuts)
def test_tokens_survive_any_chunking_and_any_reads(texts, field, ending, chunk_cuts, read_cuts):
    parts = [b": keep-alive\n\n", *(sse(event, ending) for event in whole_answer(texts, field))]
    data = chunked(split(b"".join(parts), chunk_cuts) if chunk_cuts else parts)
    assert outcome(split(data, read_cuts), chat=bool(field)) == (len(texts) + 1, 7, 40)
    stream = read(split(data, read_cuts), chat=bool(field), parse_all=True)
    assert stream.events.texts == [*texts, "."]


odd_events = st.sampled_from(
    [
        *[token(" a", field=field) for field in ("content", "content", "content", "reasoning", "reasoning")],
        *[token("", field=field) for field in ("content", "reasoning")],
        token("assistant", field="role"),
        token('a"}', field="content"),
        token("a", "abort", "content"),
        {"error": {"message": "dead"}},
        "not json",
        "[DONE]",
    ]
)


@seeded
@given(st.lists(odd_events, max_size=10), cuts)
def test_the_fast_path_decides_as_full_parsing_does(events, read_cuts):
    data = chunked(map(sse, [token("a", field="content")] * 2 + events))
    by_chunk = [piece + b"\n\n\r\n" for piece in data.split(b"\n\n\r\n")[:-1]] + [b"0\r\n\r\n"]
    expected = outcome([data], chat=True, parse_all=True)
    assert outcome(split(data, read_cuts), chat=True) == outcome(by_chunk, chat=True) == expected


@seeded
@given(st.sampled_from([b"", HEAD, HEAD + b"ff\r\ndata: "]), st.binary(min_size=1, max_size=300))
def test_arbitrary_bytes_fail_with_a_cause(start, noise):
    assert outcome([start + noise]) in ("malformed", "cut_stream", "empty_stream")


def test_a_token_has_the_time_of_the_read_that_completed_it():
    data = chunked(map(sse, whole_answer("abcd")))
    ends = [data.index(f'"{text}"'.encode()) for text in "bd."]
    assert list(read(split(data, ends)).stamps) == [0, 1, 1, 2, 3]


def test_steady_tokens_are_not_parsed(monkeypatch):
    parsed = []
    monkeypatch.setattr(json, "loads", lambda text, loads=json.loads: parsed.append(text) or loads(text))
    assert outcome([chunked(map(sse, whole_answer([" a", "\n", '"'] * 30)))]) == (91, 7, 40)
    assert len(parsed) < 10


@pytest.mark.parametrize(
    ("delta", "counts"),
    [
        ({"role": "assistant", "content": ""}, 0),
        ({}, 0),
        ({"content": ""}, 1),
        ({"reasoning": "hm"}, 1),
        ({"reasoning_content": "hm"}, 1),
        ({"tool_calls": [{"index": 0}]}, 1),
    ],
)
def test_chat_deltas_count_as_in_vllm(delta, counts):
    events = [{"choices": [{"delta": delta}]}, token("a", "stop", "content")]
    assert outcome([chunked(map(sse, events))], chat=True)[0] == 1 + counts


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (b"HTTP/1.0 200 OK\r\n\r\n" + sse(token("a", "stop")), (1, None, None)),
        (b"HTTP/1.1 100 Continue\r\n\r\n" + chunked([sse(token("a", "stop"))]), (1, None, None)),
        (chunked([sse(token("a")), sse("[DONE]", "")], b"0;x=y\r\nx-trailer: 1\r\n\r\n"), (1, None, None)),
        (chunked([sse(token("a"))] * 3 + [sse({"error": {"code": 500}}), sse("[DONE]")]), "error_event"),
        (chunked([sse("[DONE]")]), "empty_stream"),
        (chunked([sse(USAGE), sse("[DONE]")]), "empty_stream"),
        (chunked([sse(token("a"))] * 3), "cut_stream"),
        (chunked([sse(token("a", "stop"))], end=b""), "cut_stream"),
        (chunked([sse(token("a")), sse({"usage": {"completion_tokens": "many"}})]), "malformed"),
        (chunked([sse("[" * 100_000)]), "malformed"),
        (HEAD + b"-5\r\n", "malformed"),
        (b"SSH-2.0-OpenSSH\r\n", "malformed"),
        (b"HTTP/1.1 429 Busy\r\ncontent-length: 2\r\n\r\nno", "http_429"),
    ],
    ids=itertools.count(),
)
def test_replies_succeed_or_fail_by_cause(data, expected):
    assert outcome([data]) == outcome(split(data, range(0, 400))) == expected


@pytest.mark.skipif(not CAPTURES.is_dir(), reason="the captures of vLLM are not here")
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("completions_token_ids_stream", (3, 5, 3)),
        ("0.11.0/completions_token_ids_stream", (3, 5, 3)),
        ("chat_stream", (6, 33, 6)),
        ("stream_engine_killed", "error_event"),
        ("stream_sigterm_default", "cut_stream"),
        ("error_too_long", "http_400"),
    ],
)
def test_real_replies_are_read_at_every_split(name, expected):
    data = (CAPTURES / f"{name}.http").read_bytes()
    assert {outcome(split(data, [cut]), chat="chat" in name) for cut in range(len(data))} == {expected}
