"""One apply, destroy or drain on a pool of hosts, from taking the lock to giving it back."""

import msgspec
from msgspec.structs import replace

from gpufleet.host.files import Json
from gpufleet.model.errors import FleetError
from gpufleet.model.hosts import Observation
from gpufleet.model.plan import Failure, Outcome
from gpufleet.model.record import Record
from gpufleet.plan.goal import Goal
from gpufleet.plan.history import begin_rollout, finish_rollout
from gpufleet.plan.hosts.planner import HostsPlan, plan_hosts
from gpufleet.plan.hosts.schedule import Wave
from gpufleet.plan.hosts.settings import TUNING_FAILED, is_disruptive
from gpufleet.rollout.driver import Progress, now, operator
from gpufleet.rollout.hosts import fetching, replicas, tuning
from gpufleet.targets.hosts.session import Session


class Run:
    def __init__(
        self, goal: Goal, observation: Observation, planned: HostsPlan, session: Session, progress: Progress
    ) -> None:
        self._goal, self._observation, self._planned = goal, observation, planned
        self._session, self._progress = session, progress
        self._failures: list[Failure] = []
        self._failed: dict[str, str] = {}  # the deployments whose later steps are skipped, and why
        self._newly_drained: dict[str, str] = {}

    def carry_out(self) -> Outcome:
        with self._session.locked(operator(), now()):
            self._fetch()
            self._begin()
            for wave in self._planned.waves:
                if not self._run_wave(wave):
                    break
            self._finish()
        return Outcome(failures=tuple(self._failures), decisions=self._planned.plan.decisions)

    def _fetch(self) -> None:
        """Nothing is recorded or stopped until every host has what it needs."""
        pins = fetching.find_pins(self._session, self._goal, self._planned, self._progress)
        stored = self._observation.record
        deployments = {
            name: replace(
                stored.deployments.get(name, replace(each, slots=())), pins=pins.get(name, each.pins)
            )
            for name, each in self._planned.record.deployments.items()
        }
        pinned = replace(stored, deployments=stored.deployments | deployments)
        self._planned = plan_hosts(self._goal, self._observation, pinned)
        fetching.prepare(self._session, self._goal, self._planned, self._progress)

    def _begin(self) -> None:
        record = self._planned.record
        begun = {
            name: begin_rollout(record.deployments[name], launches, by=operator(), now=now())
            for name, launches in self._planned.launches.items()
        }
        if failed := self._session.write_record(replace(record, deployments=record.deployments | begun)):
            raise FleetError(
                "\n".join(f"{host}: the record was not written: {why}" for host, why in failed.items())
            )

    def _run_wave(self, wave: Wave) -> bool:
        """Returns whether the run may go on."""
        removals = [each for each in wave.removals if each.found.spec.deployment not in self._failed]
        starts = [each for each in wave.starts if each.wanted.deployment not in self._failed]
        disrupted = [host for host, each in wave.tunings.items() if is_disruptive(each)]
        if wave.tunings:
            stuck = replicas.stop(self._session, removals, starts, self._progress)
            if failed := stuck or tuning.tune(self._session, wave.tunings, self._progress):
                self._newly_drained = {host: TUNING_FAILED + failed[host] for host in disrupted}
                note = "; it stays drained until `undrain`" if disrupted else ""
                return self._abort(
                    [Failure(subject=host, message=why + note) for host, why in failed.items()]
                )
            removals = []
        for deployment, failure in replicas.replace(
            self._session, self._goal.pool, removals, starts, self._progress
        ):
            self._failures.append(failure)
            self._failed.setdefault(deployment, f"{failure.subject}: {failure.message}")
        if disrupted and self._failed:
            self._newly_drained = dict.fromkeys(disrupted, TUNING_FAILED + next(iter(self._failed.values())))
            return self._abort([Failure(subject=disrupted[0], message="it stays drained until `undrain`")])
        return True

    def _abort(self, failures: list[Failure]) -> bool:
        self._failures += failures
        reason = f"{failures[0].subject}: {failures[0].message}"
        self._failed = dict.fromkeys(self._planned.launches, reason) | self._failed
        return False

    def _finish(self) -> None:
        record = self._session.record
        finished = {
            name: finish_rollout(
                record.deployments[name], "failed" if name in self._failed else "good", self._failed.get(name)
            )
            for name in self._planned.launches
        }
        record = replace(
            record, deployments=record.deployments | finished, drained=record.drained | self._newly_drained
        )
        failed = self._session.close(record, dict.fromkeys(self._session.hosts, self._last_operation(record)))
        self._failures += (Failure(subject=host, message=why) for host, why in failed.items())

    def _last_operation(self, record: Record) -> Json:
        # While a host is away the record must stay, for that host to learn from on its return.
        is_over = self._goal.destroy is not None and not record.deployments
        if is_over and not self._failures and not self._observation.unreachable:
            return {"op": "forget", "purge": self._goal.purge}
        kept = [
            rollout
            for each in record.deployments.values()
            for rollout in (*each.history[-1:], *[old for old in each.history if old.verdict == "good"][-2:])
        ]
        installs = [
            launch.install for rollout in kept for launch in rollout.launches.values() if launch.install
        ]
        return {"op": "tidy", "keep": msgspec.to_builtins(installs)}
