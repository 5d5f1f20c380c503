# For "promtool test rules". In each case slot 1 has the trouble and slot 0 does not.
rule_files: [../../examples/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - { series: 'nginx_evcore_stalls_total{slot="0"}', values: 3x10 }
      - { series: 'nginx_evcore_stalls_total{slot="1"}', values: 0 0 0 1x7 }
    alert_rule_test:
      - alertname: NginxWorkerStalled
        eval_time: 5m
        exp_alerts:
          - exp_labels: { slot: '1', severity: warning }
            exp_annotations: { summary: 'A handler blocked worker 1; its error log names it' }

  - interval: 1m
    input_series:
      - { series: 'nginx_evcore_current_handler_seconds{slot="0",state="active"}', values: 0.001x5 }
      - { series: 'nginx_evcore_current_handler_seconds{slot="1",state="active"}', values: 0 0 40 }
    alert_rule_test:
      - alertname: NginxWorkerStuck
        eval_time: 2m
        exp_alerts:
          - exp_labels: { slot: '1', severity: critical, state: active }
            exp_annotations: { summary: 'Worker 1 is stuck in a handler now' }

  - interval: 1m
    input_series:
      - { series: 'nginx_evcore_busy_seconds_total{slot="0"}', values: 0+30x30 }
      - { series: 'nginx_evcore_busy_seconds_total{slot="1"}', values: 0+58x30 }
    alert_rule_test:
      - alertname: NginxWorkerSaturated
        eval_time: 20m
        exp_alerts:
          - exp_labels: { slot: '1', severity: warning }
            exp_annotations: { summary: 'Worker 1 is over 90% busy' }

  - interval: 1m
    input_series:
      - { series: 'nginx_evcore_timer_lateness_seconds_bucket{slot="0",le="0.1"}', values: 0+100x30 }
      - { series: 'nginx_evcore_timer_lateness_seconds_bucket{slot="0",le="0.25"}', values: 0+100x30 }
      - { series: 'nginx_evcore_timer_lateness_seconds_bucket{slot="0",le="+Inf"}', values: 0+100x30 }
      - { series: 'nginx_evcore_timer_lateness_seconds_bucket{slot="1",le="0.1"}', values: 0+50x30 }
      - { series: 'nginx_evcore_timer_lateness_seconds_bucket{slot="1",le="0.25"}', values: 0+100x30 }
      - { series: 'nginx_evcore_timer_lateness_seconds_bucket{slot="1",le="+Inf"}', values: 0+100x30 }
    alert_rule_test:
      - alertname: NginxTimersLate
        eval_time: 20m
        exp_alerts:
          - exp_labels: { slot: '1', severity: warning }
            exp_annotations: { summary: 'Timers on worker 1 fire over 100 ms late' }

  - interval: 1m
    input_series:
      - { series: 'nginx_evcore_workers{slot="0",state="active"}', values: 1x80 }
      - { series: 'nginx_evcore_workers{slot="1",state="shutting_down"}', values: 1x80 }
    alert_rule_test:
      - alertname: NginxWorkerLingers
        eval_time: 70m
        exp_alerts:
          - exp_labels: { slot: '1', severity: info, state: shutting_down }
            exp_annotations: { summary: 'An old worker 1 has not exited; its error log names the timers' }
