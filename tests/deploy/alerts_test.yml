# For `promtool test rules`, which scripts/check_deploy.sh runs.
rule_files: [../../deploy/compose/alerts.yml]

tests:
  - interval: 1m
    input_series:
      - { series: 'up{job="rnnserve",instance="a"}', values: 1x10 0x30 }
      - { series: 'rnnserve_requests_total{code="ok"}', values: 0+600x40 }
      - { series: 'rnnserve_requests_total{code="overloaded"}', values: 0x10 60+60x29 }
      - { series: 'rnnserve_requests_total{code="internal",instance="a"}', values: _x15 1x25 }
      - { series: 'rnnserve_reloads_total{outcome="failed",instance="a"}', values: _x15 1x25 }
      - { series: 'rnnserve_queue_seconds_bucket{model="m",le="1"}', values: 0+100x10 1000x29 }
      - { series: 'rnnserve_queue_seconds_bucket{model="m",le="2.5"}', values: 0+100x40 }
      - { series: 'rnnserve_queue_seconds_bucket{model="m",le="+Inf"}', values: 0+100x40 }
    promql_expr_test:
      - expr: ALERTS
        eval_time: 9m
        exp_samples: []
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples:
          - { labels: '{alertname="RnnserveDown"}', value: 1 }
          - { labels: '{alertname="RnnserveShedding"}', value: 1 }
          - { labels: '{alertname="RnnserveQueueing"}', value: 1 }
          - { labels: '{alertname="RnnserveReloadFailed"}', value: 1 }
          - { labels: '{alertname="RnnserveInternalError"}', value: 1 }
      - expr: ALERTS{alertname=~"RnnserveReloadFailed|RnnserveInternalError"}
        eval_time: 35m
        exp_samples: []
