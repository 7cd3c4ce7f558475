# Run with: promtool test rules deploy/alerts.test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - name: A healthy deployment raises no alert
    interval: 1m
    input_series:
      - {series: 'up{job="earmark", instance="a"}', values: 1x120}
      - {series: 'earmark_database_up{instance="a"}', values: 1x120}
      - {series: 'earmark_requests_total{status="200"}', values: 0+100x120}
      - {series: 'earmark_requests_total{status="503"}', values: 0+1x120}
      - {series: earmark_overload_refusals_total, values: 5x120}
      - {series: 'earmark_request_seconds_bucket{route="identify", le="1.0"}', values: 0+99x120}
      - {series: 'earmark_request_seconds_bucket{route="identify", le="2.5"}', values: 0+100x120}
      - {series: 'earmark_request_seconds_bucket{route="identify", le="+Inf"}', values: 0+100x120}
      - {series: earmark_workers_alive, values: 1x120}
      - {series: earmark_training_lag_seconds, values: 30x120}
      - {series: earmark_training_failing_groups, values: 0x120}
      - {series: earmark_rebuild_seconds, values: 3600x120}
      - {series: 'earmark_decisions_total{call="verify", decision="match"}', values: 0+8x120}
      - {series: 'earmark_decisions_total{call="verify", decision="unknown"}', values: 0+2x120}
      - {series: 'earmark_decisions_total{call="identify", decision="unknown"}', values: 0+10x120}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 2h, exp_samples: []}

  - name: Each failure raises its alert
    interval: 1m
    input_series:
      - {series: 'up{job="earmark", instance="a"}', values: 0x30}
      - {series: 'earmark_database_up{instance="b"}', values: 0x30}
      - {series: 'earmark_requests_total{status="200"}', values: 0+100x30}
      - {series: 'earmark_requests_total{status="503"}', values: 0+3x30}
      - {series: earmark_overload_refusals_total, values: 0+1x30}
      - {series: 'earmark_request_seconds_bucket{route="identify", le="1.0"}', values: 0+90x30}
      - {series: 'earmark_request_seconds_bucket{route="identify", le="2.5"}', values: 0+100x30}
      - {series: 'earmark_request_seconds_bucket{route="identify", le="+Inf"}', values: 0+100x30}
      - {series: earmark_workers_alive, values: 0x30}
      - {series: earmark_training_lag_seconds, values: 601x30}
      - {series: earmark_training_failing_groups, values: 1x30}
      - {series: earmark_rebuild_seconds, values: 180000x30}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="EarmarkReplicaDown"}', value: 1}
          - {labels: '{alertname="EarmarkDatabaseDown"}', value: 1}
          - {labels: '{alertname="EarmarkErrors"}', value: 1}
          - {labels: '{alertname="EarmarkOverloaded"}', value: 1}
          - {labels: '{alertname="EarmarkSlow"}', value: 1}
          - {labels: '{alertname="EarmarkNoWorker"}', value: 1}
          - {labels: '{alertname="EarmarkTrainingLags"}', value: 1}
          - {labels: '{alertname="EarmarkTrainingFails"}', value: 1}
          - {labels: '{alertname="EarmarkRebuildLags"}', value: 1}

  - name: Matches stop at a restart, after which their series does not exist
    interval: 1m
    input_series:
      - {series: 'earmark_decisions_total{call="verify", decision="match"}', values: 0+8x360 stale}
      - {series: 'earmark_decisions_total{call="verify", decision="unknown"}', values: 0+2x360 0+10x180}
    alert_rule_test:
      - {alertname: EarmarkDecisionsDrift, eval_time: 6h, exp_alerts: []}
      - alertname: EarmarkDecisionsDrift
        eval_time: 9h
        exp_alerts: &drift
          - exp_labels: {call: verify, severity: ticket}
            exp_annotations: {summary: The share of matches in verify is 15 points off the week's.}

  - name: The share of matches rises
    interval: 1m
    input_series:
      - {series: 'earmark_decisions_total{call="verify", decision="match"}', values: 0+5x360 1809+9x120}
      - {series: 'earmark_decisions_total{call="verify", decision="unknown"}', values: 0+5x360 1801+1x120}
    alert_rule_test:
      - {alertname: EarmarkDecisionsDrift, eval_time: 8h, exp_alerts: *drift}
