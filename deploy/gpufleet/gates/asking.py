"""The requests that the answers gate makes of one engine."""

from http import HTTPStatus
from typing import Any, NamedTuple, TypeVar

import msgspec

from gpufleet.gates.prompts import Probe
from gpufleet.load.server import Server
from gpufleet.load.worker.failure import excerpt
from gpufleet.model.errors import FleetError
from gpufleet.spec.rollout import Question

T = TypeVar("T")
TOP = 5
_TIMEOUT_SECONDS = 600  # a long prompt can wait behind others


class RefusalError(FleetError):
    """The engine gave an error, or something that is no answer."""

    def __init__(self, path: str, status: int, said: str) -> None:
        super().__init__(f"{path} gave HTTP {status}: {said}")
        self.is_missing = status in (HTTPStatus.NOT_FOUND, HTTPStatus.METHOD_NOT_ALLOWED, 501)
        self.is_about_logprobs = status == HTTPStatus.BAD_REQUEST and "logprob" in said.lower()


class Token(NamedTuple):
    name: str
    logprob: float
    top: dict[str, float]


class Reply(NamedTuple):
    text: str
    prompt_tokens: int
    tokens: list[Token]  # empty where the engine gives no log-probabilities


class _Logprobs(msgspec.Struct):
    tokens: list[str] = []
    token_logprobs: list[float | None] = []
    top_logprobs: list[dict[str, float] | None] | None = None


class _Message(msgspec.Struct):
    content: str | None = None


class _Choice(msgspec.Struct):
    text: str = ""
    message: _Message | None = None
    logprobs: _Logprobs | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int = 0


class _Completion(msgspec.Struct):
    choices: tuple[_Choice]
    usage: _Usage | None = None


class _Embedding(msgspec.Struct):
    embedding: list[float]


class _Embeddings(msgspec.Struct):
    data: tuple[_Embedding]


class Asker:
    def __init__(self, server: Server) -> None:
        self.server = server.identified()
        self._logprobs: dict[str, Any] = {"logprobs": TOP, "return_tokens_as_token_ids": True}

    def generate(self, probe: Probe, salt: str | None = None) -> Reply:
        """Greedy, to the full length. A salt keeps the prompt from being found in the prefix cache."""
        request = {"prompt": probe.prompt, "max_tokens": probe.max_tokens, "ignore_eos": True}
        request |= {"skip_special_tokens": False, **({"cache_salt": salt} if salt else {})}
        try:
            return self._complete(request | self._logprobs)
        except RefusalError as refusal:
            if not refusal.is_about_logprobs:
                raise
        self._logprobs = {}
        return self._complete(request)

    def score(self, text: str) -> list[Token]:
        """How likely the engine finds each token of a text; empty where it does not say.

        Keep the text short: for this vLLM holds a row of logits for each token, outside its memory budget.
        """
        if not self._logprobs:
            return []
        try:
            reply = self._complete(
                {"prompt": text, "max_tokens": 1, "echo": True, **self._logprobs, "logprobs": 1}
            )
        except RefusalError as refusal:
            if refusal.is_about_logprobs:
                return []
            raise
        return reply.tokens[: reply.prompt_tokens] if len(reply.tokens) >= reply.prompt_tokens else []

    def answer(self, question: Question) -> str:
        request = {"max_tokens": question.max_tokens}
        if not question.chat:
            return self._complete({**request, "prompt": question.prompt}).text
        turns = [{"role": "user", "content": question.prompt}]
        (choice,) = self._post("/v1/chat/completions", {**request, "messages": turns}, _Completion).choices
        return (choice.message and choice.message.content) or ""

    def embed(self, text: str) -> list[float]:
        return self._post("/v1/embeddings", {"input": text}, _Embeddings).data[0].embedding

    def _complete(self, request: dict[str, Any]) -> Reply:
        completion = self._post("/v1/completions", request, _Completion)
        (choice,) = completion.choices
        found = choice.logprobs or _Logprobs()
        tops = found.top_logprobs or [None] * len(found.tokens)
        tokens = [
            Token(name, logprob or 0.0, top or {name: logprob or 0.0})
            for name, logprob, top in zip(found.tokens, found.token_logprobs, tops, strict=False)
        ]
        return Reply(choice.text, completion.usage.prompt_tokens if completion.usage else 0, tokens)

    def _post(self, path: str, request: dict[str, Any], reply: type[T]) -> T:
        sampling = {} if "input" in request else {"temperature": 0}
        body = msgspec.json.encode({"model": self.server.model, **sampling, **request})
        status, said = self.server.call(path, body, timeout=_TIMEOUT_SECONDS)
        if status != HTTPStatus.OK:
            raise RefusalError(path, status, self.server.redact(excerpt(said)))
        try:
            return msgspec.json.decode(said, type=reply)
        except ValueError as error:
            raise RefusalError(path, status, f"not an answer: {error}") from error
