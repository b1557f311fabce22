# For promtool test rules. In each slot but the first, one thing goes wrong.
rule_files:
  - ../../packaging/pgmi.rules.yml

tests:
  - interval: 1m
    input_series:
      - { series: 'pgmi_healthy{slot="well"}', values: 1x30 }
      - { series: 'pgmi_safe_wal_bytes{slot="well"}', values: 30x30 }
      - { series: 'pgmi_retained_wal_bytes{slot="well"}', values: 70x30 }
      - { series: 'pgmi_stream_lag_seconds{slot="well"}', values: 900x30 }
      - { series: 'pgmi_falling_behind{slot="well"}', values: 0x30 }
      - { series: 'pgmi_schema_differences{slot="well"}', values: 0x30 }
      - { series: 'pgmi_healthy{slot="gone"}', values: 1 1 stale }
      - { series: 'pgmi_healthy{slot="failing"}', values: 0x30 }
      - { series: 'pgmi_safe_wal_bytes{slot="full"}', values: 20x30 }
      - { series: 'pgmi_retained_wal_bytes{slot="full"}', values: 80x30 }
      - { series: 'pgmi_blocked_by{slot="blocked", pid="7"}', values: 1x30 }
      - { series: 'pgmi_stream_lag_seconds{slot="slow"}', values: 90x30 }
      - { series: 'pgmi_falling_behind{slot="slow"}', values: 1x30 }
      - { series: 'pgmi_schema_differences{slot="drifted"}', values: 2x30 }
    promql_expr_test:
      - expr: count by (alertname, slot) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - { labels: '{alertname="PgmiClientGone", slot="gone"}', value: 1 }
          - { labels: '{alertname="PgmiNotReplicating", slot="failing"}', value: 1 }
          - { labels: '{alertname="PgmiSlotNearLimit", slot="full"}', value: 1 }
          - { labels: '{alertname="PgmiBlockedByLock", slot="blocked"}', value: 1 }
          - { labels: '{alertname="PgmiLagging", slot="slow"}', value: 1 }
          - { labels: '{alertname="PgmiSchemaDrift", slot="drifted"}', value: 1 }
