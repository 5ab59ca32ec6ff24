"""Plans each deployment's HAProxy: where it runs, and which replicas it sends requests to."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from gpufleet.engine.command import url_scheme
from gpufleet.host.replicas.spec import loopback_for, url_of
from gpufleet.model.base import Value
from gpufleet.model.hosts import LOCAL_HOST, Observation, Running
from gpufleet.model.plan import Action, Step
from gpufleet.model.record import DeploymentRecord, Pins, Record
from gpufleet.plan.goal import Goal, Wanted
from gpufleet.plan.hosts.replicas import EVERY_ADDRESS, Assignment, as_it_runs, default_listen, listen_address
from gpufleet.spec.objects import ModelDeployment, Pool
from gpufleet.spec.units import seconds

_LOOPBACK = ("127.", "::1")


class Routing(Value, frozen=True, kw_only=True):
    hosts: tuple[str, ...]  # the frontends that answer
    is_complete: bool  # and no other
    listen: str
    port: int
    drain_seconds: float
    servers: dict[str, str]  # address and port by replica, before any is started or stopped


@dataclass
class Routes:
    routings: dict[str, Routing] = field(default_factory=dict)  # by deployment
    stale: list[tuple[str, str]] = field(default_factory=list)  # host and deployment
    surplus: list[tuple[str, str]] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    blockers: list[str] = field(default_factory=list)


def frontend_hosts(deployment: ModelDeployment) -> tuple[str, ...]:
    return (deployment.frontend.hosts or (LOCAL_HOST,)) if deployment.frontend else ()


def frontend_listen(pool: Pool, deployment: ModelDeployment) -> str:
    return (deployment.frontend and deployment.frontend.listen) or default_listen(pool)


def address_of(observation: Observation, host: str, listen: str, port: int) -> str:
    """Where a frontend finds an engine."""
    known = observation.machines[host].address
    address = known if known and listen in EVERY_ADDRESS else loopback_for(listen)
    return url_of("http", address, port).removeprefix("http://")


def routed_addresses(observation: Observation, deployment: str) -> dict[str, str]:
    found = (each for host in observation.machines.values() for each in host.frontends)
    return {k: v for each in found if each.deployment == deployment for k, v in each.servers.items()}


def covering_canaries(
    goal: Goal, observation: Observation, stored: Record, assignments: Collection[Assignment]
) -> list[Running]:
    """Those that have passed on spare GPUs, and can take users' requests while the replicas are replaced."""
    fronted = {each.name for each in goal.deployments if each.deployment.frontend}

    def covers(canary: Running) -> bool:
        spec = canary.replica.spec
        here = [each.slot for each in assignments if each.slot.host == canary.host]
        return (
            spec.deployment in fronted
            and canary.replica.state == "ready"
            and any(each.intent == spec.intent for each in assignments if each.deployment == spec.deployment)
            and not any(slot.port == spec.port or {*slot.devices} & {*spec.devices} for slot in here)
            and _has_passed(canary, stored.deployments.get(spec.deployment, DeploymentRecord()))
        )

    return [each for each in observation.running() if each.is_canary and covers(each)]


def plan_routes(
    goal: Goal,
    observation: Observation,
    stored: Record,
    record: Record,
    assignments: tuple[Assignment, ...],
    gated: Collection[str],
    covers: Collection[Running],
) -> Routes:
    """`gated` names the deployments whose revision has yet to pass."""
    routes = Routes()
    for wanted in (each for each in goal.deployments if each.deployment.frontend):
        routing = _routing(
            goal,
            wanted,
            observation,
            stored.deployments.get(wanted.name),
            record,
            [] if wanted.name in gated else assignments,
            covers,
        )
        routes.routings[wanted.name] = routing
        routes.blockers += _blockers(goal.pool, wanted, observation, stored, record, assignments)
        for host in routing.hosts:
            if why := _why_stale(observation, host, wanted.name, routing):
                routes.stale.append((host, wanted.name))
                routes.steps.append(_step("route", wanted.name, host, why))
    wanted_on = {each.name: frontend_hosts(each.deployment) for each in goal.deployments}
    for host, found in observation.machines.items():
        for name in (each.deployment for each in found.frontends):
            if name not in record.deployments or host not in wanted_on.get(name, [host]):
                routes.surplus.append((host, name))
                routes.steps.append(_step("remove", name, host, "no longer wanted"))
    for name in sorted(goal.removed(stored) & stored.deployments.keys()):
        for host in set(stored.deployments[name].frontends) - {*observation.machines, *record.drained}:
            routes.blockers.append(f"{name}'s frontend on {host} cannot be removed; if it is gone, drain it")
    return routes


