"""One apply, destroy or drain on a Kubernetes pool, while it holds the lock."""

import dataclasses
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus

from msgspec.structs import replace

from gpufleet.model.errors import FleetError, InputError
from gpufleet.model.plan import Failure, Outcome
from gpufleet.model.record import DeploymentRecord, Pins
from gpufleet.plan.cluster.deployments import DeploymentPlan, SecretValues, plan_objects
from gpufleet.plan.cluster.maintenance import forecast
from gpufleet.plan.cluster.names import key_of
from gpufleet.plan.cluster.planner import ClusterPlan
from gpufleet.plan.cluster.snapshot import Snapshot
from gpufleet.plan.cluster.writes import Write, scaled_down
from gpufleet.plan.goal import Goal
from gpufleet.plan.history import begin_rollout, finish_rollout
from gpufleet.rollout.cluster.nodes import NodeWork
from gpufleet.rollout.cluster.pinning import Pinner
from gpufleet.rollout.cluster.rolling import Roller
from gpufleet.rollout.driver import Progress, now, operator
from gpufleet.targets.cluster.client import ApiError
from gpufleet.targets.cluster.observe import observe
from gpufleet.targets.cluster.session import Session

_INVALID = (HTTPStatus.BAD_REQUEST, HTTPStatus.UNPROCESSABLE_ENTITY, HTTPStatus.INTERNAL_SERVER_ERROR)


class Run:
    def __init__(
        self,
        goal: Goal,
        snapshot: Snapshot,
        planned: ClusterPlan,
        secrets: SecretValues,
        session: Session,
        progress: Progress,
    ) -> None:
        self._goal, self._snapshot, self._planned, self._secrets = goal, snapshot, planned, secrets
        self._session, self._progress = session, progress
        self._plans = {plan.name: plan for plan in planned.objects.changing}
        self._failed: dict[str, Failure] = {}  # by deployment

    def carry_out(self) -> Outcome:
        self._try_dry()
        self._record_intent()
        self._write_secrets()
        self._pin()
        self._begin()
        failures = self._remove() or self._work_on_nodes()
        if failures:
            self._failed = dict.fromkeys(self._plans, failures[0]) | self._failed
        else:
            self._failed |= self._roller().roll(self._remaining())
        self._finish(nodes_are_done=not failures)
        failures = list(dict.fromkeys([*failures, *self._failed.values()]))
        return Outcome(failures=tuple(failures), decisions=self._planned.plan.decisions)

    def _try_dry(self) -> None:
        """A pod that the API server refuses is found before anything has changed."""

        def try_one(write: Write) -> None:
            try:
                self._session.client.apply(write.body, dry_run=True)
            except ApiError as error:
                raise InputError(str(error)) if error.status in _INVALID else error from None

        writes = (write for plan in self._plans.values() for write in plan.writes)
        with ThreadPoolExecutor(8) as threads:
            list(threads.map(try_one, (write for write in writes if write.body["kind"] == "Deployment")))

    def _record_intent(self) -> None:
        """Every object and node is in the record before it is touched, so that a crash orphans nothing."""
        maintenance = self._planned.maintenance
        recorded = {name: self._recorded(name) for name in self._plans}
        self._save(
            {
                name: replace(each, objects=tuple(sorted({*each.objects, *self._plans[name].keys})))
                for name, each in recorded.items()
            },
            drained=maintenance.drained,
            tuned=tuple(sorted(maintenance.tuned)),
        )

    def _write_secrets(self) -> None:
        written = {}
        for write in (plan.secret for plan in self._plans.values() if plan.secret):
            written[key_of(write.body)] = self._session.write(write.body)
            self._progress.event(f"{write.step.subject}: written")
        self._snapshot = dataclasses.replace(self._snapshot, objects=self._snapshot.objects | written)

    def _pin(self) -> None:
        pinner = Pinner(self._session, self._goal, self._snapshot.secrets, self._progress)
        found = pinner.find(list(self._plans.values()))
        self._failed |= {
            name: Failure(subject=name, message=str(error))
            for name, error in found.items()
            if isinstance(error, FleetError)
        }
        self._save(
            {
                name: replace(self._recorded(name), pins=pins)
                for name, pins in found.items()
                if isinstance(pins, Pins)
            }
        )
        if self._plans:
            self._snapshot = dataclasses.replace(self._snapshot, record=self._session.record)
            self._plan_again(forecast(self._snapshot, self._planned.maintenance))

    def _begin(self) -> None:
        self._save(
            {
                name: begin_rollout(self._recorded(name), plan.launches, by=operator(), now=now())
                for name, plan in self._plans.items()
            }
        )

    def _remove(self) -> list[Failure]:
        removals = self._planned.objects.removals
        failed = self._roller().roll(removals)
        gone = {plan.name for plan in removals} - failed.keys()
        record = self._session.record
        self._session.save(
            replace(
                record,
                deployments={name: each for name, each in record.deployments.items() if name not in gone},
            )
        )
        return list(failed.values())

    def _work_on_nodes(self) -> list[Failure]:
        plans = self._planned.maintenance.nodes
        if not plans:
            return []
        if any(plan.evicted for plan in plans):
            self._shrink()
        work = NodeWork(self._session, self._goal.pool, self._progress)
        failures = work.carry_out(plans, lambda: list(self._roller().roll(self._planned.moving).values()))
        if self._plans and not failures:
            self._snapshot = observe(self._session.client, self._goal)
            self._plan_again(self._snapshot)
            self._record_intent()
        return failures

    def _shrink(self) -> None:
        """Replicas that have no place afterwards would use up their disruption budget for ever."""
        for plan in self._remaining():
            for share in (share for share in plan.shares if share.count < share.live_count):
                self._session.writer.apply(scaled_down(share))
            for write in (write for write in plan.writes if write.body["kind"] == "PodDisruptionBudget"):
                self._session.write(write.body)

    def _plan_again(self, snapshot: Snapshot) -> None:
        """With what could not be known before: pins, the Secrets' identities, and what tuned nodes offer."""
        planned = plan_objects(self._goal, snapshot, self._secrets)
        if planned.blockers:
            raise FleetError("\n".join(planned.blockers))
        self._plans = {plan.name: plan for plan in planned.deployments if plan.name in self._plans}

    def _finish(self, nodes_are_done: bool) -> None:
        finished = {}
        for name, plan in self._plans.items():
            if failure := self._failed.get(name):
                finished[name] = finish_rollout(
                    self._recorded(name), "failed", f"{failure.subject}: {failure.message}"
                )
            else:
                finished[name] = replace(
                    finish_rollout(self._recorded(name), "good"), objects=tuple(sorted(plan.keys))
                )
        released = self._planned.maintenance.released if nodes_are_done else set()
        self._save(finished, tuned=tuple(name for name in self._session.record.tuned if name not in released))

    def _remaining(self) -> list[DeploymentPlan]:
        return [plan for name, plan in self._plans.items() if name not in self._failed]

    def _roller(self) -> Roller:
        return Roller(self._session, self._snapshot, self._progress)

    def _recorded(self, name: str) -> DeploymentRecord:
        return self._session.record.deployments.get(name, DeploymentRecord())

    def _save(self, deployments: Mapping[str, DeploymentRecord], **fields: object) -> None:
        record = self._session.record
        self._session.save(replace(record, deployments={**record.deployments, **deployments}, **fields))
