"""Carries out one trial: measures the old replicas, starts the canaries, and judges them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from msgspec.structs import replace

from gpufleet.engine.command import served_model, url_scheme
from gpufleet.gates.contender import Contender
from gpufleet.gates.examination import Examination
from gpufleet.host.replicas.spec import loopback_for, url_of
from gpufleet.load.server import Server
from gpufleet.model.errors import FleetError
from gpufleet.model.gates import GateResult
from gpufleet.model.hosts import Running
from gpufleet.model.launch import API_KEY_VARIABLE
from gpufleet.model.status import Endpoint
from gpufleet.plan.goal import Goal
from gpufleet.plan.hosts.replicas import Assignment, as_it_runs
from gpufleet.plan.hosts.trials import Canary, Trial
from gpufleet.rollout.driver import Progress
from gpufleet.rollout.hosts import tuning
from gpufleet.rollout.hosts.replicas import Replicas, Setback
from gpufleet.rollout.hosts.routing import Router
from gpufleet.targets.hosts import tunnel
from gpufleet.targets.hosts.session import Session

_WATCH_SECONDS = 5


@dataclass
class Findings:
    results: list[GateResult] = field(default_factory=list)
    setbacks: list[Setback] = field(default_factory=list)
    broken_hosts: dict[str, str] = field(default_factory=dict)  # where tuning failed, and why

    @property
    def passed(self) -> bool:
        clean = not self.setbacks and not self.broken_hosts
        return clean and all(each.verdict == "pass" for each in self.results)


class Gatekeeper:
    def __init__(
        self, session: Session, goal: Goal, trial: Trial, router: Router, progress: Progress
    ) -> None:
        self._session, self._goal, self._trial = session, goal, trial
        self._router, self._progress = router, progress
        self._replicas = Replicas(session, goal, progress)
        self._out_of_traffic: set[tuple[str, str]] = set()

    def carry_out(self) -> Findings:
        examinations = [(canary, self._examination(canary)) for canary in self._trial.canaries]
        findings = Findings()
        for canary, examination in examinations:
            if canary.baseline and examination.needs_baseline and self._changes(canary.baseline):
                with self._reporting(canary, examination, findings), self._baseline(canary) as old:
                    examination.measure(old)
        if findings.passed:
            self._make_way(findings)
        if findings.passed:
            stopped = {each.key for each in self._trial.displaced}
            starts = [canary.start for canary in self._trial.canaries if canary.start]
            starts = [replace(each, found=None) if each.wanted.key in stopped else each for each in starts]
            findings.setbacks += self._replicas.replace((), starts)[1]
        for canary, examination in examinations:
            if findings.passed:
                with self._reporting(canary, examination, findings):
                    findings.results += self._judge(canary, examination)
        return findings

    def _examination(self, canary: Canary) -> Examination:
        changes = (change for each in self._trial.tunings.values() for change in each.changes)
        return Examination(
            canary.wanted,
            canary.baseline.launch if canary.baseline else None,
            canary.assignment.intent.launch,
            lambda text: self._progress.waiting(_subject(canary), text),
            offline=self._goal.offline,
            like_hardware=all(change.setting != "computePartition" for change in changes),
        )

    def _changes(self, baseline: Running) -> bool:
        return baseline in self._trial.displaced or baseline.host in self._trial.tunings

    def _make_way(self, findings: Findings) -> None:
        self._router.take_out(self._trial.displaced)
        if stuck := self._replicas.stop(self._trial.displaced):
            raise FleetError("\n".join(f"{host}: {why}" for host, why in stuck.items()))
        findings.broken_hosts = tuning.tune(self._session, self._trial.tunings, self._progress, trial=True)

    def _judge(self, canary: Canary, examination: Examination) -> list[GateResult]:
        is_baseline = canary.baseline is not None and canary.start is None
        in_traffic = is_baseline and canary.assignment.key not in self._out_of_traffic
        with self._contender(canary.assignment, in_traffic) as new:
            if not canary.baseline or not examination.needs_baseline or self._changes(canary.baseline):
                return examination.judge(new)
            with self._baseline(canary) as old:
                return examination.judge(new, old)

    @contextmanager
    def _reporting(self, canary: Canary, examination: Examination, findings: Findings) -> Iterator[None]:
        try:
            yield
        except FleetError as error:
            findings.results.append(examination.inconclusive(error))
        finally:
            self._progress.waiting(_subject(canary), None)

    @contextmanager
    def _baseline(self, canary: Canary) -> Iterator[Contender]:
        """Only a load test needs it to itself. The next plan gives it back to its users."""
        baseline = canary.baseline
        assert baseline
        is_another_out = baseline not in self._trial.displaced and any(
            (each.replica.spec.deployment, each.replica.state) == (canary.wanted.name, "ready")
            for each in self._trial.displaced
        )
        if canary.wanted.load_test and not is_another_out and self._router.can_spare(baseline):
            self._router.take_out([baseline])
            self._out_of_traffic.add(baseline.key)
        with self._contender(as_it_runs(baseline), baseline.key not in self._out_of_traffic) as contender:
            yield contender

    @contextmanager
    def _contender(self, replica: Assignment, in_traffic: bool) -> Iterator[Contender]:
        """Over SSH both sides are reached through a tunnel, so that it slows both alike."""
        slot, launch = replica.slot, replica.intent.launch
        address, key = loopback_for(replica.intent.listen), self._api_key(replica)
        with self._way_to(slot.host, address, slot.port) as (address, port):
            url = url_of(url_scheme(launch), address, port)
            yield Contender(
                server=Server.of_replica(
                    slot.name, Endpoint(url=url, model=served_model(launch), api_key=key)
                ),
                in_traffic=in_traffic,
                throttling=(lambda: self._throttling(replica)) if slot.devices else None,
            )

    @contextmanager
    def _way_to(self, host: str, address: str, port: int) -> Iterator[tuple[str, int]]:
        if not self._goal.pool.ssh:
            yield address, port
            return
        with tunnel.tunnel(self._session.pool.ssh(host), address, port) as local_port:
            yield "127.0.0.1", local_port

    def _api_key(self, replica: Assignment) -> str | None:
        """From its host, because this machine may lack it, or have its successor."""
        if API_KEY_VARIABLE not in replica.intent.launch.secrets:
            return None
        key: str = self._session.ask_one(replica.slot.host, {"op": "apiKey", "name": replica.slot.name})
        return key

    def _throttling(self, replica: Assignment) -> str | None:
        gpus = sorted({device.pci for device in replica.slot.devices})
        operation = {"op": "throttling", "gpus": gpus, "seconds": _WATCH_SECONDS}
        found: str | None = self._session.ask_one(replica.slot.host, operation)
        return found


def _subject(canary: Canary) -> str:
    return f"gates of {canary.wanted.name}"
