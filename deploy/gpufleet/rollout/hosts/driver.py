"""The driver of SSH and local pools."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import msgspec
from msgspec.structs import replace

from gpufleet.engine.command import served_model, url_scheme
from gpufleet.engine.failures import explain_exit
from gpufleet.gates.examination import obstacles
from gpufleet.host.replicas.spec import loopback_for, url_of
from gpufleet.model.errors import FleetError, InputError
from gpufleet.model.facts import Facts
from gpufleet.model.hosts import CANARY_SUFFIX, Intent, Observation, Replica
from gpufleet.model.launch import API_KEY_VARIABLE
from gpufleet.model.plan import Outcome
from gpufleet.model.record import DeploymentRecord, Slot
from gpufleet.model.status import DeploymentStatus, Endpoint, HostReport, PoolStatus, ReplicaStatus
from gpufleet.plan.goal import Goal
from gpufleet.plan.hosts.planner import plan_hosts
from gpufleet.plan.hosts.replicas import EVERY_ADDRESS, as_it_runs, listen_address
from gpufleet.plan.hosts.routes import routed_addresses
from gpufleet.rollout.driver import Progress, Proposal
from gpufleet.rollout.hosts.run import Run
from gpufleet.spec.objects import ModelDeployment, Pool
from gpufleet.targets.hosts import tunnel
from gpufleet.targets.hosts.pool import HostPool
from gpufleet.targets.hosts.session import Session
from gpufleet.targets.hosts.transport import Transport
from gpufleet.targets.secrets import available_secrets


class HostsDriver:
    def __init__(self, pool: Pool, transport: Transport) -> None:
        self._pool = pool
        self._hosts = HostPool(pool, transport)
        self._seen: dict[tuple[str | None, str], Replica] = {}  # by the last `status`

    def propose(self, goal: Goal) -> Proposal:
        deployments = [each.deployment for each in goal.deployments]
        observation = self._observe(deployments, goal.away)
        planned = plan_hosts(goal, observation, observation.record)

        def carry_out(progress: Progress) -> Outcome:
            session = Session(self._hosts, observation, deployments)
            return Run(
                goal, session, lambda: self._observe(deployments, session.observation.unreachable), progress
            ).carry_out()

        tried = {each.wanted.name: each.wanted for trial in planned.trials for each in trial.canaries}
        blockers = (
            *planned.plan.blockers,
            *(each for wanted in tried.values() for each in obstacles(wanted)),
        )
        fresh = {
            each.name: planned.launches[each.name] for each in planned.goal.deployments if not each.replay
        }
        return Proposal(replace(planned.plan, blockers=blockers), carry_out, fresh, planned.devices)

    def status(self, deployments: Sequence[ModelDeployment]) -> PoolStatus:
        observation = self._hosts.observe(deployments)
        record = observation.record
        self._seen = dict(observation.own_replicas().items())
        return PoolStatus(
            deployments=tuple(self._deployment_status(each, observation) for each in deployments),
            unreachable={h: why for h, why in observation.unreachable.items() if h not in record.drained},
            drained=record.drained,
            record=record,
        )

    def logs(self, replicas: Sequence[ReplicaStatus], lines: int, follow: bool) -> Iterator[tuple[str, str]]:
        names = defaultdict(list)
        for replica in replicas:
            names[str(replica.host)].append(replica.name)
        return self._hosts.logs(names, lines, follow)

    @contextmanager
    def connect(self, replica: ReplicaStatus, deployment: ModelDeployment) -> Iterator[Endpoint]:
        spec = self._seen[replica.host, replica.name].spec
        if spec.intent is None or replica.host is None:
            raise FleetError(f"{replica.name} was not made by `gpufleet apply`")
        launch, key = spec.intent.launch, available_secrets(deployment).get(API_KEY_VARIABLE)
        if API_KEY_VARIABLE in launch.secrets and not key:
            raise InputError(f"{deployment.name} has an API key; {launch.secrets[API_KEY_VARIABLE].remedy}")
        scheme, model, address = (
            url_scheme(launch),
            served_model(launch),
            self._address(replica.host, spec.intent.listen),
        )
        if not self._pool.ssh or tunnel.is_direct(self._hosts.ssh(replica.host), address, spec.port):
            yield Endpoint(url=url_of(scheme, address, spec.port), model=model, api_key=key)
            return
        with tunnel.tunnel(
            self._hosts.ssh(replica.host), loopback_for(spec.intent.listen), spec.port
        ) as port:
            yield Endpoint(url=url_of(scheme, "127.0.0.1", port), model=model, api_key=key, via="ssh tunnel")

    def power(self, replicas: Sequence[ReplicaStatus], seconds: float) -> float | None:
        gpus: dict[str, set[str]] = defaultdict(set)  # a GPU counts once, however many partitions are used
        for replica in replicas:
            for device in self._seen[replica.host, replica.name].spec.devices:
                gpus[str(replica.host)].add(device.pci)
        request = {"op": "power", "seconds": seconds}
        replies = self._hosts.ask({host: [{**request, "gpus": sorted(pcis)}] for host, pcis in gpus.items()})
        watts = [reply.results[0] if reply.results else None for reply in replies.values()]
        return float(sum(filter(None, watts))) if watts and None not in watts else None

    def facts(self) -> list[HostReport]:
        return [
            HostReport(host=host, error=reply.error)
            if reply.error
            else HostReport(
                host=host,
                facts=msgspec.convert(reply.results[0]["facts"], Facts),
                tuning=reply.results[0]["tuning"],
            )
            for host, reply in self._hosts.ask_all({"op": "facts"}).items()
        ]

    def _observe(self, deployments: Sequence[ModelDeployment], away: Mapping[str, str]) -> Observation:
        observation = self._hosts.observe(deployments, away)
        if not observation.hosts:
            reasons = "".join(f"\n  {host}: {why}" for host, why in observation.unreachable.items())
            raise FleetError(f"pool {self._pool.name}: no host can be used{reasons}")
        return observation

    def _deployment_status(self, deployment: ModelDeployment, observation: Observation) -> DeploymentStatus:
        stored = observation.record.deployments.get(deployment.name, DeploymentRecord())
        canaries = [as_it_runs(each).slot for each in observation.running(deployment.name) if each.is_canary]
        frontends = [
            (host.name, each)
            for host in observation.machines.values()
            for each in host.frontends
            if each.deployment == deployment.name
        ]
        replicas = [
            self._replica_status(deployment, slot, observation) for slot in (*stored.slots, *canaries)
        ]
        if frontends:
            routed = routed_addresses(observation, deployment.name)
            replicas = [
                replace(each, routed=each.state == "ready" and each.name in routed) for each in replicas
            ]
        return DeploymentStatus(
            name=deployment.name,
            pool=self._pool.name,
            revision=stored.last_good.revision if stored.last_good else None,
            pinned=stored.pinned.revision if stored.pinned else None,
            urls=tuple(
                url_of("http", self._address(host, each.listen), each.port) for host, each in frontends
            ),
            replicas=tuple(replicas),
        )

    def _replica_status(
        self, deployment: ModelDeployment, slot: Slot, observation: Observation
    ) -> ReplicaStatus:
        found = self._seen.get((slot.host, slot.name))
        intent: Intent | None = found.spec.intent if found else None
        address = self._address(
            slot.host, intent.listen if intent else listen_address(self._pool, deployment)
        )
        if found:
            state, reason = found.state, explain_exit(found.reason, found.log)
        elif slot.host in observation.hosts:
            state, reason = "down", observation.record.drained.get(slot.host, "it has not been started")
        else:
            state, reason = "unknown", f"{slot.host} is unreachable"
        return ReplicaStatus(
            name=slot.name,
            deployment=deployment.name,
            host=slot.host,
            url=url_of(
                url_scheme(intent.launch) if intent else "http",
                address,
                found.spec.port if found else slot.port,
            ),
            state=state,
            reason=reason,
            revision=intent.launch.revision if intent else None,
            hardware=slot.hardware,
            gpus=len(found.spec.devices if found else slot.devices),
            pci=tuple(sorted({ref.pci for ref in (found.spec.devices if found else slot.devices)})),
            routed=state == "ready" and not slot.name.endswith(CANARY_SUFFIX),
        )

    def _address(self, host: str, listen: str) -> str:
        if not self._pool.ssh or listen not in EVERY_ADDRESS:
            return loopback_for(listen)
        return self._hosts.address(host) or host
