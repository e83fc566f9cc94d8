groups:
  - name: rnnserve
    rules:
      - alert: RnnserveDown
        expr: absent(up{job="rnnserve"} == 1)
        for: 1m
        annotations:
          summary: No replica answers.

      - alert: RnnserveShedding
        expr: >-
          sum(rate(rnnserve_requests_total{code=~"overloaded|deadline_exceeded|too_many_streams|unavailable"}[5m]))
          / sum(rate(rnnserve_requests_total[5m])) > 0.01
        for: 5m
        annotations:
          summary: Over 1% of requests get a 503 or 504. Add replicas, and check the stream store.

      - alert: RnnserveQueueing
        expr: histogram_quantile(0.99, sum by (model, le) (rate(rnnserve_queue_seconds_bucket[5m]))) > 1
        for: 5m
        annotations:
          summary: Requests for {{ $labels.model }} wait over a second for their first batch.

      # A counter first appears at 1, which increase() would miss.
      - alert: RnnserveReloadFailed
        expr: >-
          rnnserve_reloads_total{outcome="failed"} > 0
          unless rnnserve_reloads_total == rnnserve_reloads_total offset 15m
        annotations:
          summary: "{{ $labels.instance }} could not load a model, and kept its old one. Its log says why."

      - alert: RnnserveInternalError
        expr: >-
          rnnserve_requests_total{code="internal"} > 0
          unless rnnserve_requests_total == rnnserve_requests_total offset 15m
        annotations:
          summary: "{{ $labels.instance }} answered 500, which is always a bug. Its log has the traceback."
