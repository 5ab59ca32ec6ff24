"""Reads the GPUs of a pool's hosts."""

import time

from gpufleet.controller.events import log
from gpufleet.controller.pool import Drivers, PoolState

_SLOWEST_READING_SECONDS = 180


class Sensors:
    def __init__(self, pool: PoolState) -> None:
        self._pool, self._drivers = pool, Drivers()
        self._boots: dict[str, str | None] = {}

    def step(self) -> float:
        pool, spec = self._pool, self._pool.desired.goal.pool
        is_readable = spec.hardware != "cpu" and not (spec.kubernetes and spec.kubernetes.node_pods is None)
        try:
            reports = self._drivers.of(spec).facts() if is_readable else []
        except Exception:
            pool.reports = []  # an old reading would pass for a new one
            raise
        pool.known_gpus = {
            report.host: pool.known_gpus.get(report.host, set()) | {gpu.pci for gpu in report.facts.gpus}
            for report in reports
        }
        pool.reports = [report for report in reports if not report.error]
        for report in pool.reports:
            if self._boots.get(report.host, report.facts.boot_id) != report.facts.boot_id:
                log("host-rebooted", "warning", pool=pool.name, host=report.host)
                pool.reconcile_at = 0  # a GPU forgets its settings
            self._boots[report.host] = report.facts.boot_id
        # On Kubernetes a reading costs a pod on each node.
        pause = pool.settings.reconcile_interval if spec.kubernetes else pool.settings.sensor_interval
        pool.reports_expire_at = time.monotonic() + pause + _SLOWEST_READING_SECONDS
        return pause
