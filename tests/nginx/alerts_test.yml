# For "promtool test rules". Each case has one series with the trouble, beside others without.
rule_files: [../../examples/alerts.yml]
tests:
  # "other" is down, but is not nginx.
  - interval: 1m
    input_series:
      - { series: 'up{instance="a"}', values: 1 1 0x100 }
      - { series: 'nginx_evcore_info{instance="a",slot="0"}', values: 1 1 stale }
      - { series: 'up{instance="well"}', values: 1x100 }
      - { series: 'nginx_evcore_info{instance="well",slot="0"}', values: 1x100 }
      - { series: 'up{instance="other"}', values: 0x100 }
    alert_rule_test:
      - alertname: NginxNotAnswering
        eval_time: 90m
        exp_alerts:
          - exp_labels: { instance: a, severity: critical }
            exp_annotations: { summary: 'No worker of a answers; if they are stuck, the error log says where' }

  - interval: 1m
    input_series:
      - { series: 'nginx_evcore_current_handler_seconds{instance="a",slot="0",state="active"}', values: 0.001x5 }
      - { series: 'nginx_evcore_current_handler_seconds{instance="a",slot="1",state="active"}', values: 0 0 40 }
    alert_rule_test:
      - alertname: NginxWorkerStuck
        eval_time: 2m
        exp_alerts:
          - exp_labels: { instance: a, slot: '1', severity: critical, state: active }
            exp_annotations: { summary: 'Worker 1 of a is stuck now; the error log says where' }

  - interval: 1m
    input_series:
      - { series: 'nginx_evcore_stalls_total{instance="a",slot="0"}', values: 3x10 }
      - { series: 'nginx_evcore_stalls_total{instance="a",slot="1"}', values: 0 0 0 1x7 }
    alert_rule_test:
      - alertname: NginxWorkerStalled
        eval_time: 5m
        exp_alerts:
          - exp_labels: { instance: a, slot: '1', severity: warning }
            exp_annotations: { summary: 'Worker 1 of a stalled; the error log says why' }

  # Slot 0 has two half-busy workers. Slot 1 is saturated before and after a reload.
  - interval: 1m
    input_series:
      - { series: 'nginx_evcore_worker_busy_seconds_total{instance="a",slot="0",state="active",pid="7"}', values: 0+30x30 }
      - { series: 'nginx_evcore_worker_busy_seconds_total{instance="a",slot="0",state="shutting_down",pid="5"}', values: 0+30x30 }
      - { series: 'nginx_evcore_worker_busy_seconds_total{instance="a",slot="1",state="active",pid="6"}', values: 0+59x14 stale }
      - { series: 'nginx_evcore_worker_busy_seconds_total{instance="a",slot="1",state="active",pid="8"}', values: _x15 29+59x15 }
    alert_rule_test:
      - alertname: NginxWorkerSaturated
        eval_time: 20m
        exp_alerts:
          - exp_labels: { instance: a, slot: '1', severity: warning }
            exp_annotations: { summary: 'Worker 1 of a is over 90% busy' }

  - interval: 1m
    input_series:
      - { series: 'nginx_evcore_timer_lateness_seconds_bucket{instance="a",slot="0",le="0.1"}', values: 0+100x30 }
      - { series: 'nginx_evcore_timer_lateness_seconds_bucket{instance="a",slot="0",le="0.25"}', values: 0+100x30 }
      - { series: 'nginx_evcore_timer_lateness_seconds_bucket{instance="a",slot="0",le="+Inf"}', values: 0+100x30 }
      - { series: 'nginx_evcore_timer_lateness_seconds_bucket{instance="a",slot="1",le="0.1"}', values: 0+50x30 }
      - { series: 'nginx_evcore_timer_lateness_seconds_bucket{instance="a",slot="1",le="0.25"}', values: 0+100x30 }
      - { series: 'nginx_evcore_timer_lateness_seconds_bucket{instance="a",slot="1",le="+Inf"}', values: 0+100x30 }
    alert_rule_test:
      - alertname: NginxTimersLate
        eval_time: 20m
        exp_alerts:
          - exp_labels: { instance: a, slot: '1', severity: warning }
            exp_annotations: { summary: 'Timers on worker 1 of a fire over 100 ms late' }

  - interval: 1m
    input_series:
      - { series: 'nginx_evcore_listener_queue{instance="a",address="0.0.0.0:80"}', values: 20x10 }
      - { series: 'nginx_evcore_listener_queue_limit{instance="a",address="0.0.0.0:80"}', values: 511x10 }
      - { series: 'nginx_evcore_listener_queue{instance="a",address="0.0.0.0:443"}', values: 400x10 }
      - { series: 'nginx_evcore_listener_queue_limit{instance="a",address="0.0.0.0:443"}', values: 511x10 }
    alert_rule_test:
      - alertname: NginxAcceptQueueFilling
        eval_time: 5m
        exp_alerts:
          - exp_labels: { instance: a, address: '0.0.0.0:443', severity: warning }
            exp_annotations: { summary: 'The accept queue of 0.0.0.0:443 on a is over half full' }

  - interval: 1m
    input_series:
      - { series: 'nginx_evcore_worker_restarts_total{instance="a",slot="0"}', values: 3x10 }
      - { series: 'nginx_evcore_worker_restarts_total{instance="a",slot="1"}', values: 0 0 0 1x7 }
    alert_rule_test:
      - alertname: NginxWorkerDied
        eval_time: 5m
        exp_alerts:
          - exp_labels: { instance: a, slot: '1', severity: warning }
            exp_annotations: { summary: 'Worker 1 of a crashed or was killed' }

  - interval: 1m
    input_series:
      - { series: 'nginx_evcore_workers{instance="a",slot="0",state="active"}', values: 1x80 }
      - { series: 'nginx_evcore_workers{instance="a",slot="1",state="shutting_down"}', values: 1x80 }
    alert_rule_test:
      - alertname: NginxWorkerLingers
        eval_time: 70m
        exp_alerts:
          - exp_labels: { instance: a, slot: '1', severity: info, state: shutting_down }
            exp_annotations: { summary: 'An old worker 1 of a has not exited; the error log says why' }
