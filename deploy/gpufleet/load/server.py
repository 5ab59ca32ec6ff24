"""A server under test, and the few calls made to it outside the measured load."""

import contextlib
import http.client
import re
from dataclasses import dataclass, field, replace
from typing import TypeVar
from urllib.parse import urlsplit

import msgspec

from gpufleet.load.worker.connection import tls_context
from gpufleet.load.worker.failure import excerpt
from gpufleet.model.errors import FleetError, InputError
from gpufleet.model.status import Endpoint
from gpufleet.spec.problems import suggest

T = TypeVar("T")
_TIMEOUT_SECONDS = 15
_MAX_REPLY_BYTES = 32 << 20


class UnreachableError(FleetError):
    """The server gave no HTTP reply at all."""


class _Card(msgspec.Struct):
    id: str
    root: str | None = None
    max_model_len: int | None = None


class _Cards(msgspec.Struct):
    data: list[_Card]


@dataclass(frozen=True, kw_only=True)
class Server:
    url: str  # the root, without /v1
    name: str
    model: str = ""
    path: str | None = None  # of the generating endpoint, where it is not the backend's usual one
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    insecure: bool = False
    via: str = "direct"
    worker_url: str | None = None  # the root as the workers reach it, where they run elsewhere
    max_model_len: int | None = None

    def __post_init__(self) -> None:
        for name, value in self.headers.items():
            if not (re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII) and re.fullmatch(r"[ -~]*", value)):
                raise InputError(f"the header {name!r} holds a line break or a character outside ASCII")

    @classmethod
    def of_replica(cls, name: str, endpoint: Endpoint) -> "Server":
        return cls(
            url=endpoint.url,
            name=name,
            model=endpoint.model,
            headers=bearer(endpoint.api_key),
            insecure=True,  # as for the health probe: a certificate names neither a tunnel nor a pod
            via=endpoint.via,
        )

    def identified(self) -> "Server":
        """This server with its model's name and context length, once it is known to let us in."""
        status, body = self.call("/v1/models")
        if status in (401, 403):
            advice = "it refused the API key" if "authorization" in self.headers else "set OPENAI_API_KEY"
            raise FleetError(f"{self.name} answered {status}: {advice}")
        cards = _decode(body, _Cards) if status == 200 else None
        if not cards or not cards.data:
            if self.model:  # a gateway need not list its models
                return self
            raise FleetError(f"{self.name} lists no model at /v1/models (HTTP {status}); pass --model")
        named = [card for card in cards.data if self.model in ("", card.id)]
        card = next(iter(named or [card for card in cards.data if card.root == self.model]), None)
        if card is None:
            served = [card.id for card in cards.data]
            raise InputError(f'{self.name} does not serve "{self.model}"{suggest(self.model, served)}')
        return replace(self, model=card.id, max_model_len=card.max_model_len)

    def ask(self, path: str, request: dict[str, object], reply: type[T]) -> T | None:
        """The reply to a POST, or None if the server does not offer that."""
        status, body = self.call(path, msgspec.json.encode({"model": self.model, **request}))
        return _decode(body, reply) if status == 200 else None

    def call(
        self, path: str, body: bytes | None = None, timeout: float = _TIMEOUT_SECONDS
    ) -> tuple[int, bytes]:
        parts = urlsplit(self.url)
        connection = (
            http.client.HTTPSConnection(parts.netloc, timeout=timeout, context=tls_context(self.insecure))
            if parts.scheme == "https"
            else http.client.HTTPConnection(parts.netloc, timeout=timeout)
        )
        headers = {"content-type": "application/json", **self.headers}
        try:
            with contextlib.closing(connection):
                connection.request("POST" if body else "GET", parts.path + path, body, headers)
                with connection.getresponse() as response:
                    return response.status, response.read(_MAX_REPLY_BYTES)
        except (OSError, http.client.HTTPException) as error:
            raise UnreachableError(f"cannot reach {self.name}: {_explain(error, timeout)}") from error

    @property
    def api_key(self) -> str:
        return self.headers.get("authorization", "").removeprefix("Bearer ")

    def redact(self, text: str) -> str:
        """Gateways quote the key that they refuse."""
        return text.replace(self.api_key, "<key>") if self.api_key else text


def bearer(key: str | None) -> dict[str, str]:
    return {"authorization": f"Bearer {key.strip()}"} if key else {}


def _decode(body: bytes, reply: type[T]) -> T | None:
    try:
        return msgspec.json.decode(body, type=reply)
    except (ValueError, RecursionError):
        return None


def _explain(error: Exception, timeout: float) -> str:
    if isinstance(error, ConnectionRefusedError):
        return "connection refused. vLLM opens its port only once the model has loaded"
    if isinstance(error, TimeoutError):
        return f"no answer in {timeout:g} s"
    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        return f"{error}. Name the authority's certificate in SSL_CERT_FILE, or pass --insecure"
    return excerpt(str(error).encode())
