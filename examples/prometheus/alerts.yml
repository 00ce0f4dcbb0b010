# Alert rules for cistern. The thresholds suit a pool whose callers expect a connection within milliseconds.
groups:
  - name: cistern
    rules:
      - alert: CisternSaturated
        expr: >
          rate(cistern_connection_busy_seconds_total[2m]) / cistern_max_connections > 0.9
          and rate(cistern_wait_duration_seconds_sum[2m]) / rate(cistern_wait_duration_seconds_count[2m]) > 0.05
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "Pool {{ $labels.pool }} is full, and its callers wait"

      - alert: CisternTimeouts
        expr: >
          (rate(cistern_timeouts_total[2m]) + rate(cistern_rejected_total[2m]))
          / rate(cistern_arrivals_total[2m]) > 0.01
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "Over 1% of the callers of pool {{ $labels.pool }} time out or are refused"

      - alert: CisternLeaks
        expr: increase(cistern_leaks_total[10m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "Connections of pool {{ $labels.pool }} are held and not used; the console says where"

      - alert: CisternPolicyErrors
        expr: cistern_policy_failing == 1 or increase(cistern_policy_errors_total[10m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "The policy of pool {{ $labels.pool }} fails"

      - alert: CisternDatabaseDown
        expr: cistern_database_up == 0
        for: 30s
        labels: { severity: critical }
        annotations:
          summary: "Pool {{ $labels.pool }} cannot reach its database"

      - alert: CisternLeftPaused
        expr: cistern_paused == 1
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "Pool {{ $labels.pool }} is still paused"
