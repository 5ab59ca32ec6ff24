"""Tunes, drains and undrains nodes. What disturbs pods goes one node at a time."""

import contextlib
import functools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import msgspec
from msgspec.structs import replace

from gpufleet.host.files import Json
from gpufleet.model.errors import FleetError
from gpufleet.model.plan import Failure
from gpufleet.model.status import HostReport
from gpufleet.model.tuning import HostTuning, Settings
from gpufleet.plan.cluster.maintenance import NodePlan, pods_in_the_way
from gpufleet.plan.cluster.node_pod import node_pod_settings
from gpufleet.plan.cluster.nodes import engines_on, full_name, gpu_daemons_on, is_ready, wrong_offer
from gpufleet.plan.hosts.settings import TUNING_FAILED
from gpufleet.rollout.cluster.evicting import evict
from gpufleet.rollout.driver import Progress, now, operator
from gpufleet.spec.objects import Pool
from gpufleet.spec.units import seconds
from gpufleet.targets.cluster.lease import LockLostError
from gpufleet.targets.cluster.nodes import AT_ONCE, NoAnswerError, NodeAgents, cordon, current_node, uncordon
from gpufleet.targets.cluster.observe import pods_on
from gpufleet.targets.cluster.session import Session
from gpufleet.targets.holder import this_holder

_REBOOT_SECONDS = 20 * 60  # GPU servers spend many minutes in their firmware
_POLL_SECONDS = 1
_STAYS_DRAINED = "it stays drained until `undrain`"


