# Write a run of zeros as 0+0x20, because VictoriaMetrics' vmalert-tool takes 0x20 for a hexadecimal number.
rule_files:
  - rules.yml
evaluation_interval: 1m

tests:
  - name: the very first burst of errors fires, and then clears
    interval: 1m
    input_series:
      - series: tokenclock_requests_total{job="j", instance="a", gen_ai_request_model="m", outcome="ok"}
        values: 0+6x30
      - series: tokenclock_requests_total{job="j", instance="a", gen_ai_request_model="m", outcome="upstream_error"}
        values: 0+0x9 10x20
      - series: tokenclock_requests_total{job="j", instance="a", gen_ai_request_model="m", outcome="cancelled"}
        values: 0+4x30
    alert_rule_test:
      - {alertname: TokenclockErrors, eval_time: 9m}
      - alertname: TokenclockErrors
        eval_time: 13m
        exp_alerts:
          - exp_labels: {severity: critical, job: j, gen_ai_request_model: m}
            exp_annotations: {runbook: "docs/runbook.md#errors", summary: 16.67% of the requests to m fail}
      - {alertname: TokenclockErrors, eval_time: 20m}

  - name: a burst that is over before its series is first scraped fires too
    interval: 1m
    input_series:
      - series: tokenclock_build_info{job="j", instance="a"}
        values: 1x30
      - series: tokenclock_requests_total{job="j", instance="a", gen_ai_request_model="new-model", outcome="unreachable"}
        values: _x10 10x20
      - series: process_start_time_seconds{job="j", instance="b"}
        values: _x10 590x20
      - series: tokenclock_requests_total{job="j", instance="b", gen_ai_request_model="new-pod", outcome="unreachable"}
        values: _x10 10x20
      # An old process that Prometheus has only now begun to scrape: its errors may be old too.
      - series: process_start_time_seconds{job="j", instance="c"}
        values: _x10 0x20
      - series: tokenclock_requests_total{job="j", instance="c", gen_ai_request_model="old", outcome="unreachable"}
        values: _x10 10x20
    alert_rule_test:
      - alertname: TokenclockErrors
        eval_time: 13m
        exp_alerts:
          - exp_labels: {severity: critical, job: j, gen_ai_request_model: new-model}
            exp_annotations: {runbook: "docs/runbook.md#errors", summary: 100% of the requests to new-model fail}
          - exp_labels: {severity: critical, job: j, gen_ai_request_model: new-pod}
            exp_annotations: {runbook: "docs/runbook.md#errors", summary: 100% of the requests to new-pod fail}
      - {alertname: TokenclockErrors, eval_time: 20m}

  - name: an SLO burns by its own goal, and a failed reload is told
    interval: 1m
    input_series:
      - {series: 'tokenclock_slo_requests_total{gen_ai_request_model="m", slo="strict", result="met"}', values: 0+98x20}
      - {series: 'tokenclock_slo_requests_total{gen_ai_request_model="m", slo="strict", result="missed"}', values: 0+2x20}
      - {series: 'tokenclock_slo_goal_ratio{gen_ai_request_model="m", slo="strict"}', values: 0.999x20}
      - {series: 'tokenclock_slo_requests_total{gen_ai_request_model="m", slo="lax", result="met"}', values: 0+80x20}
      - {series: 'tokenclock_slo_requests_total{gen_ai_request_model="m", slo="lax", result="missed"}', values: 0+20x20}
      - {series: 'tokenclock_slo_goal_ratio{gen_ai_request_model="m", slo="lax"}', values: 0.9x20}
      - {series: 'tokenclock_config_last_reload_successful{instance="a"}', values: 0+0x20}
    alert_rule_test:
      - alertname: TokenclockSloFastBurn
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, gen_ai_request_model: m, slo: strict}
            exp_annotations: {runbook: "docs/runbook.md#an-slo-is-burning", summary: m is burning the budget of the SLO strict fast}
      - alertname: TokenclockReloadFailed
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {runbook: "docs/runbook.md#a-reload-failed", summary: "a cannot load its settings or certificates, and would not start again"}

  - name: missing 20% burns fast, 10% burns slowly, and 1% does not burn
    interval: 1m
    input_series:
      - {series: 'tokenclock_slo_requests_total{gen_ai_request_model="m", slo="fast", result="met"}', values: 0+80x60}
      - {series: 'tokenclock_slo_requests_total{gen_ai_request_model="m", slo="fast", result="missed"}', values: 0+20x9 180x50}
      - {series: 'tokenclock_slo_requests_total{gen_ai_request_model="m", slo="slow", result="met"}', values: 0+90x60}
      - {series: 'tokenclock_slo_requests_total{gen_ai_request_model="m", slo="slow", result="missed"}', values: 0+10x60}
      - {series: 'tokenclock_slo_requests_total{gen_ai_request_model="m", slo="fine", result="met"}', values: 0+99x60}
      - {series: 'tokenclock_slo_requests_total{gen_ai_request_model="m", slo="fine", result="missed"}', values: 0+1x60}
    alert_rule_test:
      - alertname: TokenclockSloFastBurn
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: critical, gen_ai_request_model: m, slo: fast}
            exp_annotations: {runbook: "docs/runbook.md#an-slo-is-burning", summary: m is burning the budget of the SLO fast fast}
      - {alertname: TokenclockSloFastBurn, eval_time: 16m}
      - alertname: TokenclockSloSlowBurn
        eval_time: 50m
        exp_alerts:
          - exp_labels: {severity: warning, gen_ai_request_model: m, slo: slow}
            exp_annotations: {runbook: "docs/runbook.md#an-slo-is-burning", summary: m is burning the budget of the SLO slow steadily}

  - name: a stall fires if it lasts
    interval: 1m
    input_series:
      - series: tokenclock_stalled_streams{instance="a", gen_ai_request_model="m", phase="waiting"}
        values: 0 1 0 2 2 2
    alert_rule_test:
      - {alertname: TokenclockStalledStreams, eval_time: 1m}
      - alertname: TokenclockStalledStreams
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, gen_ai_request_model: m}
            exp_annotations: {runbook: "docs/runbook.md#the-engine-pauses-or-hangs", summary: Requests to m on a have hung}

  - name: a large unmeasured share fires, and a small one does not
    interval: 1m
    input_series:
      - {series: 'tokenclock_requests_total{job="blind", outcome="ok"}', values: 0+100x30}
      - {series: 'tokenclock_unmeasured_total{job="blind", reason="backpressure"}', values: 0+10x30}
      - {series: 'tokenclock_requests_total{job="fine", outcome="ok"}', values: 0+100x30}
      - {series: 'tokenclock_unmeasured_total{job="fine", reason="backpressure"}', values: 0+1x30}
    alert_rule_test:
      - alertname: TokenclockUnmeasured
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, job: blind}
            exp_annotations: {runbook: "docs/runbook.md#figures-are-missing", summary: 10% of requests are missing from the latency figures}

  - name: late reads ask for CPU, and a few do not
    interval: 1m
    input_series:
      - series: tokenclock_output_chunks_total{job="j", instance="starved"}
        values: 0+1000x20
      - series: tokenclock_withheld_samples_total{job="j", instance="starved", figure="inter_chunk", reason="late_read"}
        values: 0+100x20
      - series: tokenclock_output_chunks_total{job="j", instance="well"}
        values: 0+1000x20
      - series: tokenclock_withheld_samples_total{job="j", instance="well", figure="inter_chunk", reason="late_read"}
        values: 0+2x20
    alert_rule_test:
      - alertname: TokenclockStarvedOfCpu
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, job: j, instance: starved}
            exp_annotations:
              runbook: docs/runbook.md#figures-are-missing
              summary: "tokenclock on starved is delaying traffic and withholding figures: raise its CPU request, and remove its CPU limit"

  - name: a tenant that stalls others is named, and one that stalls only itself is not
    interval: 1m
    input_series:
      - series: tokenclock_delay_caused_seconds_total{job="shared", tenant="batchco"}
        values: 0+120x30
      - series: tokenclock_request_time_seconds_total{job="shared", tenant="batchco", part="queue"}
        values: 0+0x30
      - series: tokenclock_delay_caused_seconds_total{job="own", tenant="batchco"}
        values: 0+120x30
      - series: tokenclock_request_time_seconds_total{job="own", tenant="batchco", part="queue"}
        values: 0+120x30
    alert_rule_test:
      - alertname: TokenclockNoisyTenant
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, job: shared, tenant: batchco}
            exp_annotations: {runbook: "docs/runbook.md#a-noisy-tenant", summary: "The requests of batchco delay other tenants by 2 s each second"}

  - name: an engine that slows down or fills up is named, and a steady one is not
    interval: 1m
    input_series:
      - {series: 'tokenclock_engine_cost_seconds{job="a", instance="slow", engine="m#1", per="step"}', values: 0.01x90 0.014x30}
      - {series: 'tokenclock_engine_cost_seconds{job="b", instance="full", engine="m#1", per="step"}', values: 0.01x120}
      - {series: 'tokenclock_engine_saturation_ratio{job="a", instance="slow", engine="m#1"}', values: 0.5x120}
      - {series: 'tokenclock_engine_saturation_ratio{job="b", instance="full", engine="m#1"}', values: 0.9x120}
      - {series: 'tokenclock_engine_saturation_ratio{job="b", instance="full", engine="m#2"}', values: 0.2x120}
    alert_rule_test:
      - alertname: TokenclockSlowerEngine
        eval_time: 115m
        exp_alerts:
          - exp_labels: {severity: warning, job: a, instance: slow, engine: "m#1", per: step}
            exp_annotations: {runbook: "docs/runbook.md#a-slower-engine", summary: "A step of m#1 on slow takes over 20% longer than is usual, whatever the load"}
      - alertname: TokenclockNearSaturation
        eval_time: 115m
        exp_alerts:
          - exp_labels: {severity: warning, job: b, instance: full}
            exp_annotations: {runbook: "docs/runbook.md#near-saturation", summary: The engine behind full is 90% saturated}

  - name: a replica that is sent too much is named, but not one of a full fleet, nor one that is only slow
    interval: 1m
    input_series:
      - {series: 'tokenclock_request_time_seconds_total{job="skewed", instance="hot", gen_ai_request_model="m", part="queue"}', values: 0+600x30}
      - {series: 'tokenclock_requests_total{job="skewed", instance="hot", gen_ai_request_model="m"}', values: 0+300x30}
      - {series: 'tokenclock_request_time_seconds_total{job="skewed", instance="idle", gen_ai_request_model="m", part="queue"}', values: 0+6x30}
      - {series: 'tokenclock_requests_total{job="skewed", instance="idle", gen_ai_request_model="m"}', values: 0+60x30}
      - {series: 'tokenclock_request_time_seconds_total{job="full", instance="a", gen_ai_request_model="m", part="queue"}', values: 0+600x30}
      - {series: 'tokenclock_requests_total{job="full", instance="a", gen_ai_request_model="m"}', values: 0+300x30}
      - {series: 'tokenclock_request_time_seconds_total{job="full", instance="b", gen_ai_request_model="m", part="queue"}', values: 0+480x30}
      - {series: 'tokenclock_requests_total{job="full", instance="b", gen_ai_request_model="m"}', values: 0+150x30}
      - {series: 'tokenclock_request_time_seconds_total{job="slow", instance="a", gen_ai_request_model="m", part="queue"}', values: 0+600x30}
      - {series: 'tokenclock_requests_total{job="slow", instance="a", gen_ai_request_model="m"}', values: 0+100x30}
      - {series: 'tokenclock_request_time_seconds_total{job="slow", instance="b", gen_ai_request_model="m", part="queue"}', values: 0+6x30}
      - {series: 'tokenclock_requests_total{job="slow", instance="b", gen_ai_request_model="m"}', values: 0+100x30}
    alert_rule_test:
      - alertname: TokenclockUnbalancedReplicas
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, job: skewed, instance: hot, gen_ai_request_model: m}
            exp_annotations: {runbook: "docs/runbook.md#an-unbalanced-router", summary: Requests for m queue on hot while another replica has room}
