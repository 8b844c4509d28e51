# For `promtool test rules`.

rule_files: [../../deploy/prometheus/alerts.yaml]
evaluation_interval: 1m

tests:
  - name: only a server's failures count
    interval: 1m
    input_series:
      - {series: 'gen_ai_server_request_duration_seconds_count{gen_ai_request_model="broken",error_type="server_error",http_response_status_code="500"}', values: 0+10x20}
      - {series: 'gen_ai_server_request_duration_seconds_count{gen_ai_request_model="broken"}', values: 0+90x20}
      - {series: 'gen_ai_server_request_duration_seconds_count{gen_ai_request_model="cut",error_type="incomplete_response",http_response_status_code="200"}', values: 0+10x20}
      - {series: 'gen_ai_server_request_duration_seconds_count{gen_ai_request_model="cut"}', values: 0+90x20}
      - {series: 'gen_ai_server_request_duration_seconds_count{gen_ai_request_model="full",error_type="rate_limit_exceeded",http_response_status_code="429"}', values: 0+10x20}
      - {series: 'gen_ai_server_request_duration_seconds_count{gen_ai_request_model="full"}', values: 0+90x20}
      - {series: 'gen_ai_server_request_duration_seconds_count{gen_ai_request_model="misused",error_type="context_length_exceeded",http_response_status_code="400"}', values: 0+10x20}
      - {series: 'gen_ai_server_request_duration_seconds_count{gen_ai_request_model="misused"}', values: 0+90x20}
      - {series: 'gen_ai_server_request_duration_seconds_count{gen_ai_request_model="left",error_type="cancelled",http_response_status_code="200"}', values: 0+10x20}
      - {series: 'gen_ai_server_request_duration_seconds_count{gen_ai_request_model="left"}', values: 0+90x20}
      - {series: 'gen_ai_server_request_duration_seconds_count{gen_ai_request_model="collected",error_type="BadRequestError"}', values: 0+10x20}
      - {series: 'gen_ai_server_request_duration_seconds_count{gen_ai_request_model="collected"}', values: 0+90x20}
      - {series: 'triton_request_duration_seconds_count{triton_model_name="broken",error_type="INTERNAL"}', values: 0+10x20}
      - {series: 'triton_request_duration_seconds_count{triton_model_name="misused",error_type="400"}', values: 0+10x20}
    alert_rule_test:
      - alertname: ModelFailing
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: critical, gen_ai_request_model: broken}
            exp_annotations: {summary: "The server fails 10% of the requests for broken."}
          - exp_labels: {severity: critical, gen_ai_request_model: cut}
            exp_annotations: {summary: "The server fails 10% of the requests for cut."}
          - exp_labels: {severity: critical, gen_ai_request_model: full}
            exp_annotations: {summary: "The server fails 10% of the requests for full."}
      - alertname: TensorModelFailing
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: critical, triton_model_name: broken}
            exp_annotations: {summary: "The server fails 100% of the requests for broken."}

  - name: a slow first token
    interval: 1m
    input_series:
      - {series: 'gen_ai_server_time_to_first_token_seconds_bucket{gen_ai_request_model="slow",le="10"}', values: 0+80x20}
      - {series: 'gen_ai_server_time_to_first_token_seconds_bucket{gen_ai_request_model="slow",le="20"}', values: 0+100x20}
      - {series: 'gen_ai_server_time_to_first_token_seconds_bucket{gen_ai_request_model="slow",le="+Inf"}', values: 0+100x20}
      - {series: 'gen_ai_server_time_to_first_token_seconds_bucket{gen_ai_request_model="quick",le="10"}', values: 0+99x20}
      - {series: 'gen_ai_server_time_to_first_token_seconds_bucket{gen_ai_request_model="quick",le="20"}', values: 0+100x20}
      - {series: 'gen_ai_server_time_to_first_token_seconds_bucket{gen_ai_request_model="quick",le="+Inf"}', values: 0+100x20}
    alert_rule_test:
      - alertname: FirstTokenSlow
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: warning, gen_ai_request_model: slow}
            exp_annotations: {summary: "Over 5% of the requests for slow wait more than 10 s for their first token."}

  - name: one host is well, and one is not
    interval: 1m
    input_series:
      - {series: 'up{job="spanloom",instance="well"}', values: 1x20}
      - {series: 'up{job="spanloom",instance="ill"}', values: 0x20}
      - {series: 'spanloom_requests_unmeasured_total{instance="well"}', values: 5x20}
      - {series: 'spanloom_requests_unmeasured_total{instance="ill"}', values: 0+1x20}
      - {series: 'spanloom_traces_dropped_total{reason="withheld",instance="well"}', values: 5x20}
      - {series: 'spanloom_traces_dropped_total{reason="withheld",instance="ill"}', values: 0+1x20}
      - {series: 'spanloom_output_dropped_total{output="o",reason="rejected",instance="well"}', values: 5x20}
      - {series: 'spanloom_output_dropped_total{output="o",reason="rejected",instance="ill"}', values: 0+1x20}
      - {series: 'spanloom_plugin_failures_total{plugin="p",instance="well"}', values: 5x20}
      - {series: 'spanloom_plugin_failures_total{plugin="p",instance="ill"}', values: 0+1x20}
      - {series: 'spanloom_output_backlog_age_seconds{instance="well", output="o"}', values: 0x20}
      - {series: 'spanloom_output_backlog_age_seconds{instance="ill", output="o"}', values: 0+60x20}
      - {series: 'spanloom_last_reload_successful{instance="well"}', values: 1x20}
      - {series: 'spanloom_last_reload_successful{instance="ill"}', values: 0x20}
    alert_rule_test:
      - alertname: SpanloomDown
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: critical, job: spanloom, instance: ill}
            exp_annotations: {summary: "ill cannot be scraped."}
      - alertname: SpanloomMissingRequests
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: warning, instance: ill}
            exp_annotations: {summary: "Requests are missing from the metrics and the usage log of ill."}
      - alertname: SpanloomDroppingTraces
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: warning, instance: ill, reason: withheld}
            exp_annotations: {summary: "ill drops traces (withheld)."}
          - exp_labels: {severity: warning, instance: ill, output: o, reason: rejected}
            exp_annotations: {summary: "ill drops traces (rejected)."}
      - alertname: SpanloomBacklogGrowingOld
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: warning, instance: ill, output: o}
            exp_annotations: {summary: "The output o of ill has had traces on disk for 18m 0s."}
      - alertname: SpanloomPluginFailing
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: warning, instance: ill, plugin: p}
            exp_annotations: {summary: "The plugin p keeps failing on ill."}
      - alertname: SpanloomReloadFailed
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: warning, instance: ill}
            exp_annotations: {summary: "ill refused its new settings, and runs with the old ones. Its log says why."}
