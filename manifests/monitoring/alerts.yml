# Each rule aggregates, so that a leader and its standby raise one alert between them.
groups:
  - name: gpufleet-controller
    rules:
      - alert: GpufleetNoController
        expr: absent(gpufleet_controller_leader == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No gpufleet controller is leading, so nothing is repaired.
      - alert: GpufleetDocumentsBroken
        expr: min(gpufleet_documents_valid) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            The documents on disk are broken. The last good ones stay in force; see `gpufleet validate`.
      - alert: GpufleetDocumentMissing
        expr: max by (pool, deployment) (gpufleet_deployment_document_missing) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.deployment }} runs on with no document. Restore it, or run `gpufleet apply --prune`.
      - alert: GpufleetEverythingLooksDead
        expr: max(gpufleet_controller_suspects_itself) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: >-
            Nearly every replica looks dead, so the controller restarts none. Check its network first.
      - alert: GpufleetRestartBudgetSpent
        expr: min(gpufleet_restart_budget_remaining) == 0 and on () gpufleet_replica_state{state="hung"}
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Replicas are hung, and the controller has no restart left in its budget.
      - alert: GpufleetReconcileFailing
        expr: max by (pool) (increase(gpufleet_reconcile_errors_total[15m])) >= 2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Pool {{ $labels.pool }} cannot be reconciled; see the controller's log.
      - alert: GpufleetDrift
        expr: max by (pool, kind) (gpufleet_pool_drift_steps) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: >-
            Pool {{ $labels.pool }} has differed from its documents for an hour ({{ $labels.kind }}); see
            `gpufleet plan`.
      - alert: GpufleetDecisionPending
        expr: max by (pool) (gpufleet_pool_pending_decisions) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Pool {{ $labels.pool }} waits for a person; see `gpufleet plan`.
      - alert: GpufleetPoolUnreachable
        expr: max by (pool) (gpufleet_pool_reachable) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Pool {{ $labels.pool }} does not answer.
      - alert: GpufleetHostUnreachable
        expr: max by (pool, host) (gpufleet_host_unreachable)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Host {{ $labels.host }} does not answer.
  - name: gpufleet-serving
    rules:
      - alert: GpufleetDeploymentDown
        expr: >-
          max by (pool, deployment) (gpufleet_deployment_replicas_ready) == 0
          and max by (pool, deployment) (gpufleet_deployment_replicas_desired) > 0
          and on (pool, deployment) gpufleet_deployment_info
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.deployment }} has no ready replica."
      - alert: GpufleetReplicasMissing
        expr: >-
          max by (pool, deployment) (gpufleet_deployment_replicas_ready)
          < max by (pool, deployment) (gpufleet_deployment_replicas_desired)
        for: 45m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.deployment }} has too few ready replicas."
      - alert: GpufleetReplicaUnhealthy
        expr: >-
          max by (pool, deployment, replica) (gpufleet_replica_state{state=~"hung|failed|down|unknown"})
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.replica }} does not serve; see `gpufleet status` or `gpufleet check`."
      - alert: GpufleetReplicaRestarting
        expr: max by (pool, deployment, replica) (increase(gpufleet_replica_restarts_total[1h])) >= 3
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.replica }} has restarted three times in an hour."
      - alert: GpufleetRolloutRejected
        expr: >-
          max by (pool, deployment, revision, verdict) (gpufleet_rollout_info{verdict=~"failed|inconclusive"})
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: >-
            Revision {{ $labels.revision }} of {{ $labels.deployment }} was not rolled out; see `gpufleet
            history`.
      - alert: GpufleetSloMissed
        expr: >-
          min by (pool, deployment, load_test, concurrency) (gpufleet_bench_slo_met
          and gpufleet_bench_valid == 1) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.deployment }} misses the SLO of {{ $labels.load_test }} at concurrency {{
            $labels.concurrency }}.
      - alert: GpufleetLoadTestFailing
        expr: max by (pool, deployment) (increase(gpufleet_monitor_runs_total{outcome="failed"}[2h])) >= 2
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The scheduled load test of {{ $labels.deployment }} fails; see the controller's log.
  - name: gpufleet-gpus
    rules:
      - alert: GpufleetGpuWedged
        expr: max by (pool, host, replicas) (gpufleet_gpu_quarantined)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: >-
            A GPU of {{ $labels.host }} is wedged and out of placement. Resetting its hive stops: {{
            $labels.replicas }}. Drain the host, reset it, then undrain it.
      - alert: GpufleetGpuMissing
        expr: max by (pool, host, gpu) (gpufleet_gpu_missing) == 1
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: GPU {{ $labels.gpu }} of {{ $labels.host }} is gone.
      - alert: GpufleetGpuUncorrectableErrors
        expr: >-
          max by (pool, host, gpu) (increase(gpufleet_gpu_ras_errors_total{severity="uncorrectable"}[2h])) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: GPU {{ $labels.gpu }} of {{ $labels.host }} has new uncorrectable errors.
      - alert: GpufleetGpuThrottled
        expr: max by (pool, host, gpu, cause) (gpufleet_gpu_throttled{cause!="power"}) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: GPU {{ $labels.gpu }} of {{ $labels.host }} is throttled ({{ $labels.cause }}).
