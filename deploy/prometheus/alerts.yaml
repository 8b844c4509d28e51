# Alerts on the models that Spanloom traces, and on Spanloom itself. Set the thresholds to your own objectives.

groups:
  - name: spanloom-models
    rules:
      # A client's mistake or cancellation is no failure of the server. 408 and 429 say that it is overloaded.
      # Spans from an engine have no status, so its usual words for a bad request are listed too.
      - record: model:gen_ai_server_failures:rate5m
        expr: |
          sum by (gen_ai_request_model) (rate(gen_ai_server_request_duration_seconds_count{
            error_type!~"|cancelled|abort|invalid_request_error|BadRequestError|4(0[0-79]|1.|2[0-8]|[3-9].)",
            http_response_status_code!~"4(0[0-79]|1.|2[0-8]|[3-9].)"
          }[5m]))
      - record: model:gen_ai_server_requests:rate5m
        expr: sum by (gen_ai_request_model) (rate(gen_ai_server_request_duration_seconds_count[5m]))

      - alert: ModelFailing
        expr: model:gen_ai_server_failures:rate5m / model:gen_ai_server_requests:rate5m > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The server fails {{ $value | humanizePercentage }} of the requests for {{ $labels.gen_ai_request_model }}."

      - alert: TensorModelFailing
        expr: |
          sum by (triton_model_name) (rate(triton_request_duration_seconds_count{
            triton_model_name!="",
            error_type!~"|cancelled|CANCELLED|INVALID_ARGUMENT|NOT_FOUND|4(0[0-79]|1.|2[0-8]|[3-9].)"
          }[5m]))
          / sum by (triton_model_name) (rate(triton_request_duration_seconds_count[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The server fails {{ $value | humanizePercentage }} of the requests for {{ $labels.triton_model_name }}."

      - alert: FirstTokenSlow
        expr: |
          histogram_quantile(0.95, sum by (le, gen_ai_request_model) (
            rate(gen_ai_server_time_to_first_token_seconds_bucket[5m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over 5% of the requests for {{ $labels.gen_ai_request_model }} wait more than 10 s for their first token."

  - name: spanloom
    rules:
      - alert: SpanloomDown
        expr: up{job="spanloom"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped."

      - alert: SpanloomMissingRequests
        expr: increase(spanloom_requests_unmeasured_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Requests are missing from the metrics and the usage log of {{ $labels.instance }}."

      - alert: SpanloomDroppingTraces
        expr: |
          sum by (instance, reason) (increase(spanloom_traces_dropped_total[10m])) > 0
          or sum by (instance, output, reason) (increase(spanloom_output_dropped_total[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} drops traces ({{ $labels.reason }})."

      - alert: SpanloomBacklogGrowingOld
        expr: spanloom_output_backlog_age_seconds > 600
        labels: {severity: warning}
        annotations:
          summary: "The output {{ $labels.output }} of {{ $labels.instance }} has had traces on disk for {{ $value | humanizeDuration }}."

      - alert: SpanloomPluginFailing
        expr: rate(spanloom_plugin_failures_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The plugin {{ $labels.plugin }} keeps failing on {{ $labels.instance }}."

      - alert: SpanloomReloadFailed
        expr: spanloom_last_reload_successful == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refused its new settings, and runs with the old ones. Its log says why."
