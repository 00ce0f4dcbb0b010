# promtool test rules alerts_test.yml: every rule fires for a pool in trouble, and none for a calm one.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - { series: 'cistern_connection_busy_seconds_total{pool="troubled"}', values: 0+600x10 }
      - { series: 'cistern_connection_busy_seconds_total{pool="calm"}', values: 0+60x10 }
      - { series: 'cistern_max_connections{pool="troubled"}', values: 10x10 }
      - { series: 'cistern_max_connections{pool="calm"}', values: 10x10 }
      - { series: 'cistern_wait_duration_seconds_sum{pool="troubled"}', values: 0+600x10 }
      - { series: 'cistern_wait_duration_seconds_sum{pool="calm"}', values: 0+1x10 }
      - { series: 'cistern_wait_duration_seconds_count{pool="troubled"}', values: 0+6000x10 }
      - { series: 'cistern_wait_duration_seconds_count{pool="calm"}', values: 0+6000x10 }
      - { series: 'cistern_arrivals_total{pool="troubled"}', values: 0+6100x10 }
      - { series: 'cistern_arrivals_total{pool="calm"}', values: 0+6000x10 }
      - { series: 'cistern_timeouts_total{pool="troubled"}', values: 0+100x10 }
      - { series: 'cistern_timeouts_total{pool="calm"}', values: 3x10 }
      - { series: 'cistern_rejected_total{pool="troubled"}', values: 0x10 }
      - { series: 'cistern_rejected_total{pool="calm"}', values: 0x10 }
      - { series: 'cistern_leaks_total{pool="troubled"}', values: 0+1x10 }
      - { series: 'cistern_leaks_total{pool="calm"}', values: 2x10 }
      - { series: 'cistern_policy_failing{pool="troubled"}', values: 0x10 }
      - { series: 'cistern_policy_failing{pool="calm"}', values: 0x10 }
      - { series: 'cistern_policy_errors_total{pool="troubled"}', values: 0+1x10 }
      - { series: 'cistern_policy_errors_total{pool="calm"}', values: 1x10 }
      - { series: 'cistern_database_up{pool="troubled"}', values: 0x10 }
      - { series: 'cistern_database_up{pool="calm"}', values: 1x10 }
      - { series: 'cistern_paused{pool="troubled"}', values: 1x10 }
      - { series: 'cistern_paused{pool="calm"}', values: 0x10 }
    promql_expr_test:
      - expr: count by (pool) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - { labels: '{pool="troubled"}', value: 6 }
