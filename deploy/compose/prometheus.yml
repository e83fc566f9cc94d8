global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: rnnserve
    metrics_path: /metrics
    authorization:
      credentials_file: /tmp/api-key
    # Each replica by its own address: through the proxy, their counters would be mixed.
    dns_sd_configs:
      - names: [replica]
        type: A
        port: 8000
        refresh_interval: 10s