class NodeWork:
    def __init__(self, session: Session, pool: Pool, progress: Progress) -> None:
        self._session, self._client, self._pool, self._progress = session, session.client, pool, progress
        self._agents = NodeAgents(session.client, pool)

    def carry_out(self, plans: list[NodePlan], settle: Callable[[], list[Failure]]) -> list[Failure]:
        """The first failure stops the rest. `settle` waits for the evicted replicas to serve again."""
        if any(plan.tuning for plan in plans):
            self._agents.sweep()
        with ThreadPoolExecutor(AT_ONCE) as threads:
            failures = list(filter(None, threads.map(self.attempt, [plan for plan in plans if plan.is_live])))
        for plan in (plan for plan in plans if not plan.is_live):
            if not failures:
                failure = self.attempt(plan)
                failures = [failure] if failure else self.await_replicas(plan, settle)
        return failures

    def await_replicas(self, plan: NodePlan, settle: Callable[[], list[Failure]]) -> list[Failure]:
        failures = settle() if plan.evicted else []
        if failures and plan.tuning:
            self._keep_drained(plan.name, f"{failures[0].subject}: {failures[0].message}")
            failures.append(Failure(subject=plan.name, message=_STAYS_DRAINED))
        return failures

    def _keep_drained(self, node: str, reason: str) -> None:
        record = self._session.record
        self._session.save(replace(record, drained=record.drained | {node: TUNING_FAILED + reason}))
        cordon(self._session.writer, self._pool.name, node)

    def read(self, node: str) -> HostReport:
        return self._agents.facts(node)

    def keep(self, plan: NodePlan) -> None:
        """Ends a trial that has passed. Asking for the same settings again makes them the last good ones."""
        assert plan.tuning
        self._ask(plan.name, *_operations(plan.tuning, trial=False))
        self._reopen(plan)

    def _reopen(self, plan: NodePlan) -> None:
        if plan.uncordons:
            uncordon(self._session.writer, self._pool.name, plan.name)
            self._progress.event(f"{plan.name} is back in service")

    def attempt(self, plan: NodePlan, trial: bool = False) -> Failure | None:
        """For a trial it leaves the node cordoned, until `keep`."""
        try:
            if plan.cordons:
                self._empty(plan)
            self._change(plan, trial)
            if not trial:
                self._reopen(plan)
        except LockLostError:
            raise
        except FleetError as error:
            return Failure(subject=plan.name, message=str(error))
        finally:
            self._progress.waiting(plan.name, None)
        return None

    def _empty(self, plan: NodePlan) -> None:
        pool = self._pool.name
        cordon(self._session.writer, pool, plan.name)
        self._progress.event(f"{plan.name} is cordoned")
        if not (plan.tuning or plan.evicted):
            return
        choose = functools.partial(
            pods_in_the_way if plan.tuning else engines_on, pool, self._client.namespace, plan.name
        )
        try:
            evict(self._session, self._pool, plan.name, choose, self._progress)
        except FleetError:
            if plan.uncordons:  # nothing on it has changed, and the evicted replicas need it back
                uncordon(self._session.writer, pool, plan.name)
            raise

    def _change(self, plan: NodePlan, trial: bool) -> None:
        try:
            if plan.tuning:
                self._tune(plan.name, plan.tuning, trial)
            if plan.facts:
                self._refresh_offer(plan.name)
        except FleetError as error:
            if isinstance(error, LockLostError) or not (plan.cordons or plan.uncordons):
                raise
            self._keep_drained(plan.name, str(error))
            raise FleetError(f"{error}; {_STAYS_DRAINED}") from error

    def _tune(self, node: str, tuning: HostTuning, trial: bool) -> None:
        self._progress.waiting(node, "tuning")
        operations = _operations(tuning, trial)
        if self._ask(node, *operations)["pendingReboot"] and tuning.may_reboot and tuning.needs_reboot:
            self._reboot(node)
            if pending := self._ask(node, *operations)["pendingReboot"]:
                raise FleetError(
                    f"{', '.join(change['setting'] for change in pending)} did not take effect at the reboot"
                )
        self._progress.event(f"{node} is tuned")

    def _reboot(self, node: str) -> None:
        """Kubelet starts after the unit that restores the settings, so a node pod's answer means both."""
        self._progress.waiting(node, "rebooting")
        before = self._agents.facts(node).facts.boot_id
        with contextlib.suppress(NoAnswerError):  # the node may go down before its answer is read
            self._ask(node, {"op": "reboot"})
        deadline = time.monotonic() + _REBOOT_SECONDS
        while time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            with contextlib.suppress(FleetError):
                if (
                    is_ready(current_node(self._client, node))
                    and self._agents.facts(node).facts.boot_id != before
                ):
                    return
        raise FleetError(f"it has not come back {_REBOOT_SECONDS // 60} minutes after its reboot")

    def _refresh_offer(self, node: str) -> None:
        facts = self._agents.facts(node).facts
        daemons = gpu_daemons_on(node, pods_on(self._client, node))
        for pod in daemons:
            if refusal := self._session.writer.evict(pod):
                raise FleetError(f"Pod/{full_name(pod)} cannot be restarted: {refusal}")
            self._progress.event(f"{node}: restarted {full_name(pod)}")
        limit = node_pod_settings(self._pool).plugin_timeout
        deadline = time.monotonic() + seconds(limit)
        while wrong := self._still_running(node, daemons) or wrong_offer(
            current_node(self._client, node), facts
        ):
            if time.monotonic() > deadline:
                cause = (
                    "its device plugin was restarted"
                    if daemons
                    else "no AMD device plugin was found on it to restart"
                )
                raise FleetError(f"after the pluginTimeout of {limit}, {wrong}; {cause}")
            self._progress.waiting(node, wrong)
            time.sleep(_POLL_SECONDS)

    def _still_running(self, node: str, daemons: list[Json]) -> str | None:
        """Where the count stays the same, the old plugin's offer would pass for the new one's."""
        old = {pod["metadata"]["uid"] for pod in daemons}
        running = (pod for pod in pods_on(self._client, node) if pod["metadata"]["uid"] in old)
        return next((f"Pod/{full_name(pod)} is still stopping" for pod in running), None)

    def _ask(self, node: str, *operations: Json) -> Json:
        self._session.check()
        return dict(self._agents.change(node, this_holder(operator(), now()), *operations))


def _operations(tuning: HostTuning, trial: bool) -> list[Json]:
    tune = {"op": "tune", "wanted": msgspec.to_builtins(tuning.wanted), "trial": trial}
    return [tune, {"op": "forget", "purge": False}] if tuning.wanted == Settings() else [tune]
