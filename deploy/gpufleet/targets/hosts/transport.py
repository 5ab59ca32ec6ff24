"""How requests reach the agent on each host."""

from collections.abc import Collection, Mapping
from typing import Any, Protocol

from gpufleet.host.files import Json
from gpufleet.model.base import Value

LOCAL_HOST = "localhost"

Secrets = Mapping[str, Mapping[str, str]]  # by deployment, then by name


class Login(Value, frozen=True, kw_only=True):
    """How Ansible reached a host, for tunnels to do the same."""

    host: str
    port: str = ""
    user: str = ""
    key: str = ""
    args: str = ""


class Reply(Value, frozen=True, kw_only=True):
    results: list[Any] = []  # one for each operation that succeeded
    error: str | None = None
    unreachable: bool = False
    login: Login | None = None


class Transport(Protocol):
    def withhold(self, variables: Collection[str]) -> None:
        """Keeps environment variables from Ansible, which writes all of its own to a file."""

    def ask_all(self, request: Json) -> dict[str, Reply]:
        """The same request to every host of the pool."""

    def ask(self, requests: Mapping[str, Json], secrets: Mapping[str, Secrets]) -> dict[str, Reply]:
        """A request, and perhaps secrets, to each of some hosts."""
