groups:
  - name: gpulb
    rules:
      - alert: GpulbDown
        expr: up{job="gpulb"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped."

      - alert: GpulbNoReadyWorker
        expr: sum without (gpu, state) (gpulb_workers{state=~"ready|busy|asleep"}) == 0
        # Longer than loading a model. If clients notice sooner, so does the next alert.
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.upstream }} on {{ $labels.instance }} has no ready worker. See gpulb status."

      - alert: GpulbBelowMinimum
        expr: gpulb_copies_missing > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.upstream }} on {{ $labels.instance }} has fewer copies than its min. See gpulb status."

      - alert: GpulbWorkerDown
        expr: gpulb_workers{state="unhealthy"} > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.upstream }} on {{ $labels.instance }} has a worker that fails its probe."

      - alert: GpulbRequestsFailing
        expr: |
          sum without (gpu, code) (rate(gpulb_requests_total{code=~"5.."}[5m]))
            / sum without (gpu, code) (rate(gpulb_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.upstream }} on {{ $labels.instance }} fails {{ $value | humanizePercentage }} of its requests."

      - alert: GpulbShedding
        expr: sum without (error) (rate(gpulb_errors_total{error=~"queue_full|queue_timeout"}[2m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.upstream }} on {{ $labels.instance }} turns requests away for lack of a free worker."

      - alert: GpulbQueueNearlyFull
        expr: gpulb_queue_depth > 0.8 * gpulb_queue_limit
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.upstream }} on {{ $labels.instance }} has {{ $value }} requests waiting."

      - alert: GpulbWorkerKeepsFailing
        # Not restarts, which count rollouts too. The window fits three misses of start_timeout.
        expr: increase(gpulb_worker_failures_total[40m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.upstream }} on GPU {{ $labels.gpu }} of {{ $labels.instance }} keeps failing. See gpulb logs."

      - alert: GpulbPoolThrashing
        # Over a fifth of the time, requests wait for a model that was evicted a short while before.
        expr: rate(gpulb_cold_start_seconds_sum[15m]) > 0.2 and increase(gpulb_evictions_total[15m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.upstream }} on {{ $labels.instance }} is evicted and loaded again and again."

      - alert: GpulbModelCannotStart
        expr: increase(gpulb_errors_total{error=~"start_failed|no_room"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.upstream }} on {{ $labels.instance }} cannot start: {{ $labels.error }}. See gpulb status."

      - alert: GpulbGpuOut
        expr: gpulb_gpu_state{state=~"lost|faulted"} == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "GPU {{ $labels.gpu }} of {{ $labels.instance }} is {{ $labels.state }}."

      - alert: GpulbConfigNotApplied
        expr: gpulb_config_error == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not run what its config file says. See gpulb status."
