"""The server's own tokenizer, used over HTTP, so that lengths are exact and nothing is downloaded."""

import re

import msgspec

from gpufleet.load.server import Server

# Low ids are bytes and control tokens, and every vocabulary in use reaches 30,000.
_SAMPLED_IDS = range(1000, 30000, 9)
_BATCH = 200
_THRICE = re.compile(r"( [A-Za-z][A-Za-z0-9]*)\1\1")


class _Tokens(msgspec.Struct):
    tokens: list[int]


class _Text(msgspec.Struct):
    prompt: str


def encode(server: Server, text: str) -> list[int] | None:
    """The tokens of a completion's prompt, special ones included. None if the server does not say."""
    reply = server.ask("/tokenize", {"prompt": text}, _Tokens)
    return reply.tokens if reply else None


def encode_as_chat(server: Server, text: str) -> list[int] | None:
    reply = server.ask("/tokenize", {"messages": [{"role": "user", "content": text}]}, _Tokens)
    return reply.tokens if reply else None


def single_token_words(server: Server, lead: str, lead_tokens: int) -> list[str]:
    """Words from all over the vocabulary, each with its space, that stay one token each after `lead`."""
    words: list[str] = []
    for start in range(0, len(_SAMPLED_IDS), _BATCH):
        # Decoded three times over, a whole word stands out from the fragments around it.
        ids = [token for token in _SAMPLED_IDS[start : start + _BATCH] for _ in range(3)]
        reply = server.ask("/detokenize", {"tokens": ids}, _Text)
        if reply is None:
            break
        found = _THRICE.findall(reply.prompt)
        if len(encode(server, lead + "".join(found)) or []) == lead_tokens + len(found):
            words += found
    return words
