# `docker compose up` trains on CIDEr-D and hinge: on the built-in sample, or on DATA=/path/to/folder. See docs/cluster.md.
# `make test-docker` tests this file, and `make cluster` runs its commands as local processes.
name: capcritic

x-service: &service
  restart: unless-stopped
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: local
    options: { max-size: 10m, max-file: "3" }

x-environment: &environment
  CAPCRITIC_SECRETS: /secrets
  CAPCRITIC_HEARTBEAT: /tmp/heartbeat
  XDG_CACHE_HOME: /cache

# For the services that load models or ask a judge. A variable without a value here is passed on only if it is set.
x-model-environment: &model-environment
  <<: *environment
  # These services share the machine's cores. By default, each of torch's threads would hold one while it waits.
  GOMP_SPINCOUNT: "3000"
  CAPCRITIC_JUDGE_KEY:
  HF_HUB_OFFLINE:
  HF_TOKEN:

# These are generous, since `up` gives up on a service that is only slow as it does on one that has failed.
x-check: &check
  interval: 10s
  timeout: 1m
  retries: 6
  start_period: 30m

x-node: &node
  <<: *service
  image: capcritic:cpu
  pull_policy: never
  environment: *environment
  # Ray's object store takes up to 1.5 GiB of it. Only what is used takes memory.
  shm_size: 2gb
  stop_grace_period: 90s
  volumes: [secrets:/secrets:ro, cache:/cache]
  healthcheck:
    <<: *check
    test: [CMD, capcritic, health]
  depends_on:
    ray-head: { condition: service_healthy }

x-model-node: &model-node
  <<: *node
  environment: *model-environment
  # A judge's URL can use this name for the machine that runs Docker.
  extra_hosts: ["host.docker.internal:host-gateway"]

# A mount cannot be left out, so without MODELS or DATA it gets a small folder that nothing reads.
x-models-mount: &models-mount "${MODELS:-./services/recipes}:/models:ro"
x-data-mount: &data-mount "${DATA:-./services/recipes}:/data:ro"

x-guest: &guest
  <<: *service
  # The group that may read the secrets.
  group_add: ["10001"]

