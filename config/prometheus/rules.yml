# Works with classic and with native histograms. Test changes with: promtool test rules rules_test.yml
groups:
  - name: tokenclock.records
    rules:
      - record: job_model:tokenclock_ttft_seconds:p99_rate5m
        expr: |
          histogram_quantile(0.99, sum by (job, gen_ai_request_model) (rate(gen_ai_server_time_to_first_token_seconds[5m])))
          or
          histogram_quantile(0.99, sum by (job, gen_ai_request_model, le) (rate(gen_ai_server_time_to_first_token_seconds_bucket[5m])))
      - record: job_model:tokenclock_tpot_seconds:p99_rate5m
        expr: |
          histogram_quantile(0.99, sum by (job, gen_ai_request_model) (rate(gen_ai_server_time_per_output_token_seconds[5m])))
          or
          histogram_quantile(0.99, sum by (job, gen_ai_request_model, le) (rate(gen_ai_server_time_per_output_token_seconds_bucket[5m])))
      - record: job_model:tokenclock_inter_chunk_seconds:p99_rate5m
        expr: |
          histogram_quantile(0.99, sum by (job, gen_ai_request_model) (rate(tokenclock_inter_chunk_latency_seconds[5m])))
          or
          histogram_quantile(0.99, sum by (job, gen_ai_request_model, le) (rate(tokenclock_inter_chunk_latency_seconds_bucket[5m])))
      # A model's series appear with its first request, so a burst of errors can be over before they
      # are first scraped, and increase() would miss it. A new series therefore counts whole, provided
      # that it is really new: its target was being scraped already, or has just started.
      - record: job_model_outcome:tokenclock_requests:increase5m
        expr: |
          sum by (job, gen_ai_request_model, outcome) (
            (
              (tokenclock_requests_total unless tokenclock_requests_total offset 5m)
              and on (job, instance)
              (tokenclock_build_info offset 5m or time() - process_start_time_seconds < 300)
            )
            or increase(tokenclock_requests_total[5m])
          )
      - record: job_model:tokenclock_failures:increase5m
        expr: sum without (outcome) (job_model_outcome:tokenclock_requests:increase5m{outcome!~"ok|cancelled|rejected|unknown"})
      - record: job_model_slo:tokenclock_slo_missed:ratio_rate5m
        expr: |
          sum by (job, gen_ai_request_model, slo) (rate(tokenclock_slo_requests_total{result="missed"}[5m]))
          /
          sum by (job, gen_ai_request_model, slo) (rate(tokenclock_slo_requests_total[5m]))
      - record: job_model_slo:tokenclock_slo_missed:ratio_rate30m
        expr: |
          sum by (job, gen_ai_request_model, slo) (rate(tokenclock_slo_requests_total{result="missed"}[30m]))
          /
          sum by (job, gen_ai_request_model, slo) (rate(tokenclock_slo_requests_total[30m]))
      - record: job_model_slo:tokenclock_slo_missed:ratio_rate1h
        expr: |
          sum by (job, gen_ai_request_model, slo) (rate(tokenclock_slo_requests_total{result="missed"}[1h]))
          /
          sum by (job, gen_ai_request_model, slo) (rate(tokenclock_slo_requests_total[1h]))
      - record: job_model_slo:tokenclock_slo_missed:ratio_rate6h
        expr: |
          sum by (job, gen_ai_request_model, slo) (rate(tokenclock_slo_requests_total{result="missed"}[6h]))
          /
          sum by (job, gen_ai_request_model, slo) (rate(tokenclock_slo_requests_total[6h]))
      # The share that may miss. Releases that export no goal have 1%.
      - record: job_model_slo:tokenclock_slo_budget:ratio
        expr: |
          1 - min by (job, gen_ai_request_model, slo) (tokenclock_slo_goal_ratio)
          or 0.01 * group by (job, gen_ai_request_model, slo) (tokenclock_slo_requests_total)

  - name: tokenclock.alerts
    rules:
      # For a goal of 99%, 0.01 is the error budget. At 14.4 times that, 30 days' budget lasts two days.
      - alert: TokenclockSloFastBurn
        expr: |
          job_model_slo:tokenclock_slo_missed:ratio_rate1h > 14.4 * job_model_slo:tokenclock_slo_budget:ratio
          and job_model_slo:tokenclock_slo_missed:ratio_rate5m > 14.4 * job_model_slo:tokenclock_slo_budget:ratio
        for: 2m
        labels: {severity: critical}
        annotations:
          runbook: docs/runbook.md#an-slo-is-burning
          summary: "{{ $labels.gen_ai_request_model }} is burning the budget of the SLO {{ $labels.slo }} fast"
      - alert: TokenclockSloSlowBurn
        expr: |
          job_model_slo:tokenclock_slo_missed:ratio_rate6h > 6 * job_model_slo:tokenclock_slo_budget:ratio
          and job_model_slo:tokenclock_slo_missed:ratio_rate30m > 6 * job_model_slo:tokenclock_slo_budget:ratio
        for: 15m
        labels: {severity: warning}
        annotations:
          runbook: docs/runbook.md#an-slo-is-burning
          summary: "{{ $labels.gen_ai_request_model }} is burning the budget of the SLO {{ $labels.slo }} steadily"
      - alert: TokenclockReloadFailed
        expr: tokenclock_config_last_reload_successful == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          runbook: docs/runbook.md#a-reload-failed
          summary: "{{ $labels.instance }} cannot load its settings or certificates, and would not start again"
      - alert: TokenclockErrors
        expr: |
          job_model:tokenclock_failures:increase5m
            / sum without (outcome) (job_model_outcome:tokenclock_requests:increase5m) > 0.05
          and job_model:tokenclock_failures:increase5m > 3
        for: 1m
        labels: {severity: critical}
        annotations:
          runbook: docs/runbook.md#errors
          summary: "{{ $value | humanizePercentage }} of the requests to {{ $labels.gen_ai_request_model }} fail"
      - alert: TokenclockStalledStreams
        expr: sum without (phase) (tokenclock_stalled_streams) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          runbook: docs/runbook.md#the-engine-pauses-or-hangs
          summary: "Requests to {{ $labels.gen_ai_request_model }} on {{ $labels.instance }} have hung"
      - alert: TokenclockUnmeasured
        expr: |
          sum by (job) (rate(tokenclock_unmeasured_total[10m])) / sum by (job) (rate(tokenclock_requests_total[10m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          runbook: docs/runbook.md#figures-are-missing
          summary: "{{ $value | humanizePercentage }} of requests are missing from the latency figures"
      # It needs a label named tenant. What the tenant's own requests suffer is taken off its share.
      - alert: TokenclockNoisyTenant
        expr: |
          (
            sum by (job, tenant) (rate(tokenclock_delay_caused_seconds_total{tenant!=""}[10m]))
            - sum by (job, tenant) (rate(tokenclock_request_time_seconds_total{part=~"queue|others_prefill|others_decode|put_aside"}[10m]))
          ) > on (job) group_left clamp_min(0.33 * sum by (job) (rate(tokenclock_delay_caused_seconds_total[10m])), 0.5)
        for: 5m
        labels: {severity: warning}
        annotations:
          runbook: docs/runbook.md#a-noisy-tenant
          summary: "The requests of {{ $labels.tenant }} delay other tenants by {{ $value | humanize }} s each second"
      # Load does not move this cost. It is held against the model's replicas now, an hour ago and yesterday.
      - alert: TokenclockSlowerEngine
        expr: |
          avg_over_time(tokenclock_engine_cost_seconds{per="step"}[5m])
            > on (job, engine) group_left 1.2 * min by (job, engine) (
              label_replace(quantile by (job, engine) (0.5, tokenclock_engine_cost_seconds{per="step"}), "when", "now", "", "")
              or label_replace(quantile by (job, engine) (0.5, avg_over_time(tokenclock_engine_cost_seconds{per="step"}[1h] offset 1d)), "when", "yesterday", "", "")
              or label_replace(quantile by (job, engine) (0.5, avg_over_time(tokenclock_engine_cost_seconds{per="step"}[30m] offset 1h)), "when", "earlier", "", "")
            )
        for: 10m
        labels: {severity: warning}
        annotations:
          runbook: docs/runbook.md#a-slower-engine
          summary: "A step of {{ $labels.engine }} on {{ $labels.instance }} takes over 20% longer than is usual, whatever the load"
      # One replica has at least one request in its queue on average, gets 1.5 times the requests of the least busy one,
      # and another hardly queues. A fleet in which all replicas queue is short of capacity instead.
      - alert: TokenclockUnbalancedReplicas
        expr: |
          (
            sum by (job, gen_ai_request_model, instance) (rate(tokenclock_request_time_seconds_total{part="queue"}[5m])) > 1
          ) > on (job, gen_ai_request_model) group_left 4 * min by (job, gen_ai_request_model) (
            sum by (job, gen_ai_request_model, instance) (rate(tokenclock_request_time_seconds_total{part="queue"}[5m]))
          )
          and sum by (job, gen_ai_request_model, instance) (rate(tokenclock_requests_total[5m]))
            > on (job, gen_ai_request_model) group_left 1.5 * min by (job, gen_ai_request_model) (
              sum by (job, gen_ai_request_model, instance) (rate(tokenclock_requests_total[5m]))
            )
        for: 10m
        labels: {severity: warning}
        annotations:
          runbook: docs/runbook.md#an-unbalanced-router
          summary: "Requests for {{ $labels.gen_ai_request_model }} queue on {{ $labels.instance }} while another replica has room"
      - alert: TokenclockNearSaturation
        expr: max by (job, instance) (avg_over_time(tokenclock_engine_saturation_ratio[5m])) > 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          runbook: docs/runbook.md#near-saturation
          summary: "The engine behind {{ $labels.instance }} is {{ $value | humanizePercentage }} saturated"
      # Slow clients raise the forward delay too, but cause no late reads and do not delay requests.
      - alert: TokenclockStarvedOfCpu
        expr: |
          sum by (job, instance) (rate(tokenclock_withheld_samples_total{reason="late_read", figure="inter_chunk"}[5m]))
            / sum by (job, instance) (rate(tokenclock_output_chunks_total[5m])) > 0.01
          or (
            (
              histogram_quantile(0.9, sum by (job, instance) (rate(tokenclock_forward_delay_seconds[5m])))
              or histogram_quantile(0.9, sum by (job, instance, le) (rate(tokenclock_forward_delay_seconds_bucket[5m])))
            ) > 0.01
            and (
              histogram_quantile(0.9, sum by (job, instance) (rate(tokenclock_request_delay_seconds[5m])))
              or histogram_quantile(0.9, sum by (job, instance, le) (rate(tokenclock_request_delay_seconds_bucket[5m])))
            ) > 0.01
          )
        for: 5m
        labels: {severity: warning}
        annotations:
          runbook: docs/runbook.md#figures-are-missing
          summary: "tokenclock on {{ $labels.instance }} is delaying traffic and withholding figures: raise its CPU request, and remove its CPU limit"
