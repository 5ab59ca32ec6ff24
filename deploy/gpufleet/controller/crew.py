"""The four threads that look after one pool."""

from collections.abc import Mapping

from gpufleet.controller.documents import Desired, Documents
from gpufleet.controller.monitor import Monitor
from gpufleet.controller.pool import PoolState
from gpufleet.controller.reconcile import Reconciler
from gpufleet.controller.repairs import Repairs
from gpufleet.controller.replicas import Key, combined, follow
from gpufleet.controller.sensors import Sensors
from gpufleet.controller.survey import Surveyor
from gpufleet.controller.worker import Worker
from gpufleet.health.watcher import Finding
from gpufleet.host.judgement import Health

_AWAITS_ROLLOUT = Health("starting", "it waits for its turn in a rollout")
_SILENT_POOL = Health("unknown", "its pool does not answer")


class Crew:
    def __init__(self, pool: PoolState, documents: Documents, repairs: Repairs) -> None:
        retry = pool.settings.interval, pool.settings.sensor_interval
        self.pool, self.monitor, self.surveyor = pool, Monitor(pool, documents), Surveyor(pool, documents)
        self._surveying = Worker("survey", pool.name, self.surveyor.step, retry)
        self._reconciler = Reconciler(pool, documents, repairs, self._surveying.wake)
        self._reconciling = Worker("reconcile", pool.name, self._reconciler.step, retry)
        self.workers = (
            self._surveying,
            self._reconciling,
            Worker("sensors", pool.name, Sensors(pool).step, retry),
            Worker("monitor", pool.name, self.monitor.step, retry),
        )
        for worker in self.workers:
            worker.start()

    def want(self, desired: Desired) -> None:
        if desired != self.pool.desired:
            self.pool.desired, self.pool.reconcile_at = desired, 0
            self._surveying.wake()

    def take_in(self, findings: Mapping[Key, Finding]) -> None:
        pool, survey, before = self.pool, self.pool.survey, self.pool.replicas
        if survey is None:
            return
        seen = []
        for status in (replica for each in survey.status.deployments for replica in each.replicas):
            finding = findings.get(key := pool.key(status))
            if survey.is_current:
                health = combined(status, survey.began, finding)
            else:
                health = finding.health if finding else _SILENT_POOL
            if health.state == "down" and pool.is_rolling_out(status.deployment):
                health = _AWAITS_ROLLOUT
            seen.append((key, health, finding, status))
            if key in before and health.state not in (before[key].state, status.state):
                self._surveying.wake()  # only the pool can say why
        pool.replicas = follow(before, seen)

    def prompt(self) -> None:
        if self._reconciler.is_needed():
            self._reconciling.wake()

    def stop(self) -> None:
        self.pool.is_closing = True
        for worker in self.workers:
            worker.stop()
