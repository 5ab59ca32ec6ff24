"""Every metric of the controller, and a page of their samples. A name is for ever once released."""

from collections.abc import Iterable

from prometheus_client import Metric

PREFIX = "gpufleet_"
GAUGES = {
    "controller_info": "The controller's version, and whether it repairs or only observes.",
    "controller_leader": "1 if this copy is the one that acts, else 0.",
    "controller_suspects_itself": "1 while nearly every replica looks dead and nothing is restarted, else 0.",
    "restart_budget_remaining": "Restarts that the controller may still order in the present ten minutes.",
    "documents_valid": "1 if the documents on disk are in force, 0 if the last good ones are.",
    "pool_reachable": "1 if the pool answered when last asked, else 0.",
    "pool_drift_steps": "Steps that would make the pool match its documents.",
    "pool_pending_decisions": "Matters that wait for a person, such as a reboot.",
    "reconcile_last_success_timestamp_seconds": "When the pool was last reconciled without an error.",
    "host_unreachable": "1 for each host that does not answer.",
    "host_drained": "1 for each host that is out of service.",
    "host_profile_trial_info": "The latest trial of a HostProfile, and its verdict.",
    "deployment_info": "The last good revision.",
    "deployment_pinned": "1 while a rollback holds the deployment at an older revision, else 0.",
    "deployment_document_missing": "1 while the deployment runs on after its document has gone, else 0.",
    "deployment_replicas_desired": "Replicas that there should be.",
    "deployment_replicas_ready": "Replicas that are ready, without canaries.",
    "rollout_info": "The latest rollout, and its verdict.",
    "rollout_start_timestamp_seconds": "When the latest rollout began.",
    "rollout_gate_info": "Each gate of the latest rollout, and its verdict.",
    "replica_info": "Where a replica runs, and its revision.",
    "replica_state": "1, with the replica's present state as a label.",
    "replica_requests_running": "Requests that the engine works on.",
    "replica_requests_waiting": "Requests in the engine's queue.",
    "replica_kv_cache_usage_ratio": "The share of the KV cache that is in use.",
    "gpu_info": "A GPU's product and hive.",
    "gpu_missing": "1 if a GPU that was seen before, or belongs to a replica, is gone, else 0.",
    "gpu_quarantined": "1 for each GPU out of placement, with the replicas that its reset would stop.",
    "gpu_power_watts": "Power draw.",
    "gpu_power_cap_watts": "Power cap.",
    "gpu_temperature_celsius": "Temperature, at the junction where there are several sensors.",
    "gpu_clock_hertz": "Shader clock.",
    "gpu_busy_ratio": "The share of time that it computes.",
    "gpu_memory_used_bytes": "Memory in use.",
    "gpu_throttled": "1 if this cause holds its clock down, else 0.",
    "monitor_period_seconds": "The time between scheduled load tests.",
    "monitor_last_success_timestamp_seconds": "When a scheduled load test last ran with no failure.",
}
COUNTERS = {
    "reconcile_errors_total": "Reconciles and repairs that failed.",
    "deployment_repairs_total": "Restarts and moves that the controller has carried out.",
    "replica_restarts_total": "Times that the engine was seen to have started anew, for any reason.",
    "gpu_ras_errors_total": "RAS or ECC errors since the driver was loaded.",
    "monitor_runs_total": "Scheduled load tests, by outcome.",
}
HISTOGRAMS = {
    "monitor_ttft_seconds": "Time to the first token in scheduled load tests.",
    "monitor_tpot_seconds": "A request's mean time for each later token in scheduled load tests.",
    "monitor_itl_seconds": "Time between a stream's token events in scheduled load tests.",
    "monitor_e2el_seconds": "Time to the last token in scheduled load tests.",
}
CATALOGUE = {
    name: (description, kind)
    for kind, metrics in {"gauge": GAUGES, "counter": COUNTERS, "histogram": HISTOGRAMS}.items()
    for name, description in metrics.items()
}


class Page:
    """Made anew for each scrape, so that no series outlives its subject."""

    def __init__(self) -> None:
        self._families: dict[str, Metric] = {}

    def add(self, name: str, labels: dict[str, str], value: float | None, suffix: str = "") -> None:
        """What is unknown gets no sample."""
        if value is not None:
            if name not in self._families:
                self._families[name] = Metric(PREFIX + name.removesuffix("_total"), *CATALOGUE[name])
            self._families[name].add_sample(PREFIX + name + suffix, labels, value)

    def merge(self, families: Iterable[Metric]) -> None:
        for family in (family for family in families if family.samples):
            own = self._families.setdefault(
                family.name, Metric(family.name, family.documentation, family.type)
            )
            own.samples += family.samples

    def collect(self) -> Iterable[Metric]:
        return self._families.values()
