# promtool test rules alerts.test.yml. In each case all is well for 40 minutes, and then it is not.
rule_files: [../../manifests/monitoring/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - series: 'gpufleet_controller_leader{job="gpufleet"}'
        values: 1x39 0x80
    alert_rule_test:
      - {alertname: GpufleetNoController, eval_time: 39m}
      - alertname: GpufleetNoController
        eval_time: 110m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No gpufleet controller is leading, so nothing is repaired.
  - interval: 1m
    input_series:
      - series: 'gpufleet_documents_valid'
        values: 1x39 0x80
    alert_rule_test:
      - {alertname: GpufleetDocumentsBroken, eval_time: 39m}
      - alertname: GpufleetDocumentsBroken
        eval_time: 110m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: >-
                The documents on disk are broken. The last good ones stay in force; see `gpufleet validate`.
  - interval: 1m
    input_series:
      - series: 'gpufleet_deployment_document_missing{pool="rack",deployment="chat"}'
        values: 0x39 1x80
    alert_rule_test:
      - {alertname: GpufleetDocumentMissing, eval_time: 39m}
      - alertname: GpufleetDocumentMissing
        eval_time: 110m
        exp_alerts:
          - exp_labels: {pool: rack, deployment: chat, severity: warning}
            exp_annotations:
              summary: chat runs on with no document. Restore it, or run `gpufleet apply --prune`.
  - interval: 1m
    input_series:
      - series: 'gpufleet_controller_suspects_itself'
        values: 0x39 1x80
    alert_rule_test:
      - {alertname: GpufleetEverythingLooksDead, eval_time: 39m}
      - alertname: GpufleetEverythingLooksDead
        eval_time: 110m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: >-
                Nearly every replica looks dead, so the controller restarts none. Check its network first.
  - interval: 1m
    input_series:
      - series: 'gpufleet_restart_budget_remaining'
        values: 1x39 0x80
      - series: 'gpufleet_replica_state{pool="rack",deployment="chat",replica="chat-0",state="hung"}'
        values: 1x120
    alert_rule_test:
      - {alertname: GpufleetRestartBudgetSpent, eval_time: 39m}
      - alertname: GpufleetRestartBudgetSpent
        eval_time: 110m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Replicas are hung, and the controller has no restart left in its budget.
  - interval: 1m
    input_series:
      - series: 'gpufleet_reconcile_errors_total{pool="rack"}'
        values: 0x39 0+1x80
    alert_rule_test:
      - {alertname: GpufleetReconcileFailing, eval_time: 39m}
      - alertname: GpufleetReconcileFailing
        eval_time: 110m
        exp_alerts:
          - exp_labels: {pool: rack, severity: warning}
            exp_annotations:
              summary: Pool rack cannot be reconciled; see the controller's log.
  - interval: 1m
    input_series:
      - series: 'gpufleet_pool_drift_steps{pool="rack",kind="host"}'
        values: 0x39 1x80
    alert_rule_test:
      - {alertname: GpufleetDrift, eval_time: 39m}
      - alertname: GpufleetDrift
        eval_time: 110m
        exp_alerts:
          - exp_labels: {pool: rack, kind: host, severity: warning}
            exp_annotations:
              summary: Pool rack has differed from its documents for an hour (host); see `gpufleet plan`.
  - interval: 1m
    input_series:
      - series: 'gpufleet_pool_pending_decisions{pool="rack"}'
        values: 0x39 1x80
    alert_rule_test:
      - {alertname: GpufleetDecisionPending, eval_time: 39m}
      - alertname: GpufleetDecisionPending
        eval_time: 110m
        exp_alerts:
          - exp_labels: {pool: rack, severity: warning}
            exp_annotations:
              summary: Pool rack waits for a person; see `gpufleet plan`.
  - interval: 1m
    input_series:
      - series: 'gpufleet_pool_reachable{pool="rack"}'
        values: 1x39 0x80
    alert_rule_test:
      - {alertname: GpufleetPoolUnreachable, eval_time: 39m}
      - alertname: GpufleetPoolUnreachable
        eval_time: 110m
        exp_alerts:
          - exp_labels: {pool: rack, severity: critical}
            exp_annotations:
              summary: Pool rack does not answer.
  - interval: 1m
    input_series:
      - series: 'gpufleet_host_unreachable{pool="rack",host="n1"}'
        values: _x40 1x80
    alert_rule_test:
      - {alertname: GpufleetHostUnreachable, eval_time: 39m}
      - alertname: GpufleetHostUnreachable
        eval_time: 110m
        exp_alerts:
          - exp_labels: {pool: rack, host: n1, severity: warning}
            exp_annotations:
              summary: Host n1 does not answer.
  - interval: 1m
    input_series:
      - series: 'gpufleet_deployment_replicas_ready{pool="rack",deployment="chat"}'
        values: 1x39 0x80
      - series: 'gpufleet_deployment_replicas_desired{pool="rack",deployment="chat"}'
        values: 1x120
      - series: 'gpufleet_deployment_info{pool="rack",deployment="chat"}'
        values: 1x120
    alert_rule_test:
      - {alertname: GpufleetDeploymentDown, eval_time: 39m}
      - alertname: GpufleetDeploymentDown
        eval_time: 110m
        exp_alerts:
          - exp_labels: {pool: rack, deployment: chat, severity: critical}
            exp_annotations:
              summary: chat has no ready replica.
  - interval: 1m
    input_series:
      - series: 'gpufleet_deployment_replicas_ready{pool="rack",deployment="chat"}'
        values: 2x39 1x80
      - series: 'gpufleet_deployment_replicas_desired{pool="rack",deployment="chat"}'
        values: 2x120
    alert_rule_test:
      - {alertname: GpufleetReplicasMissing, eval_time: 39m}
      - alertname: GpufleetReplicasMissing
        eval_time: 110m
        exp_alerts:
          - exp_labels: {pool: rack, deployment: chat, severity: warning}
            exp_annotations:
              summary: chat has too few ready replicas.
  - interval: 1m
    input_series:
      - series: 'gpufleet_replica_state{pool="rack",deployment="chat",replica="chat-0",state="ready"}'
        values: 1x39 stale
      - series: 'gpufleet_replica_state{pool="rack",deployment="chat",replica="chat-0",state="hung"}'
        values: _x40 1x80
    alert_rule_test:
      - {alertname: GpufleetReplicaUnhealthy, eval_time: 39m}
      - alertname: GpufleetReplicaUnhealthy
        eval_time: 110m
        exp_alerts:
          - exp_labels: {pool: rack, deployment: chat, replica: chat-0, severity: warning}
            exp_annotations:
              summary: chat-0 does not serve; see `gpufleet status` or `gpufleet check`.
  - interval: 1m
    input_series:
      - series: 'gpufleet_replica_restarts_total{pool="rack",deployment="chat",replica="chat-0"}'
        values: 0x19 1x20 2+1x80
    alert_rule_test:
      - {alertname: GpufleetReplicaRestarting, eval_time: 39m}
      - alertname: GpufleetReplicaRestarting
        eval_time: 110m
        exp_alerts:
          - exp_labels: {pool: rack, deployment: chat, replica: chat-0, severity: warning}
            exp_annotations:
              summary: chat-0 has restarted three times in an hour.
  - interval: 1m
    input_series:
      - series: 'gpufleet_rollout_info{pool="rack",deployment="chat",revision="r1-a",verdict="good"}'
        values: 1x39 stale
      - series: 'gpufleet_rollout_info{pool="rack",deployment="chat",revision="r1-b",verdict="failed"}'
        values: _x40 1x80
    alert_rule_test:
      - {alertname: GpufleetRolloutRejected, eval_time: 39m}
      - alertname: GpufleetRolloutRejected
        eval_time: 110m
        exp_alerts:
          - exp_labels: {pool: rack, deployment: chat, revision: r1-b, verdict: failed, severity: warning}
            exp_annotations:
              summary: Revision r1-b of chat was not rolled out; see `gpufleet history`.
  - interval: 1m
    input_series:
      - series: 'gpufleet_bench_slo_met{pool="rack",deployment="chat",load_test="short",concurrency="8"}'
        values: 1x39 0x80
      - series: 'gpufleet_bench_valid{pool="rack",deployment="chat",load_test="short",concurrency="8"}'
        values: 1x120
    alert_rule_test:
      - {alertname: GpufleetSloMissed, eval_time: 39m}
      - alertname: GpufleetSloMissed
        eval_time: 110m
        exp_alerts:
          - exp_labels: {pool: rack, deployment: chat, load_test: short, concurrency: "8", severity: warning}
            exp_annotations:
              summary: chat misses the SLO of short at concurrency 8.
  - interval: 1m
    input_series:
      - series: 'gpufleet_monitor_runs_total{pool="rack",deployment="chat",outcome="failed"}'
        values: 0x39 0+1x80
      - series: 'gpufleet_monitor_runs_total{pool="rack",deployment="chat",outcome="skipped"}'
        values: 0+1x120
    alert_rule_test:
      - {alertname: GpufleetLoadTestFailing, eval_time: 39m}
      - alertname: GpufleetLoadTestFailing
        eval_time: 110m
        exp_alerts:
          - exp_labels: {pool: rack, deployment: chat, severity: warning}
            exp_annotations:
              summary: The scheduled load test of chat fails; see the controller's log.
  - interval: 1m
    input_series:
      - series: 'gpufleet_gpu_quarantined{pool="rack",host="n1",gpu="g0",replicas="chat-0 chat-1"}'
        values: _x40 1x80
    alert_rule_test:
      - {alertname: GpufleetGpuWedged, eval_time: 39m}
      - alertname: GpufleetGpuWedged
        eval_time: 110m
        exp_alerts:
          - exp_labels: {pool: rack, host: n1, replicas: chat-0 chat-1, severity: critical}
            exp_annotations:
              summary: >-
                A GPU of n1 is wedged and out of placement. Resetting its hive stops: chat-0 chat-1. Drain the
                host, reset it, then undrain it.
  - interval: 1m
    input_series:
      - series: 'gpufleet_gpu_missing{pool="rack",host="n1",gpu="g0"}'
        values: 0x39 1x80
    alert_rule_test:
      - {alertname: GpufleetGpuMissing, eval_time: 39m}
      - alertname: GpufleetGpuMissing
        eval_time: 110m
        exp_alerts:
          - exp_labels: {pool: rack, host: n1, gpu: g0, severity: critical}
            exp_annotations:
              summary: GPU g0 of n1 is gone.
  - interval: 1m
    input_series:
      - series: 'gpufleet_gpu_ras_errors_total{pool="rack",host="n1",gpu="g0",severity="uncorrectable"}'
        values: 0x39 1x80
      - series: 'gpufleet_gpu_ras_errors_total{pool="rack",host="n1",gpu="g0",severity="correctable"}'
        values: 0+1x120
    alert_rule_test:
      - {alertname: GpufleetGpuUncorrectableErrors, eval_time: 39m}
      - alertname: GpufleetGpuUncorrectableErrors
        eval_time: 110m
        exp_alerts:
          - exp_labels: {pool: rack, host: n1, gpu: g0, severity: critical}
            exp_annotations:
              summary: GPU g0 of n1 has new uncorrectable errors.
  - interval: 1m
    input_series:
      - series: 'gpufleet_gpu_throttled{pool="rack",host="n1",gpu="g0",cause="thermal"}'
        values: 0x39 1x80
      - series: 'gpufleet_gpu_throttled{pool="rack",host="n1",gpu="g0",cause="power"}'
        values: 1x120
    alert_rule_test:
      - {alertname: GpufleetGpuThrottled, eval_time: 39m}
      - alertname: GpufleetGpuThrottled
        eval_time: 110m
        exp_alerts:
          - exp_labels: {pool: rack, host: n1, gpu: g0, cause: thermal, severity: warning}
            exp_annotations:
              summary: GPU g0 of n1 is throttled (thermal).
