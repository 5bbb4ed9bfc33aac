# For promtool test rules. Beside each series that should fire is one that should not.
rule_files: [../../deploy/monitoring/alerts.yaml]

tests:
  - interval: 1m
    input_series:
      - series: gpulb_workers{instance="a", upstream="bad", gpu="1", state="unhealthy"}
        values: 1x20
      - {series: 'up{job="gpulb", instance="a"}', values: 0x20}
      - {series: 'up{job="gpulb", instance="b"}', values: 0 0 1x18}
      - {series: 'up{job="other", instance="c"}', values: 0x20}

      - {series: 'gpulb_workers{instance="a", upstream="down", gpu="0", state="ready"}', values: 0x20}
      - {series: 'gpulb_workers{instance="a", upstream="down", gpu="0", state="backoff"}', values: 1x20}
      - {series: 'gpulb_workers{instance="a", upstream="half", gpu="0", state="ready"}', values: 0x20}
      - {series: 'gpulb_workers{instance="a", upstream="half", gpu="1", state="ready"}', values: 1x20}
      - {series: 'gpulb_workers{instance="a", upstream="sleeps", gpu="0", state="ready"}', values: 0x20}
      - {series: 'gpulb_workers{instance="a", upstream="sleeps", gpu="0", state="asleep"}', values: 1x20}
      - {series: 'gpulb_copies_missing{instance="a", upstream="short"}', values: 1x20}
      - {series: 'gpulb_copies_missing{instance="a", upstream="sleeps"}', values: 0x20}

      - {series: 'gpulb_requests_total{instance="a", upstream="bad", gpu="0", code="200"}', values: 0+90x20}
      - {series: 'gpulb_requests_total{instance="a", upstream="bad", gpu="", code="503"}', values: 0+10x20}
      - {series: 'gpulb_requests_total{instance="a", upstream="good", gpu="0", code="499"}', values: 0+99x20}
      - {series: 'gpulb_requests_total{instance="a", upstream="good", gpu="0", code="500"}', values: 0+1x20}
      - {series: 'gpulb_requests_total{instance="a", upstream="idle", gpu="0", code="500"}', values: 7x20}

      - {series: 'gpulb_errors_total{instance="a", upstream="busy", error="queue_full"}', values: 0+5x20}
      - {series: 'gpulb_errors_total{instance="a", upstream="burst", error="queue_full"}', values: 0x7 500x12}
      - {series: 'gpulb_errors_total{instance="a", upstream="good", error="unauthorized"}', values: 0+5x20}

      - {series: 'gpulb_queue_depth{instance="a", upstream="busy"}', values: 90x20}
      - {series: 'gpulb_queue_limit{instance="a", upstream="busy"}', values: 100x20}
      - {series: 'gpulb_queue_depth{instance="a", upstream="queueless"}', values: 0x20}
      - {series: 'gpulb_queue_limit{instance="a", upstream="queueless"}', values: 0x20}

      - {series: 'gpulb_worker_failures_total{instance="a", upstream="bad", gpu="0", worker="0"}', values: 0+1x20}
      - {series: 'gpulb_worker_failures_total{instance="a", upstream="good", gpu="1", worker="1"}', values: 0x4 1x15}

      - {series: 'gpulb_cold_start_seconds_sum{instance="a", upstream="bad"}', values: 0+30x20}
      - {series: 'gpulb_evictions_total{instance="a", upstream="bad"}', values: 0+1x20}
      - {series: 'gpulb_cold_start_seconds_sum{instance="a", upstream="sleeps"}', values: 0+1x20}
      - {series: 'gpulb_evictions_total{instance="a", upstream="sleeps"}', values: 0+1x20}
      - {series: 'gpulb_cold_start_seconds_sum{instance="a", upstream="large"}', values: 0x7 600x12}
      - {series: 'gpulb_evictions_total{instance="a", upstream="large"}', values: 0x20}
      - {series: 'gpulb_errors_total{instance="a", upstream="bad", error="start_failed"}', values: 0x5 1x14}
      - {series: 'gpulb_errors_total{instance="a", upstream="good", error="no_room"}', values: 4x20}

      - {series: 'gpulb_gpu_state{instance="a", gpu="0", state="faulted"}', values: 1x20}
      - {series: 'gpulb_gpu_state{instance="a", gpu="1", state="lost"}', values: 0x20}
      - {series: 'gpulb_gpu_state{instance="a", gpu="1", state="drained"}', values: 1x20}

      - {series: 'gpulb_config_error{instance="a"}', values: 1x20}
      - {series: 'gpulb_config_error{instance="b"}', values: 0x7 1x12}

    alert_rule_test:
      - alertname: GpulbDown
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, job: gpulb, instance: a}
            exp_annotations: {summary: a cannot be scraped.}
      # Still loading, perhaps.
      - {alertname: GpulbNoReadyWorker, eval_time: 10m}
      - alertname: GpulbNoReadyWorker
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, upstream: down}
            exp_annotations: {summary: down on a has no ready worker. See gpulb status.}
      - alertname: GpulbBelowMinimum
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, upstream: short}
            exp_annotations: {summary: short on a has fewer copies than its min. See gpulb status.}
      - alertname: GpulbWorkerDown
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, upstream: bad, gpu: "1", state: unhealthy}
            exp_annotations: {summary: bad on a has a worker that fails its probe.}
      - alertname: GpulbRequestsFailing
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, upstream: bad}
            exp_annotations: {summary: bad on a fails 10% of its requests.}
      - alertname: GpulbShedding
        eval_time: 14m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, upstream: busy}
            exp_annotations: {summary: busy on a turns requests away for lack of a free worker.}
      - alertname: GpulbQueueNearlyFull
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, upstream: busy}
            exp_annotations: {summary: busy on a has 90 requests waiting.}
      - alertname: GpulbWorkerKeepsFailing
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, upstream: bad, gpu: "0", worker: "0"}
            exp_annotations: {summary: bad on GPU 0 of a keeps failing. See gpulb logs.}
      - alertname: GpulbPoolThrashing
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, upstream: bad}
            exp_annotations: {summary: bad on a is evicted and loaded again and again.}
      - alertname: GpulbModelCannotStart
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, upstream: bad, error: start_failed}
            exp_annotations: {summary: "bad on a cannot start: start_failed. See gpulb status."}
      - alertname: GpulbGpuOut
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, gpu: "0", state: faulted}
            exp_annotations: {summary: GPU 0 of a is faulted.}
      - alertname: GpulbConfigNotApplied
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: a does not run what its config file says. See gpulb status.}