def _routing(
    goal: Goal,
    wanted: Wanted,
    observation: Observation,
    stored: DeploymentRecord | None,
    record: Record,
    cleared: Collection[Assignment],
    covers: Collection[Running],
) -> Routing:
    deployment, stored = wanted.deployment, stored or DeploymentRecord()
    assert deployment.frontend
    routed = routed_addresses(observation, wanted.name)
    away = observation.unreachable.keys() - record.drained.keys()
    servers = {
        each.name: routed[each.name] for each in stored.slots if each.host in away and each.name in routed
    }
    for each in (each for each in observation.running(wanted.name) if each in covers or not each.is_canary):
        assert each.replica.spec.intent
        address = address_of(observation, each.host, each.replica.spec.intent.listen, each.replica.spec.port)
        if routed.get(each.name) == address and (each.host not in record.drained or each.host == goal.drain):
            servers[each.name] = address
        elif (
            each.replica.state == "ready"
            and each.host not in record.drained
            and (as_it_runs(each) in cleared or _has_passed(each, stored))
        ):
            servers.setdefault(each.name, address)
    hosts = tuple(host for host in frontend_hosts(deployment) if host in observation.machines)
    return Routing(
        hosts=hosts,
        is_complete=hosts == frontend_hosts(deployment),
        listen=frontend_listen(goal.pool, deployment),
        port=deployment.frontend.port,
        drain_seconds=seconds(deployment.rollout.drain_timeout),
        servers=servers,
    )


def _has_passed(running: Running, stored: DeploymentRecord) -> bool:
    intent = running.replica.spec.intent
    assert intent
    launch = intent.launch
    pins = Pins(
        images={launch.image: intent.image_pin} if launch.image and intent.image_pin else {},
        commits={launch.model: intent.commit} if intent.commit else {},
    )
    return any(
        each.holds(launch, pins) and (each.verdict == "good" or launch.hardware in each.passed)
        for each in stored.history
    )


def _why_stale(observation: Observation, host: str, name: str, routing: Routing) -> str | None:
    found = next((each for each in observation.machines[host].frontends if each.deployment == name), None)
    if found is None or (found.listen, found.port) != (routing.listen, routing.port):
        return f"listens on {url_of('http', routing.listen, routing.port)}"
    if not found.intact:
        return "it was stopped or edited"
    changed = sorted({name for name, _ in found.servers.items() ^ routing.servers.items()})
    return f"catches up with {', '.join(changed)}" if changed else None


def _blockers(
    pool: Pool,
    wanted: Wanted,
    observation: Observation,
    stored: Record,
    record: Record,
    assignments: tuple[Assignment, ...],
) -> Iterator[str]:
    assert wanted.deployment.frontend
    name, port, hosts = wanted.name, wanted.deployment.frontend.port, frontend_hosts(wanted.deployment)
    own = [each for each in assignments if each.deployment == name]
    if any(url_scheme(each.intent.launch) == "https" for each in own):
        yield f"{name}: a frontend speaks plain HTTP, and would undo the engines' TLS; drop one of the two"
    is_private = listen_address(pool, wanted.deployment).startswith(_LOOPBACK)
    if is_private and len({*hosts, *(each.slot.host for each in own)}) > 1:
        yield f"{name}: its frontend cannot reach engines on another host's loopback; set `listen`"
    for host in hosts:
        if host not in observation.machines:
            if host not in stored.deployments.get(name, DeploymentRecord()).frontends:
                yield f"{name}: frontend.hosts: {host} cannot be used: {observation.unreachable.get(host)}"
            continue
        found = observation.machines[host]
        slots = (slot for each in record.deployments.values() for slot in each.slots)
        is_ours = any((each.deployment, each.port) == (name, port) for each in found.frontends)
        owners = [slot.name for slot in slots if (slot.host, slot.port) == (host, port)]
        if owners := owners or ["another program"] * (port in found.ports and not is_ours):
            yield f"{name}: its frontend needs port {port} on {host}, and so does {owners[0]}; choose another"


def _step(action: Action, deployment: str, host: str, detail: str) -> Step:
    return Step(
        action=action, subject=f"{deployment}'s frontend", deployment=deployment, host=host, detail=detail
    )
