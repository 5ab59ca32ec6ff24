"""What every kind of pool offers to the commands."""

import getpass
import os
import platform
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Protocol

from gpufleet.hardware.table import Hardware
from gpufleet.model.launch import Launch
from gpufleet.model.plan import Outcome, Plan
from gpufleet.model.status import Endpoint, HostReport, PoolStatus, ReplicaStatus
from gpufleet.plan.goal import Goal
from gpufleet.spec.objects import ModelDeployment, Pool


class Progress(Protocol):
    def event(self, text: str) -> None:
        """Something happened."""

    def waiting(self, subject: str, text: str | None) -> None:
        """What a subject is busy with for now, or None once that is over."""


@dataclass(frozen=True)
class Proposal:
    """A plan to show, and the way to carry out that very plan."""

    plan: Plan
    carry_out: Callable[[Progress], Outcome]
    # By deployment and hardware, what the documents resolve to. Launches from the history are left out.
    launches: Mapping[str, Mapping[str, Launch]] = field(default_factory=dict)
    # Likewise, each type of GPU with the memory of one of its devices, which may be a partition.
    devices: Mapping[str, Mapping[str, Hardware]] = field(default_factory=dict)


class Driver(Protocol):
    def propose(self, goal: Goal) -> Proposal:
        """Observes and plans. It changes nothing and takes no lock. `preflight.propose` also checks."""

    def status(self, deployments: Sequence[ModelDeployment]) -> PoolStatus:
        """One entry for each deployment, deployed or not."""

    def logs(self, replicas: Sequence[ReplicaStatus], lines: int, follow: bool) -> Iterator[tuple[str, str]]:
        """Pairs of a replica's name and a line."""

    def connect(
        self, replica: ReplicaStatus, deployment: ModelDeployment
    ) -> AbstractContextManager[Endpoint]:
        """A way to a replica that `status` gave, through a tunnel where one is needed."""

    def facts(self) -> list[HostReport]:
        """The GPUs and settings of each host."""

    def power(self, replicas: Sequence[ReplicaStatus], seconds: float) -> float | None:
        """The mean draw in watts of the replicas' GPUs over the next seconds, if every GPU tells."""


def open_driver(pool: Pool) -> Driver:
    # Imported here, because Ansible and the Kubernetes client each take long to load.
    if pool.kubernetes:
        from gpufleet.rollout.cluster.driver import ClusterDriver

        return ClusterDriver(pool)
    from gpufleet.rollout.hosts.driver import HostsDriver
    from gpufleet.targets.hosts.ansible import AnsibleTransport

    return HostsDriver(pool, AnsibleTransport(pool))


def operator() -> str:
    """Who is acting, for locks and history."""
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # a container's user often has no name
        user = str(os.getuid())
    return f"{user}@{platform.node()}"


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
