# A Prometheus beside the controller.
global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files: [alerts.yml]
scrape_configs:
  - job_name: gpufleet
    static_configs:
      - targets: ["127.0.0.1:9477"]
  - job_name: vllm
    http_sd_configs:
      - url: http://127.0.0.1:9477/targets
        refresh_interval: 30s
