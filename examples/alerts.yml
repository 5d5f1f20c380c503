# Prometheus alert rules for evcore_status. docs/runbook.md goes from each of them to its cause.
groups:
  - name: ngx-evcore
    rules:
      # The workers serve the metrics, so when all of them are stuck there are none.
      - alert: NginxNotAnswering
        expr: up == 0 and on (job, instance) last_over_time(nginx_evcore_info[1d])
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: 'No worker of {{ $labels.instance }} answers; if they are stuck, the error log says where'

      - alert: NginxWorkerStuck
        expr: nginx_evcore_current_handler_seconds > 5
        labels: { severity: critical }
        annotations:
          summary: 'Worker {{ $labels.slot }} of {{ $labels.instance }} is stuck now; the error log says where'

      - alert: NginxWorkerStalled
        expr: increase(nginx_evcore_stalls_total[5m]) > 0
        labels: { severity: warning }
        annotations:
          summary: 'Worker {{ $labels.slot }} of {{ $labels.instance }} stalled; the error log says why'

      # Each process by itself. Unlike rate(), deriv() is right for one that a reload has just started.
      - alert: NginxWorkerSaturated
        expr: max without (pid, state) (deriv(nginx_evcore_worker_busy_seconds_total{state="active"}[5m])) > 0.9
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: 'Worker {{ $labels.slot }} of {{ $labels.instance }} is over 90% busy'

      - alert: NginxTimersLate
        expr: histogram_quantile(0.99, rate(nginx_evcore_timer_lateness_seconds_bucket[5m])) > 0.1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: 'Timers on worker {{ $labels.slot }} of {{ $labels.instance }} fire over 100 ms late'

      - alert: NginxAcceptQueueFilling
        expr: nginx_evcore_listener_queue / nginx_evcore_listener_queue_limit > 0.5
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: 'The accept queue of {{ $labels.address }} on {{ $labels.instance }} is over half full'

      - alert: NginxWorkerDied
        expr: increase(nginx_evcore_worker_restarts_total[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: 'Worker {{ $labels.slot }} of {{ $labels.instance }} crashed or was killed'

      - alert: NginxWorkerLingers
        expr: nginx_evcore_workers{state="shutting_down"} > 0
        for: 1h
        labels: { severity: info }
        annotations:
          summary: 'An old worker {{ $labels.slot }} of {{ $labels.instance }} has not exited; the error log says why'
