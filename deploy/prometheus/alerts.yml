# Alerts on the metrics of `hvd-debug run --metrics`. Add this file to `rule_files`.
groups:
  - name: hvd-debug
    rules:
      - alert: TrainingJobHung
        expr: hvd_debug_state{state="hung"} == 1
        labels:
          severity: critical
        annotations:
          summary: "The job on {{ $labels.instance }} is hung. Its output has the verdict."
      - alert: TrainingJobHasStraggler
        expr: hvd_debug_straggler_rank and hvd_debug_straggler_lost_ratio >= 0.1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Rank {{ $value }} slows the job on {{ $labels.instance }} by a tenth or more."
