# Alert rules for the metrics of pgmi run --metrics. Name this file under rule_files in prometheus.yml.
groups:
  - name: pgmi
    rules:
      - alert: PgmiClientGone
        # A client that has stopped exports nothing, so this looks for one that was there in the last week.
        expr: max by (job, slot) (last_over_time(pgmi_healthy[7d])) unless max by (job, slot) (pgmi_healthy)
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: No pgmi client runs for slot {{ $labels.slot }}
          description: The slot keeps WAL on the source meanwhile. pgmi status shows the last error.

      - alert: PgmiNotReplicating
        expr: pgmi_healthy == 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: The pgmi client for slot {{ $labels.slot }} keeps failing to connect
          description: Its log and pgmi status show the last error.

      - alert: PgmiSlotNearLimit
        expr: 3 * pgmi_safe_wal_bytes < pgmi_retained_wal_bytes
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: Slot {{ $labels.slot }} has less than a quarter of max_slot_wal_keep_size left
          description: If the slot is lost, every table has to be copied again. pgmi status shows what holds it back.

      - alert: PgmiBlockedByLock
        expr: pgmi_blocked_by == 1
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: Process {{ $labels.pid }} of role {{ $labels.role }} holds up slot {{ $labels.slot }}
          description: pgmi waits for its lock on {{ $labels.table }} on the target.

      - alert: PgmiLagging
        expr: pgmi_stream_lag_seconds > 60 and pgmi_falling_behind == 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: Slot {{ $labels.slot }} is more than a minute behind, and is not catching up
          description: pgmi status shows what apply waits for.

      - alert: PgmiSchemaDrift
        expr: pgmi_schema_differences > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: The schemas of slot {{ $labels.slot }} differ
          description: pgmi verify lists the differences.
