global:
  scrape_interval: 10s

scrape_configs:
  # The head lists every node's exporter, so nodes that join are scraped too.
  - job_name: ray
    authorization: &ray-token
      type: Bearer # Older versions have no default for it in service discovery.
      credentials_file: /secrets/ray-token
    http_sd_configs:
      - url: http://ray-head:8265/api/prometheus/sd
        authorization: *ray-token
        refresh_interval: 10s

  - job_name: endpoint
    authorization:
      credentials_file: /secrets/api-key
    static_configs:
      - targets: ["endpoint:8000"]
