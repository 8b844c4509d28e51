# Scrapes the pods of ../kubernetes. Add this job and the rules to your own Prometheus.

rule_files: [alerts.yaml]

scrape_configs:
  - job_name: spanloom
    scrape_interval: 15s
    kubernetes_sd_configs:
      - role: pod
    relabel_configs:
      - action: keep
        source_labels: [__meta_kubernetes_pod_container_name, __meta_kubernetes_pod_container_port_name]
        regex: spanloom;admin
      - {source_labels: [__meta_kubernetes_namespace], target_label: namespace}
      - {source_labels: [__meta_kubernetes_pod_name], target_label: pod}