services:
  secrets:
    <<: *service
    # The image that the other services name. It is built once, and again by `up --build`, since a new one restarts them.
    image: capcritic:cpu
    pull_policy: never
    build: { context: ., dockerfile: services/Dockerfile }
    command: capcritic secrets
    environment: *environment
    volumes: [secrets:/secrets]
    network_mode: none
    restart: "no"

  ray-head:
    <<: *node
    command: capcritic node head --host ray-head --port 6380 --dashboard-port 8265
    environment:
      <<: *environment
      RAY_PROMETHEUS_HOST: http://prometheus:9090
      RAY_GRAFANA_HOST: http://grafana:3000
      RAY_GRAFANA_IFRAME_HOST: http://127.0.0.1:${GRAFANA_PORT:-3000}
      RAY_METRICS_GRAFANA_DASHBOARD_OUTPUT_DIR: /dashboards
    volumes: [secrets:/secrets:ro, cache:/cache, dashboards:/dashboards]
    expose: ["6380"]
    ports: ["127.0.0.1:${DASHBOARD_PORT:-8265}:8265"]
    depends_on:
      secrets: { condition: service_completed_successfully }

  scorer:
    <<: *node
    command: capcritic node scorer --join ray-head:6380 --cpus 1
    deploy: { replicas: "${SCORERS:-2}" }

  embedder:
    <<: *model-node
    command: capcritic node embedder --join ray-head:6380
    volumes: [secrets:/secrets:ro, cache:/cache, *models-mount]

  endpoint:
    <<: *model-node
    command: >-
      capcritic serve --ray ray-head:6380 --redis redis://redis:6379 --host 0.0.0.0 --port 8000
      --run /runs/${RUN:-run${DATA:+-data}} ${SERVE_ARGS---rewards cider,hinge}
    volumes: [secrets:/secrets:ro, cache:/cache, runs:/runs:ro, *models-mount]
    ports: ["127.0.0.1:${ENDPOINT_PORT:-8000}:8000"]
    healthcheck:
      <<: *check
      test: [CMD, capcritic, health, "http://127.0.0.1:8000/readyz"]
    depends_on:
      redis: { condition: service_healthy }
      scorer: { condition: service_healthy }
      embedder: { condition: service_healthy }

  learner:
    <<: *model-node
    # `distinctive` is for capcritic's own captioners. A chat model keeps its defaults.
    command: >-
      capcritic train ${DATA:+/data} --out /runs/${RUN:-run${DATA:+-data}} --ray ray-head:6380
      --default-recipe distinctive ${MODEL:+--default-recipe '' --model '${MODEL}'}
      ${TRAIN_ARGS:-}
    # It ends when the run does. After a failure it resumes, but a wrong setting is not tried for ever.
    restart: on-failure:3
    volumes: [secrets:/secrets:ro, cache:/cache, runs:/runs, *data-mount, *models-mount]
    depends_on:
      scorer: { condition: service_healthy }
      embedder: { condition: service_healthy }

  redis:
    <<: *guest
    image: redis:8.2-alpine
    user: redis
    # Only cached vectors expire, so only they are evicted.
    command: >-
      redis-server /secrets/redis.conf --bind 0.0.0.0 --port 6379 --dir /data --appendonly yes
      --maxmemory 12gb --maxmemory-policy volatile-lru
    expose: ["6379"]
    volumes: [secrets:/secrets:ro, redis:/data]
    healthcheck:
      <<: *check
      test: [CMD-SHELL, "REDISCLI_AUTH=$$(cat /secrets/redis-password) redis-cli -u redis://127.0.0.1:6379 ping | grep PONG"]
    depends_on:
      secrets: { condition: service_completed_successfully }

  prometheus:
    <<: *guest
    image: prom/prometheus:v3.5.0
    user: nobody
    entrypoint: prometheus
    command: >-
      --config.file=/etc/prometheus/prometheus.yml --web.listen-address=0.0.0.0:9090
      --storage.tsdb.path=/prometheus --storage.tsdb.retention.time=15d --storage.tsdb.retention.size=2GB
    ports: ["127.0.0.1:${PROMETHEUS_PORT:-9090}:9090"]
    volumes:
      - secrets:/secrets:ro
      - prometheus:/prometheus
      - ./services/monitoring/prometheus.yml:/etc/prometheus/prometheus.yml:ro
    healthcheck:
      <<: *check
      test: [CMD, wget, -q, -O, "-", "http://127.0.0.1:9090/-/ready"]
    depends_on:
      secrets: { condition: service_completed_successfully }

  grafana:
    <<: *guest
    image: grafana/grafana:12.1.0
    user: "472"
    environment:
      GF_SECURITY_ADMIN_PASSWORD__FILE: /secrets/grafana-password
      # The Ray dashboard shows Grafana's panels in frames, and cannot log in for them.
      GF_SECURITY_ALLOW_EMBEDDING: "true"
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/provisioning/dashboards/capcritic.json
      # Otherwise it contacts its makers.
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
      GF_PLUGINS_PUBLIC_KEY_RETRIEVAL_DISABLED: "true"
      GF_SECURITY_DISABLE_GRAVATAR: "true"
    ports: ["127.0.0.1:${GRAFANA_PORT:-3000}:3000"]
    volumes:
      - secrets:/secrets:ro
      - dashboards:/dashboards:ro
      - grafana:/var/lib/grafana
      - ./services/monitoring/grafana/datasources:/etc/grafana/provisioning/datasources:ro
      - ./services/monitoring/grafana/dashboards:/etc/grafana/provisioning/dashboards:ro
    healthcheck:
      <<: *check
      test: [CMD, wget, -q, -O, "-", "http://127.0.0.1:3000/api/health"]
    depends_on:
      ray-head: { condition: service_healthy }
      prometheus: { condition: service_healthy }

volumes:
  secrets:
  cache:
  runs:
  redis:
  prometheus:
  grafana:
  dashboards:
