"""All that the controller knows of one pool. Each field has one writer, which replaces it whole."""

import math
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from gpufleet.controller.documents import Desired
from gpufleet.controller.replicas import Key, Replica
from gpufleet.controller.settings import Settings
from gpufleet.model.plan import Plan
from gpufleet.model.status import Endpoint, HostReport, PoolStatus, ReplicaStatus
from gpufleet.rollout import driver
from gpufleet.rollout.driver import Driver
from gpufleet.spec.objects import ModelDeployment, Pool


class Survey(NamedTuple):
    status: PoolStatus
    began: float
    driver: Driver  # the one that knows these replicas
    is_current: bool = True  # or else the pool has not answered since


@dataclass
class PoolState:
    desired: Desired
    settings: Settings
    leads: Callable[[], bool]
    is_closing: bool = False
    replicas: dict[Key, Replica] = field(default_factory=dict)

    was_asked: bool = False
    survey: Survey | None = None
    endpoints: dict[Key, Endpoint] = field(default_factory=dict)

    reports: list[HostReport] = field(default_factory=list)
    reports_expire_at: float = 0  # in case the next reading never returns
    known_gpus: dict[str, set[str]] = field(default_factory=dict)  # by host, all that it ever showed

    plan: Plan | None = None  # what is left to do
    is_acting: bool = False
    reconcile_at: float = -math.inf
    reconciled_at: float | None = None  # in Unix time
    reconcile_errors: int = 0
    repairs: Counter[str] = field(default_factory=Counter)  # by deployment

    @property
    def name(self) -> str:
        return self.desired.goal.pool.name

    @property
    def deployments(self) -> list[ModelDeployment]:
        return [wanted.deployment for wanted in self.desired.goal.deployments]

    @property
    def may_act(self) -> bool:
        return self.leads() and not self.is_closing

    def key(self, replica: ReplicaStatus) -> Key:
        return Key(self.name, replica.deployment, replica.name)

    def statuses(self) -> list[ReplicaStatus]:
        deployments = self.survey.status.deployments if self.survey else ()
        return [replica for deployment in deployments for replica in deployment.replicas]

    def repairable(self) -> list[Replica]:
        """One is left alone where its pool cannot confirm the trouble, or a person or a rollout has it."""
        if not self.survey or not self.survey.is_current:
            return []
        away = {None, *self.survey.status.drained, *self.survey.status.unreachable}
        return [
            each
            for key, each in self.replicas.items()
            if each.status and each.status.host not in away and not self.is_rolling_out(key.deployment)
        ]

    def is_rolling_out(self, deployment: str) -> bool:
        """By this controller or by anybody else."""
        record = self.survey.status.record.deployments.get(deployment) if self.survey else None
        return bool(record and record.latest and record.latest.verdict == "in-progress")

    def hive_mates(self, host: str | None, addresses: Collection[str]) -> list[str]:
        """The replicas that a reset of these GPUs would stop. Where it cannot be told, all on the host."""
        here = [each for each in self.statuses() if each.host == host]
        hives = {
            gpu.pci: gpu.hive or gpu.pci
            for each in self.reports
            if each.host == host
            for gpu in each.facts.gpus
        }
        if addresses and hives.keys() >= set(addresses):
            reset = {hives[pci] for pci in addresses}
            here = [each for each in here if reset.intersection(map(hives.get, each.pci))]
        return sorted(each.name for each in here)


class Drivers:
    """A driver for one thread, opened anew when the Pool changes."""

    def __init__(self) -> None:
        self._open: tuple[Pool, Driver] | None = None

    def of(self, pool: Pool) -> Driver:
        if self._open is None or self._open[0] != pool:
            self._open = pool, driver.open_driver(pool)
        return self._open[1]
