# Run with `promtool test rules alerts_test.yml`.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - series: hvd_debug_state{state="hung", instance="node1:9400"}
        values: 0x9 1x5
      - series: hvd_debug_straggler_rank{instance="node1:9400"}
        values: -1 0x14
      - series: hvd_debug_straggler_lost_ratio{instance="node1:9400"}
        values: 0 0.23x14
    alert_rule_test:
      - {eval_time: 9m, alertname: TrainingJobHung}
      - {eval_time: 5m, alertname: TrainingJobHasStraggler}
      - eval_time: 10m
        alertname: TrainingJobHung
        exp_alerts:
          - exp_labels: {severity: critical, state: hung, instance: "node1:9400"}
            exp_annotations:
              summary: The job on node1:9400 is hung. Its output has the verdict.
      - eval_time: 6m
        alertname: TrainingJobHasStraggler
        exp_alerts:
          - exp_labels: {severity: warning, instance: "node1:9400"}
            exp_annotations:
              summary: Rank 0 slows the job on node1:9400 by a tenth or more.
