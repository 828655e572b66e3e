# Alert rules for a Prometheus that scrapes SANDLOT_METRICS_LISTEN of one region's schedulers.
# Each gauge is the maximum over them, since all report the same.
groups:
  - name: sandlot
    rules:
      - alert: SandlotMetricsAbsent
        expr: absent(sandlot_workers_live)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No scheduler is running, or none reaches PostgreSQL.
      - alert: SandlotNoWorker
        expr: max(sandlot_workers_live) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No worker sends heartbeats.
      - alert: SandlotRelayBehind
        expr: max(sandlot_outbox_lag_seconds) > 10
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Events are not reaching NATS, so operations wait.
      - alert: SandlotDiskLow
        expr: max by (worker) (sandlot_worker_disk_free_bytes / sandlot_worker_disk_total_bytes) < 0.15
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.worker }} has under 15% of its disk free."
      - alert: SandlotDiskFilling
        expr: max by (worker) (predict_linear(sandlot_worker_disk_free_bytes[1h], 4 * 3600)) < 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "At this rate the disk of {{ $labels.worker }} is full within four hours."
      - alert: SandlotMemoryLow
        expr: >-
          max by (worker) (sandlot_worker_memory_available_bytes / sandlot_worker_memory_total_bytes)
          < 0.15
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.worker }} has under 15% of its memory available."
      - alert: SandlotWorkerUnderPressure
        expr: max by (worker, resource) (sandlot_worker_pressure) == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.worker }} is short of {{ $labels.resource }}, and takes no sandboxes."
      - alert: SandlotStoreDown
        expr: max by (worker) (sandlot_worker_store_up) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.worker }} cannot use the object store, so suspends and checkpoints fail."
      - alert: SandlotCheckpointsOverdue
        # Twice the default of SANDLOT_CHECKPOINT_EVERY_S.
        expr: max(sandlot_checkpoint_age_seconds) > 1800
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A lost worker would take over 30 minutes of a sandbox's work with it.
      - alert: SandlotWebhooksBehind
        expr: max(sandlot_webhook_lag_seconds{state="active"}) > 300
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A webhook whose receiver answers is over five minutes behind.
      - alert: SandlotBackupForgotten
        expr: max(sandlot_backup_age_seconds) > 45 * 86400
        labels: {severity: warning}
        annotations:
          summary: A backup has kept its layers from collection for 45 days. See `sandlot backup ls`.
      - alert: SandlotOperationsFailing
        expr: sum by (cause) (increase(sandlot_operation_failures_total{fault="platform"}[10m])) > 3
        labels: {severity: warning}
        annotations:
          summary: "Operations are failing with {{ $labels.cause }}."
      - alert: SandlotQueueStuck
        expr: max(sandlot_queue_depth) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Sandboxes have been waiting for capacity or quota for 15 minutes.
