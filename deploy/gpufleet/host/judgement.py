"""The one judgement of whether an engine really serves. A frozen vLLM still answers /health with 200.

It yields the calls that it wants made and is sent their replies, so that a host can drive it with the
standard library, and the controller a thousand at once on an event loop.
"""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Generator
from http import HTTPStatus
from typing import NamedTuple, Optional, TypeVar, Union

from .progress import Reading, read_progress

MAX_REPLY_BYTES = 16 * 2**20
# In place of an HTTP status. The body of NO_CONNECTION says why.
SILENCE, NO_CONNECTION = 0, -1
REFUSED = "nothing listens on its port; vLLM opens it only once the model has loaded"

_BLIND = "; it has no metrics to show whether it is only overloaded"
_FIRST_PAUSE_SECONDS = 0.25
_MODEL_CHECK_SECONDS = 300
_NOT_OFFERED = (400, 404, 405, 501)
_NOT_LET_IN = (401, 403)
_SHEDS_LOAD = (429, 503)
_NO_UPSTREAM = (502, 504)
_TRIAL_TOKENS = 8  # at most, with special ones
_TRIALS: dict[str, tuple[dict[str, object], str]] = {
    "/v1/completions": ({"prompt": "Hello", "max_tokens": 1}, "generated a token"),
    "/v1/embeddings": ({"input": "Hello"}, "embedded a text"),
}


class Health(NamedTuple):
    state: str  # starting, ready, hung, failed, down or unknown
    reason: str

    @property
    def is_surely_hung(self) -> bool:
        return self.state == "hung" and not self.reason.endswith(_BLIND)


class Call(NamedTuple):
    path: str
    body: bytes | None
    seconds: float


class Reply(NamedTuple):
    status: int
    body: bytes = b""


T = TypeVar("T")
Steps = Generator[Union[Call, float], Optional[Reply], T]  # a number is a pause, in seconds


class _Verdict(Exception):  # noqa: N818 (it ends an examination, and is no error)
    def __init__(self, state: str, reason: str) -> None:
        self.health = Health(state, reason)


