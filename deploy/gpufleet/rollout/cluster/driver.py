"""The driver of Kubernetes pools."""

import contextlib
import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from msgspec.structs import replace

from gpufleet.gates.examination import obstacles
from gpufleet.host.files import Json
from gpufleet.model.errors import FleetError
from gpufleet.model.launch import API_KEY_VARIABLE
from gpufleet.model.plan import Outcome, Plan
from gpufleet.model.record import Pin
from gpufleet.model.status import Endpoint, HostReport, PoolStatus, ReplicaStatus
from gpufleet.plan.cluster import nodes
from gpufleet.plan.cluster.devices import on_cluster
from gpufleet.plan.cluster.maintenance import nodes_to_read
from gpufleet.plan.cluster.names import name_of
from gpufleet.plan.cluster.node_pod import allows_node_pods
from gpufleet.plan.cluster.planner import ClusterPlan, plan_cluster
from gpufleet.plan.cluster.pods import node_of
from gpufleet.plan.cluster.snapshot import Snapshot
from gpufleet.plan.goal import Goal
from gpufleet.rollout.cluster.run import Run
from gpufleet.rollout.cluster.status import hung_pods, pool_status
from gpufleet.rollout.driver import Progress, Proposal, operator
from gpufleet.spec.objects import ModelDeployment, Pool
from gpufleet.targets.cluster import engines
from gpufleet.targets.cluster.client import Client
from gpufleet.targets.cluster.lease import Lock
from gpufleet.targets.cluster.nodes import AT_ONCE, READ_SECONDS, NodeAgents, may_cordon
from gpufleet.targets.cluster.observe import observe, pool_nodes
from gpufleet.targets.cluster.session import Session
from gpufleet.targets.secrets import available_secrets

_NO_NODE_PODS = (
    "reading a node takes a privileged pod; allow it with `nodePods: {}` under kubernetes in the Pool"
)


