# Prometheus alert rules, for a scrape job named earmark. docs/production.md says what to do about each.
groups:
  - name: earmark
    rules:
      - alert: EarmarkReplicaDown
        expr: up{job="earmark"} == 0
        for: 2m
        labels: {severity: page}
        annotations: {summary: "{{ $labels.instance }} does not answer."}
      - alert: EarmarkDatabaseDown
        expr: earmark_database_up == 0
        for: 1m
        labels: {severity: page}
        annotations: {summary: "{{ $labels.instance }} cannot reach the database."}
      - alert: EarmarkErrors
        expr: sum(rate(earmark_requests_total{status=~"5.."}[5m])) / sum(rate(earmark_requests_total[5m])) > 0.02
        for: 5m
        labels: {severity: page}
        annotations: {summary: "Over 2% of requests fail."}
      - alert: EarmarkOverloaded
        expr: sum(rate(earmark_overload_refusals_total[5m])) > 0
        for: 10m
        labels: {severity: page}
        annotations: {summary: "Requests are being rejected because the queue is full."}
      - alert: EarmarkSlow
        expr: histogram_quantile(0.95, sum by (le) (rate(earmark_request_seconds_bucket{route=~"identify|verify"}[5m]))) > 1
        for: 10m
        labels: {severity: ticket}
        annotations: {summary: "One call in twenty takes over a second."}
      - alert: EarmarkNoWorker
        expr: max(earmark_workers_alive) == 0
        for: 2m
        labels: {severity: page}
        annotations: {summary: "No worker is alive, so nobody new is trained."}
      - alert: EarmarkTrainingLags
        expr: max(earmark_training_lag_seconds) > 600
        for: 5m
        labels: {severity: ticket}
        annotations: {summary: "A change has waited over ten minutes for training."}
      - alert: EarmarkTrainingFails
        expr: max(earmark_training_failing_groups) > 0
        for: 15m
        labels: {severity: ticket}
        annotations: {summary: "Training keeps failing for some group."}
      - alert: EarmarkRebuildLags
        expr: max(earmark_rebuild_seconds) > 2 * 86400
        labels: {severity: ticket}
        annotations: {summary: "A rebuild has taken over two days."}
      # A process creates the series of matches at its first match, so `or` supplies the zero after a restart.
      - alert: EarmarkDecisionsDrift
        expr: >
          abs(
            (
              sum by (call) (rate(earmark_decisions_total{decision="match"}[1h]))
              or 0 * sum by (call) (rate(earmark_decisions_total[1h]))
            ) / sum by (call) (rate(earmark_decisions_total[1h]))
            - sum by (call) (rate(earmark_decisions_total{decision="match"}[7d])) / sum by (call) (rate(earmark_decisions_total[7d]))
          ) > 0.15
          and sum by (call) (increase(earmark_decisions_total[1h])) > 200
        for: 30m
        labels: {severity: ticket}
        annotations: {summary: "The share of matches in {{ $labels.call }} is 15 points off the week's."}
