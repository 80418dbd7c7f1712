apiVersion: 1
providers:
  - { name: capcritic, type: file, options: { path: /etc/grafana/provisioning/dashboards } }
  # The head writes these when it starts, so they always match its version of Ray.
  - { name: Ray, folder: Ray, type: file, options: { path: /dashboards } }