class ClusterDriver:
    def __init__(self, pool: Pool) -> None:
        assert pool.kubernetes
        self._pool = pool
        self.client = Client(pool.kubernetes)
        self._agents = NodeAgents(self.client, pool)
        self._gpus: dict[str, set[str]] = {}  # the PCI addresses of each replica whose power was asked for

    def propose(self, goal: Goal) -> Proposal:
        secrets = {wanted.name: available_secrets(wanted.deployment) for wanted in goal.deployments}
        seen = observe(self.client, goal)
        goal, warnings = self._with_possible_quarantine(goal, seen)
        reports = {report.host: report for report in self._agents.reports(nodes_to_read(goal, seen))}
        hung = hung_pods(self.client, seen.pods, goal.restartable or ())
        first = plan_cluster(goal, dataclasses.replace(seen, reports=reports, hung=hung), secrets)
        blockers = (obstacle for wanted in first.gated for obstacle in obstacles(wanted))
        shown = replace(
            first.plan, warnings=(*first.plan.warnings, *warnings), blockers=(*first.plan.blockers, *blockers)
        )

        def carry_out(progress: Progress) -> Outcome:
            if shown.blockers:
                raise FleetError("\n".join(shown.blockers))
            if not shown.steps:
                return Outcome(decisions=shown.decisions)
            rolls_back = goal.rollback is not None
            lock = Lock(self.client, self._pool.name, operator(), yields=goal.unattended, preempts=rolls_back)
            with lock.held():
                # The user may have read the plan for minutes. Nodes check their own settings again.
                snapshot = dataclasses.replace(observe(self.client, goal), reports=reports, hung=hung)
                planned = plan_cluster(goal, snapshot, secrets)
                if rolls_back:  # a controller may have moved on meanwhile; what counts is where this goes
                    is_agreed = _pinned(planned) == _pinned(first)
                else:
                    is_agreed = snapshot.record == seen.record and _is_within(planned.plan, shown)
                if planned.plan.blockers or not is_agreed:
                    raise FleetError(
                        f"pool {self._pool.name} has changed since this plan was made; run it again"
                    )
                session = Session(self.client, self._pool.name, lock, snapshot.record)
                return Run(goal, snapshot, planned, secrets, session, progress).carry_out()

        written = (each for each in first.objects.deployments if each.wanted and not each.wanted.replay)
        devices = on_cluster(goal, seen, first)
        return Proposal(shown, carry_out, {each.name: each.launches for each in written}, devices)

    def _with_possible_quarantine(self, goal: Goal, seen: Snapshot) -> tuple[Goal, list[str]]:
        """A node that is recorded as out of service and cannot be cordoned would fail every later run."""
        homes = sorted(
            {node for pod in seen.pods if name_of(pod) in goal.quarantine and (node := node_of(pod))}
        )
        if not homes or (seen.nodes is not None and may_cordon(self.client, homes[0])):
            return goal, []
        warning = f"{', '.join(homes)} cannot be taken out of placement without the rights of rbac-nodes.yaml"
        return replace(goal, quarantine=frozenset()), [warning]

    def status(self, deployments: Sequence[ModelDeployment]) -> PoolStatus:
        return pool_status(self.client, self._pool.name, deployments)

    def logs(self, replicas: Sequence[ReplicaStatus], lines: int, follow: bool) -> Iterator[tuple[str, str]]:
        return engines.logs(
            self.client, [replica.name for replica in replicas if replica.host], lines, follow
        )

    def connect(
        self, replica: ReplicaStatus, deployment: ModelDeployment
    ) -> contextlib.AbstractContextManager[Endpoint]:
        return engines.connect(
            self.client, self._pod(replica), available_secrets(deployment).get(API_KEY_VARIABLE)
        )

    def facts(self) -> list[HostReport]:
        own = [node for node in pool_nodes(self.client, self._pool) if nodes.serves(self._pool, node)]
        if not allows_node_pods(self._pool):
            return [HostReport(host=name_of(node), error=_NO_NODE_PODS) for node in own]
        return self._agents.reports(own)

    def power(self, replicas: Sequence[ReplicaStatus], seconds: float) -> float | None:
        if not (replicas and allows_node_pods(self._pool)):
            return None
        by_node = defaultdict(list)
        for replica in replicas:
            by_node[str(replica.host)].append(replica)
        try:
            with ThreadPoolExecutor(AT_ONCE) as threads:
                watts = list(
                    threads.map(functools.partial(self._power_on, seconds), by_node, by_node.values())
                )
        except FleetError:
            return None  # power is an extra, and no reason to fail a load test
        return None if None in watts else sum(filter(None, watts))

    def _power_on(self, seconds: float, node: str, replicas: list[ReplicaStatus]) -> float | None:
        if any(replica.name not in self._gpus for replica in replicas):
            facts = self._agents.facts(node).facts
            self._gpus |= {
                replica.name: {gpu.pci for gpu in nodes.gpus_held(facts, self._pod(replica))}
                for replica in replicas
            }
        held = [self._gpus[replica.name] for replica in replicas]
        if not all(held):
            return None
        operation = {"op": "power", "seconds": seconds, "gpus": sorted(set().union(*held))}
        watts: float | None = self._agents.read(node, operation, math.ceil(seconds) + READ_SECONDS)
        return watts

    def _pod(self, replica: ReplicaStatus) -> Json:
        if pod := self.client.get("Pod", replica.name):
            return pod
        raise FleetError(f"{replica.name} is gone")


def _pinned(planned: ClusterPlan) -> dict[str, Pin | None]:
    return {name: each.pinned for name, each in planned.record.deployments.items()}


def _is_within(plan: Plan, shown: Plan) -> bool:
    """Whether it does nothing that the user has not seen. Pods come and go by themselves."""
    agreed = {(step.action, step.subject) for step in shown.steps}
    return all(
        (step.action, step.subject) in agreed
        or step.action in ("wait", "record")
        or step.subject.startswith("Pod/")
        for step in plan.steps
    )
