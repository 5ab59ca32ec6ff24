"""Puts pods before the gates: a way to each, load from inside the cluster, and an eye on their GPUs."""

import contextlib
import dataclasses
import functools
import threading
import time
from collections.abc import Callable, Iterator, Sequence

from gpufleet.gates.contender import Contender
from gpufleet.host.files import Json
from gpufleet.host.probe import is_idle
from gpufleet.load.server import Server
from gpufleet.load.team import Channel, worker_sources
from gpufleet.model.errors import FleetError
from gpufleet.plan.cluster import names
from gpufleet.plan.cluster.names import label, name_of
from gpufleet.plan.cluster.node_pod import allows_node_pods
from gpufleet.plan.cluster.nodes import gpus_held
from gpufleet.plan.cluster.pods import node_of, url_in_cluster
from gpufleet.plan.cluster.workload import UNROUTE_SECONDS
from gpufleet.plan.goal import Wanted
from gpufleet.rollout.driver import Progress
from gpufleet.spec.objects import Pool
from gpufleet.spec.units import seconds
from gpufleet.targets.cluster import engines, routing
from gpufleet.targets.cluster.load_job import job_workers
from gpufleet.targets.cluster.nodes import NodeAgents
from gpufleet.targets.cluster.session import Session

_WATCH_SECONDS = 10  # for each node pod that watches the GPUs


class Arena:
    def __init__(self, session: Session, pool: Pool, progress: Progress) -> None:
        self._session, self._client, self._pool, self._progress = session, session.client, pool, progress
        self._one_load_test = threading.Lock()  # two at once could share a node, or this machine's cores
        self._has_jobs: dict[str, bool] = {}  # by deployment

    def sayer(self, wanted: Wanted) -> Callable[[str], None]:
        def say(text: str) -> None:
            self._session.check()  # a gate can take long, and must not go on for a run that has ended
            self._progress.waiting(wanted.name, text)

        return say

    @contextlib.contextmanager
    def admit(self, wanted: Wanted, *pods: Json, hold_out: bool = False) -> Iterator[list[Contender]]:
        """With `hold_out`, those in users' traffic leave it for the time of a load test."""
        with contextlib.ExitStack() as stack:
            stack.callback(self._progress.waiting, wanted.name, None)
            if wanted.load_test:
                stack.enter_context(self._one_load_test)
            contenders = [self._contender(stack, pod) for pod in pods]
            if wanted.load_test:
                contenders = self._loaded_from_a_job(stack, wanted, pods, contenders)
            for index, (pod, contender) in enumerate(zip(pods, contenders, strict=True)):
                if wanted.load_test and hold_out and contender.in_traffic:
                    routing.hold_out(self._session.writer, pod)
                    stack.callback(lambda pod=pod: routing.route(self._session.writer, pod))  # type: ignore[misc]
                    self._await_quiet(wanted, contender.server)
                    contenders[index] = dataclasses.replace(contender, in_traffic=False)
            yield contenders

    def _contender(self, stack: contextlib.ExitStack, pod: Json) -> Contender:
        endpoint = stack.enter_context(engines.connect(self._client, pod))
        return Contender(
            server=Server.of_replica(name_of(pod), endpoint),
            in_traffic=label(pod, names.TRAFFIC) == names.ROUTED,
            throttling=self._throttling(pod) if allows_node_pods(self._pool) else None,
        )

    def _await_quiet(self, wanted: Wanted, server: Server) -> None:
        say, limit = self.sayer(wanted), seconds(wanted.deployment.rollout.drain_timeout)
        start = time.monotonic()
        while (passed := time.monotonic() - start) < UNROUTE_SECONDS or (
            passed < limit and not is_idle(server.url)
        ):
            say(f"{server.name} is out of traffic, and finishes its open requests")
            time.sleep(1)

    def _loaded_from_a_job(
        self, stack: contextlib.ExitStack, wanted: Wanted, pods: Sequence[Json], contenders: list[Contender]
    ) -> list[Contender]:
        """A port-forward would be what the load test measures."""
        start = functools.partial(job_workers, self._client, name_of(pods[0]), worker_sources())
        if wanted.name not in self._has_jobs:
            try:
                with start(1):
                    self._has_jobs[wanted.name] = True
            except FleetError as error:
                self._has_jobs[wanted.name] = False
                self._progress.event(
                    f"{wanted.name}: the load comes from this machine, not from a Job: {error}"
                )
        if not self._has_jobs[wanted.name]:
            return contenders

        @functools.cache
        def running(count: int) -> Sequence[Channel]:
            return stack.enter_context(start(count))

        return [
            dataclasses.replace(
                contender,
                server=dataclasses.replace(contender.server, worker_url=url_in_cluster(pod)),
                workers=lambda count: contextlib.nullcontext(running(count)),
            )
            for pod, contender in zip(pods, contenders, strict=True)
        ]

    def _throttling(self, pod: Json) -> Callable[[], str | None]:
        agents, node = NodeAgents(self._client, self._pool), str(node_of(pod))
        held = functools.cache(lambda: [gpu.pci for gpu in gpus_held(agents.facts(node).facts, pod)])
        return lambda: agents.read(node, {"op": "throttling", "gpus": held(), "seconds": _WATCH_SECONDS})
