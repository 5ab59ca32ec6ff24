"""How requests reach the agent on each host."""

import re
from collections.abc import Collection, Mapping
from typing import Any, Protocol

from gpufleet.host.files import Json
from gpufleet.model.base import Value

Secrets = Mapping[str, Mapping[str, str]]  # by deployment, then by name

# Operations that only read, or that leave the same state when done twice.
_REPEATABLE = {"observe", "facts", "wait", "logs", "power", "renew", "record", "prepare"}
_REPEATABLE |= {"apiKey", "throttling", "confirm", "route", "unroute"}
_DROPPED = re.compile(r"Connection (reset|closed)|closed by remote host|Broken pipe|mux_client")


def is_repeatable(request: Json) -> bool:
    return all(operation["op"] in _REPEATABLE for operation in request["operations"])


def was_dropped(ssh_said: str) -> bool:
    """As by an sshd with too many logins at once. A jump host also hangs up when the host behind is down."""
    return bool(_DROPPED.search(ssh_said)) and "open failed" not in ssh_said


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

    def ask_all(self, request: Json, without: Collection[str] = ()) -> dict[str, Reply]:
        """The same request to every host of the pool, but for some."""

    def ask(self, requests: Mapping[str, Json], secrets: Mapping[str, Secrets]) -> dict[str, Reply]:
        """A request, and perhaps secrets, to each of some hosts."""