class Judge:
    """Keeps its last reading, so that a busy engine costs one GET for each later examination."""

    def __init__(
        self, model: str | None, api_key: str | None, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.reading: Reading | None = None
        self.restarts = 0
        self._expected, self._model, self._key, self._clock = model, model, (api_key or "").strip(), clock
        self._last_seen = Reading({})
        self._model_is_due = 0.0
        self._trials = list(_TRIALS)
        self._timeout = self._deadline = 0.0

    @property
    def headers(self) -> dict[str, str]:
        login = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        return {"Content-Type": "application/json", **login}

    def examine(self, timeout: float) -> Steps[Health]:
        """Ready means that it made progress, since the last examination or within the timeout."""
        if not (self._key.isascii() and self._key.isprintable()):
            return Health("failed", "its API key holds a line break or a character outside ASCII")
        self._timeout, self._deadline = timeout, self._clock() + timeout
        earlier, self.reading = self.reading, None
        try:
            health = Health("ready", (yield from self._sign_of_life(earlier)))
        except _Verdict as verdict:
            health, self._model_is_due = verdict.health, 0.0
        # Gateways quote the key that they refuse.
        reason = health.reason.replace(self._key, "[secret]") if len(self._key) > 3 else health.reason
        return Health(health.state, " ".join(reason.split())[:300])

    def _sign_of_life(self, earlier: Reading | None) -> Steps[str]:
        restarts = self.restarts
        first = yield from self._read()
        if self.restarts > restarts:
            earlier, self._model_is_due = None, 0.0
        if self._clock() >= self._model_is_due:
            yield from self._check_model()
        if first.is_asleep:
            raise _Verdict("unknown", "it was put to sleep, and a request could crash it")
        if earlier and first.advanced_since(earlier) and not first.stalled_since(earlier):
            return "busy and making progress"
        if first.has_work and (yield from self._watch(first, self._timeout / 3)):
            return "busy and making progress"
        if not self._stalled(first) and (answer := (yield from self._try_a_request())):
            # What our own request moved must not pass for progress the next time.
            self.reading = self.reading and self.reading.plus(generated=1, prompted=_TRIAL_TOKENS)
            return answer
        # The request may only be queued behind others.
        if (yield from self._watch(first, self._time_left())):
            return "busy and making progress"
        stalled = self._stalled(first)
        who = f"data-parallel engine {', '.join(stalled)} " if stalled else ""
        raise _Verdict("hung", f"{who}made no token in {self._timeout:g} s{'' if first.engines else _BLIND}")

    def _check_model(self) -> Steps[None]:
        status, body = yield from self._answered("/v1/models")
        if status in _NOT_LET_IN:
            raise _Verdict("failed", "it refuses the API key" if self._key else "it wants an API key")
        if status == HTTPStatus.SERVICE_UNAVAILABLE:
            raise _Verdict("starting", "it answers 503, and lists no model yet")
        if status in _NO_UPSTREAM:
            raise _Verdict("down", f"a proxy answers {status} in its place")
        try:
            served = [str(entry["id"]) for entry in json.loads(body)["data"]]
            self._model = self._expected or served[0]
        except (ValueError, LookupError, TypeError, RecursionError):
            raise _Verdict("failed", f"/v1/models gave HTTP {status} and no list of models") from None
        if self._model not in served:
            raise _Verdict("failed", f"it serves {', '.join(served) or 'nothing'}, not {self._model}")
        self._model_is_due = self._clock() + _MODEL_CHECK_SECONDS

    def _watch(self, first: Reading, seconds: float) -> Steps[bool]:
        end, pause = self._clock() + seconds, _FIRST_PAUSE_SECONDS
        # The last reading needs some time of its own.
        while (left := min(end - self._clock(), self._time_left() - self._timeout / 10)) > 0:
            yield min(pause, left)
            pause *= 2
            if (yield from self._read()).advanced_since(first) and not self._stalled(first):
                return True
        return False

    def _stalled(self, first: Reading) -> list[str]:
        return self.reading.stalled_since(first) if self.reading else []

    def _try_a_request(self) -> Steps[str | None]:
        """How it went, or None if the engine had no time for it."""
        for path in self._trials:
            fields, success = _TRIALS[path]
            request = json.dumps({"model": self._model, **fields}).encode()
            status, body = yield from self._call(path, request, self._time_left() - self._timeout / 4)
            if b"does not support" in body[:200]:
                continue  # older releases say so with HTTP 200
            if status == HTTPStatus.OK:
                self._trials = sorted(_TRIALS, key=lambda other: other != path)
                return success
            if status == HTTPStatus.TOO_MANY_REQUESTS and not (self.reading and self.reading.has_work):
                return "busy, and turning requests away"
            if status == SILENCE or (status in _SHEDS_LOAD and self.reading and self.reading.has_work):
                return None
            if status not in _NOT_OFFERED:
                raise _Verdict("failed", f"{path} gave HTTP {status}: {body[:2000].decode(errors='replace')}")
        yield from self._check_model()  # another model would give 404 as well
        if self.reading and self.reading.has_work:
            return None
        return "it answers, and offers neither completions nor embeddings to try"

    def _read(self) -> Steps[Reading]:
        status, body = yield from self._answered("/metrics")
        reading = self.reading = read_progress(body) if status == HTTPStatus.OK else Reading({})
        if reading.engines:
            self.restarts += reading.restarted_since(self._last_seen)
            self._last_seen = reading
        return reading

    def _answered(self, path: str) -> Steps[Reply]:
        reply = yield from self._call(path, None, self._time_left())
        if reply.status == SILENCE:
            raise _Verdict("hung", f"made no token in {self._timeout:g} s, and {path} did not answer")
        return reply

    def _call(self, path: str, body: bytes | None, seconds: float) -> Steps[Reply]:
        reply = (yield Call(path, body, seconds)) if seconds > 0 else None
        if reply and reply.status == NO_CONNECTION:
            raise _Verdict("down", reply.body.decode())
        return reply or Reply(SILENCE)

    def _time_left(self) -> float:
        return self._deadline - self._clock()


def no_connection(error: BaseException) -> Reply:
    if isinstance(error, ConnectionRefusedError):
        return Reply(NO_CONNECTION, REFUSED.encode())
    return Reply(
        NO_CONNECTION, f"the connection failed: {error or type(error).__name__}".encode(errors="replace")
    )
