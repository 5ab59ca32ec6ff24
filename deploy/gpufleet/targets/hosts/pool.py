"""The verbs of a pool of hosts that need no lock."""

import os
import secrets
from collections.abc import Collection, Iterator, Mapping, Sequence

import msgspec
from msgspec.structs import replace

from gpufleet.host.agent import PROTOCOL_VERSION
from gpufleet.host.files import Json
from gpufleet.host.replicas.observe import fingerprint
from gpufleet.host.site import has_systemd
from gpufleet.model.errors import FleetError
from gpufleet.model.hosts import Host, Observation
from gpufleet.model.record import parse_record
from gpufleet.plan.hosts.routes import frontend_hosts
from gpufleet.spec.objects import ModelDeployment, Pool
from gpufleet.targets.home import home
from gpufleet.targets.hosts import tunnel
from gpufleet.targets.hosts.transport import Login, Reply, Secrets, Transport
from gpufleet.targets.secrets import available_secrets

Operations = Mapping[str, Sequence[Json]]  # by host

_FOLLOW_SECONDS = 10


def site_of(pool: Pool) -> Json:
    """Under systemd every pool shares the host's own folders, and so sees the others' ports and GPUs."""
    site = {"pool": pool.name, "supervisor": "systemd", "cache": pool.weight_cache}
    if pool.local:
        default = "systemd" if has_systemd() and os.geteuid() == 0 else "supervisord"
        if (pool.local.supervisor or default) == "supervisord":
            cache = pool.weight_cache or str(home() / "cache")
            site |= {"supervisor": "supervisord", "state": str(home() / "local"), "cache": cache}
    return site


class HostPool:
    def __init__(self, pool: Pool, transport: Transport) -> None:
        self.name = pool.name
        self.logins: dict[str, Login] = {}  # of the hosts that have answered
        self._site, self._ssh = site_of(pool), pool.ssh
        self._transport = transport

    def observe(self, deployments: Sequence[ModelDeployment], away: Mapping[str, str] = {}) -> Observation:
        """One call to each host, which also probes the replicas of these deployments.

        Hosts that are known to be away are not asked, since each call waits for its slowest host.
        """
        self._transport.withhold(
            [ref.env for each in deployments for ref in each.secrets.values() if ref.env]
        )
        nonce = secrets.token_hex(16)
        fingerprints = {
            each.name: {name: fingerprint(nonce, value) for name, value in available_secrets(each).items()}
            for each in deployments
        }
        operation = {"op": "observe", "examine": sorted(fingerprints), "nonce": nonce}
        replies = self.ask_all(operation, away) | {host: Reply(error=why) for host, why in away.items()}
        observation = Observation(
            pool=self.name,
            supervisor=self._site["supervisor"],
            hosts={name: _host(name, reply.results[0]) for name, reply in replies.items() if not reply.error},
            unreachable={name: reply.error for name, reply in replies.items() if reply.error},
            fingerprints=fingerprints,
        )
        frontends = {host for each in deployments for host in frontend_hosts(each)}
        frontends |= {host for each in observation.record.deployments.values() for host in each.frontends}
        return self._with_frontends(observation, frontends, operation) if frontends else observation

    def ssh(self, host: str) -> tuple[str, ...]:
        """The command that logs in to a host that has answered."""
        return tunnel.ssh_command(self.logins[host], self._ssh.config if self._ssh else None)

    def address(self, host: str) -> str | None:
        return tunnel.host_address(self.ssh(host)) if self._ssh and host in self.logins else None

    def _with_frontends(self, found: Observation, frontends: set[str], operation: Json) -> Observation:
        others = self.ask({host: [operation] for host in frontends - {*found.hosts, *found.unreachable}})
        outsiders = {name: _host(name, reply.results[0]) for name, reply in others.items() if not reply.error}
        return replace(
            found,
            hosts={name: replace(host, address=self.address(name)) for name, host in found.hosts.items()},
            outsiders={name: replace(host, address=self.address(name)) for name, host in outsiders.items()},
            unreachable=found.unreachable
            | {name: reply.error for name, reply in others.items() if reply.error},
        )

    def logs(
        self, replicas: Mapping[str, Sequence[str]], lines: int, follow: bool
    ) -> Iterator[tuple[str, str]]:
        """`replicas` are names by host."""
        cursors: dict[str, Json] = {host: dict.fromkeys(names) for host, names in replicas.items()}
        # A quiet host holds back the others' lines for as long as it waits.
        seconds, patience = 0, _FOLLOW_SECONDS if len(cursors) == 1 else 1
        while cursors:
            request = {"op": "logs", "lines": lines, "seconds": seconds}
            for host, reply in self.ask(
                {host: [{**request, "cursors": cursors[host]}] for host in cursors}
            ).items():
                if reply.error and not (follow and reply.unreachable):
                    raise FleetError(f"{host}: {reply.error}")
                for name, (found, cursor) in (reply.results[0] if reply.results else {}).items():
                    cursors[host][name] = cursor
                    yield from ((name, line) for line in found)
            if not follow:
                return
            seconds = patience

    def ask_all(self, operation: Json, without: Collection[str] = ()) -> dict[str, Reply]:
        replies = self._transport.ask_all(self._request([operation], None), without)
        self.logins |= {host: reply.login for host, reply in replies.items() if reply.login}
        return replies

    def ask(
        self, operations: Operations, token: str | None = None, secrets: Mapping[str, Secrets] | None = None
    ) -> dict[str, Reply]:
        requests = {host: self._request(each, token) for host, each in operations.items() if each}
        replies = self._transport.ask(requests, secrets or {})
        self.logins |= {host: reply.login for host, reply in replies.items() if reply.login}
        return replies

    def _request(self, operations: Sequence[Json], token: str | None) -> Json:
        return {
            "version": PROTOCOL_VERSION,
            "site": self._site,
            "token": token,
            "operations": list(operations),
        }


def _host(name: str, observed: Json) -> Host:
    host = msgspec.convert({**observed, "name": name, "record": None}, Host)
    record = parse_record(observed["record"], name) if observed["record"] else None
    return replace(host, record=record)
