# Example alerts for Prometheus. Their thresholds are starting points.
groups:
  - name: embercell
    rules:
      - alert: EmbercellDown
        expr: up{job="embercell"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The server does not answer, or its key for Prometheus has ended.

      - alert: EmbercellNotReady
        expr: embercell_ready == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: It cannot take tasks. /readyz says why.

      - alert: EmbercellNodeDown
        expr: max without (instance) (embercell_fleet_nodes{state="down"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A node of the fleet is down. `embercell nodes` says which.

      - alert: EmbercellTasksFailing
        expr: >
          sum without (state) (rate(embercell_task_attempts_total{state="error"}[10m]))
            / sum without (state) (rate(embercell_task_attempts_total[10m])) > 0.02
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Over 2% of attempts end in a failure of the host or the sandbox.

      - alert: EmbercellDiskLow
        expr: embercell_free_disk_bytes < 8 * 2^30
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Less than 8 GiB is free under state_dir.

      - alert: EmbercellQueueFilling
        expr: embercell_work_queued > 0.8 * embercell_queue_limit
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The queue is nearly full, and will soon refuse tasks.

      - alert: EmbercellAtCapacity
        expr: >
          (embercell_reserved_memory_bytes > 0.9 * embercell_capacity_memory_bytes
            or embercell_reserved_disk_bytes > 0.9 * embercell_capacity_disk_bytes
            or embercell_reserved_cpus > 0.9 * embercell_capacity_cpus) and embercell_work_queued > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Tasks have waited for room for half an hour.

      - alert: EmbercellStartsSlow
        expr: >
          histogram_quantile(0.99, sum without (start)
            (rate(embercell_task_phase_seconds_bucket{phase="start"}[10m]))) > 2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "One start in a hundred on {{ $labels.runtime }} takes over two seconds."

      - alert: EmbercellPoolFailing
        expr: embercell_pool_failing == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The pool of {{ $labels.image }} cannot be refilled. /v1/status says why."

      - alert: EmbercellPoolTooSmall
        expr: >
          sum without (result) (rate(embercell_pool_claims_total{result="miss"}[30m]))
            / sum without (result) (rate(embercell_pool_claims_total[30m])) > 0.25
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "A quarter of the tasks find the pool of {{ $labels.image }} empty."

      - alert: EmbercellReloadRefused
        expr: embercell_reload_failed == 1
        labels: {severity: warning}
        annotations:
          summary: The config file is not the one in force. /v1/status says why.

      - alert: EmbercellGatewayDying
        expr: increase(embercell_gateway_deaths_total[15m]) > 2
        labels: {severity: warning}
        annotations:
          summary: The egress gateway keeps dying, and connections with it.

      - alert: EmbercellSandboxProbingHost
        expr: >
          increase(embercell_egress_denials_total{reason=~"metadata_address|host_address|spoofed_source"}[15m]) > 0
        labels: {severity: info}
        annotations:
          summary: "A sandbox was stopped for {{ $labels.reason }}. Its egress record has the rest."
