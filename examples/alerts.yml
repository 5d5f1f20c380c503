# Prometheus alert rules for evcore_status. docs/observing.md goes from one of them to the cause.
groups:
  - name: ngx-evcore
    rules:
      - alert: NginxWorkerStalled
        expr: increase(nginx_evcore_stalls_total[5m]) > 0
        labels: { severity: warning }
        annotations:
          summary: 'A handler blocked worker {{ $labels.slot }}; its error log names it'

      - alert: NginxWorkerStuck
        expr: nginx_evcore_current_handler_seconds > 5
        labels: { severity: critical }
        annotations:
          summary: 'Worker {{ $labels.slot }} is stuck in a handler now'

      - alert: NginxWorkerSaturated
        expr: rate(nginx_evcore_busy_seconds_total[5m]) > 0.9
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: 'Worker {{ $labels.slot }} is over 90% busy'

      - alert: NginxTimersLate
        expr: histogram_quantile(0.99, rate(nginx_evcore_timer_lateness_seconds_bucket[5m])) > 0.1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: 'Timers on worker {{ $labels.slot }} fire over 100 ms late'

      - alert: NginxWorkerLingers
        expr: nginx_evcore_workers{state="shutting_down"} > 0
        for: 1h
        labels: { severity: info }
        annotations:
          summary: 'An old worker {{ $labels.slot }} has not exited; its error log names the timers'
