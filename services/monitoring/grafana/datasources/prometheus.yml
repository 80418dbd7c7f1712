apiVersion: 1
datasources:
  # Ray's boards look for this name.
  - { name: Prometheus, uid: prometheus, type: prometheus, access: proxy, url: "http://prometheus:9090", isDefault: true }
