"""Takes replicas out of their frontends and puts them back."""

from collections import defaultdict
from collections.abc import Iterable

from msgspec.structs import replace

from gpufleet.host.files import Json
from gpufleet.model.errors import FleetError
from gpufleet.model.hosts import Observation, Running
from gpufleet.plan.hosts.replicas import Assignment
from gpufleet.plan.hosts.routes import Routes, Routing, address_of
from gpufleet.rollout.driver import Progress
from gpufleet.targets.hosts.session import Session

_LAST_REQUESTS_SECONDS = 60  # for a frontend whose documents are gone


class Router:
    """A frontend that cannot be changed raises FleetError, since going on would drop requests."""

    def __init__(
        self,
        session: Session,
        observation: Observation,
        routes: Routes,
        may_install: bool,
        progress: Progress,
    ) -> None:
        self._session, self._observation, self._progress = session, observation, progress
        self._routes, self._routings, self._may_install = routes, dict(routes.routings), may_install

    def catch_up(self) -> None:
        self._push(self._routes.stale)

    def remove_surplus(self) -> None:
        """Before the record is written, which is all that remembers a frontend outside the pool's group."""
        removals: dict[str, list[Json]] = defaultdict(list)
        for host, name in self._routes.surplus:
            removals[host].append(
                {"op": "unroute", "deployment": name, "drainSeconds": _LAST_REQUESTS_SECONDS}
            )
        self._ask(removals)

    def can_spare(self, running: Running) -> bool:
        """Whether users can be kept from a replica, and still be served."""
        routing = self._routings.get(running.replica.spec.deployment)
        ready = self._observation.running(running.replica.spec.deployment)
        others = {each.name for each in ready if each.replica.state == "ready"} - {running.name}
        return bool(routing and routing.is_complete and others & routing.servers.keys())

    def take_out(self, replicas: Iterable[Running]) -> None:
        """Returns once their open requests have ended, or have had the drain timeout."""
        changed = set()
        for each in replicas:
            spec, routing = each.replica.spec, self._routings.get(each.replica.spec.deployment)
            address = spec.intent and address_of(self._observation, each.host, spec.intent.listen, spec.port)
            # A replica that has moved has the same name at another address.
            if routing and routing.servers.get(spec.name) == address:
                servers = {name: at for name, at in routing.servers.items() if name != spec.name}
                changed.add(self._set(spec.deployment, routing, servers))
        self._push((host, name) for name in changed for host in self._routings[name].hosts)

    def put_in(self, assignments: Iterable[Assignment]) -> None:
        changed = set()
        for each in assignments:
            address = address_of(self._observation, each.slot.host, each.intent.listen, each.slot.port)
            if (routing := self._routings.get(each.deployment)) and routing.servers.get(
                each.slot.name
            ) != address:
                changed.add(self._set(each.deployment, routing, routing.servers | {each.slot.name: address}))
        self._push((host, name) for name in changed for host in self._routings[name].hosts)

    def _set(self, deployment: str, routing: Routing, servers: dict[str, str]) -> str:
        self._routings[deployment] = replace(routing, servers=servers)
        return deployment

    def _push(self, frontends: Iterable[tuple[str, str]]) -> None:
        operations: dict[str, list[Json]] = defaultdict(list)
        for host, name in sorted(frontends):
            routing = self._routings[name]
            operations[host].append(
                {
                    "op": "route",
                    "deployment": name,
                    "listen": routing.listen,
                    "port": routing.port,
                    "servers": routing.servers,
                    "drainSeconds": routing.drain_seconds,
                    "install": self._may_install,
                }
            )
        self._ask(operations)

    def _ask(self, operations: dict[str, list[Json]]) -> None:
        for host in operations:
            self._progress.waiting(f"frontend on {host}", "changing its routes")
        replies = self._session.ask(operations)
        for host in operations:
            self._progress.waiting(f"frontend on {host}", None)
        if errors := [f"frontend on {host}: {reply.error}" for host, reply in replies.items() if reply.error]:
            raise FleetError("\n".join(errors))
