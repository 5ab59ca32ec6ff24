"""Writes what is known of pools, replicas and GPUs onto a page of metrics."""

import time
from collections import Counter
from datetime import datetime

from gpufleet.controller.catalogue import Page
from gpufleet.controller.pool import PoolState
from gpufleet.controller.reconcile import drift
from gpufleet.controller.replicas import Replica
from gpufleet.model.facts import Gpu
from gpufleet.model.record import DeploymentRecord
from gpufleet.model.status import DeploymentStatus, PoolStatus
from gpufleet.spec.objects import ModelDeployment

_THROTTLE_CAUSES = ("power", "thermal", "other")


def write_replica(page: Page, replica: Replica) -> None:
    labels = {name: value for name, value in replica.key._asdict().items() if value}
    page.add("replica_state", {**labels, "state": replica.state}, 1)
    if status := replica.status:
        place = {"host": status.host or "", "hardware": status.hardware, "revision": status.revision or ""}
        page.add("replica_info", labels | place, 1)
    if finding := replica.finding:
        page.add("replica_restarts_total", labels, finding.restarts)
    if finding and (reading := finding.reading):
        page.add("replica_requests_running", labels, reading.total("running"))
        page.add("replica_requests_waiting", labels, reading.total("waiting"))
        page.add("replica_kv_cache_usage_ratio", labels, reading.kv_usage)


def write_pool(page: Page, pool: PoolState) -> None:
    labels, survey, plan = {"pool": pool.name}, pool.survey, pool.plan if pool.leads() else None
    page.add("pool_reachable", labels, bool(survey and survey.is_current) if pool.was_asked else None)
    page.add("reconcile_errors_total", labels, pool.reconcile_errors)
    page.add("reconcile_last_success_timestamp_seconds", labels, pool.reconciled_at if pool.leads() else None)
    if plan and not plan.blockers:
        tunings = sum(step.action == "tune" for step in plan.steps)
        page.add("pool_drift_steps", {**labels, "kind": "host"}, tunings)
        page.add("pool_drift_steps", {**labels, "kind": "workload"}, len(drift(plan)) - tunings)
        page.add("pool_pending_decisions", labels, len(plan.decisions))
    _write_deployments(page, pool)
    if time.monotonic() < pool.reports_expire_at:
        _write_gpus(page, pool)
    if survey:
        _write_hosts(page, pool, survey.status)


def _write_deployments(page: Page, pool: PoolState) -> None:
    status = pool.survey.status if pool.survey else PoolStatus(deployments=())
    found = {each.name: each for each in status.deployments}
    ready = Counter(key.deployment for key, replica in pool.replicas.items() if _counts_as_ready(replica))
    for deployment in pool.deployments:
        name, labels = deployment.name, {"pool": pool.name, "deployment": deployment.name}
        page.add("deployment_replicas_desired", labels, _desired_count(deployment, found.get(name)))
        page.add("deployment_document_missing", labels, name in pool.desired.vanished)
        page.add("deployment_repairs_total", labels, pool.repairs[name])
        page.add("deployment_replicas_ready", labels, ready[name] if name in found else None)
        if record := status.record.deployments.get(name):
            _write_history(page, labels, record)


def _counts_as_ready(replica: Replica) -> bool:
    is_kept_from_users = replica.status and replica.status.state == "ready" and not replica.status.routed
    return replica.state == "ready" and not is_kept_from_users


def _desired_count(deployment: ModelDeployment, status: DeploymentStatus | None) -> int | None:
    if isinstance(deployment.replicas, str):  # the pool or an autoscaler decides
        return sum(replica.state != "draining" for replica in status.replicas) if status else None
    return deployment.replicas if isinstance(deployment.replicas, int) else sum(deployment.replicas.values())


def _write_history(page: Page, labels: dict[str, str], record: DeploymentRecord) -> None:
    page.add("deployment_pinned", labels, record.pinned is not None)
    if record.last_good:
        page.add("deployment_info", {**labels, "revision": record.last_good.revision}, 1)
    if latest := record.latest:
        page.add("rollout_info", {**labels, "revision": latest.revision, "verdict": latest.verdict}, 1)
        page.add(
            "rollout_start_timestamp_seconds", labels, datetime.fromisoformat(latest.started_at).timestamp()
        )
        verdicts = {(each.gate, each.hardware): each.verdict for each in latest.gates}
        for (gate, hardware), verdict in verdicts.items():
            page.add(
                "rollout_gate_info", {**labels, "gate": gate, "hardware": hardware, "verdict": verdict}, 1
            )


def _write_hosts(page: Page, pool: PoolState, status: PoolStatus) -> None:
    for name, hosts in (("host_unreachable", status.unreachable), ("host_drained", status.drained)):
        for host in hosts:
            page.add(name, {"pool": pool.name, "host": host}, 1)
    for trial in status.record.settings[-1:]:
        page.add(
            "host_profile_trial_info", {"pool": pool.name, "host": trial.host, "verdict": trial.verdict}, 1
        )
    wedged = [(host, pci) for host, addresses in status.record.quarantined.items() for pci in addresses]
    # On Kubernetes the device plugin chooses the GPUs, so a whole node is taken out.
    wedged += [(node, "all") for node, why in status.drained.items() if why.startswith("quarantined")]
    for host, pci in wedged:
        labels = {"pool": pool.name, "host": host, "gpu": pci}
        page.add("gpu_quarantined", {**labels, "replicas": " ".join(pool.hive_mates(host, [pci]))}, 1)


def _write_gpus(page: Page, pool: PoolState) -> None:
    expected = {host: set(addresses) for host, addresses in pool.known_gpus.items()}
    for replica in pool.statuses():
        expected.setdefault(replica.host or "", set()).update(replica.pci)
    for report in pool.reports:
        gpus = {gpu.pci: gpu for gpu in report.facts.gpus}
        for pci in sorted(expected.get(report.host, set()).union(gpus)):
            labels, gpu = {"pool": pool.name, "host": report.host, "gpu": pci}, gpus.get(pci)
            page.add("gpu_missing", labels, not (gpu and (gpu.devices or gpu.mig)))
            if gpu:
                _write_gpu(page, labels, gpu)


def _write_gpu(page: Page, labels: dict[str, str], gpu: Gpu) -> None:
    page.add("gpu_info", {**labels, "product": gpu.product or "", "hive": gpu.hive or ""}, 1)
    page.add("gpu_power_watts", labels, gpu.power_watts)
    page.add("gpu_power_cap_watts", labels, gpu.power_cap_watts)
    page.add("gpu_temperature_celsius", labels, gpu.temperature_celsius)
    page.add("gpu_clock_hertz", labels, gpu.shader_clock_mhz and gpu.shader_clock_mhz * 1e6)
    page.add("gpu_busy_ratio", labels, gpu.busy_percent and gpu.busy_percent / 100)
    page.add("gpu_memory_used_bytes", labels, gpu.vram_used_bytes)
    page.add("gpu_ras_errors_total", {**labels, "severity": "correctable"}, gpu.correctable_errors)
    page.add("gpu_ras_errors_total", {**labels, "severity": "uncorrectable"}, gpu.uncorrectable_errors)
    for cause in _THROTTLE_CAUSES:
        page.add(
            "gpu_throttled",
            {**labels, "cause": cause},
            None if gpu.throttling is None else cause in gpu.throttling,
        )
