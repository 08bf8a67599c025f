# A simulated model server behind tokenclock, under load, with Prometheus and Grafana:
#   docker compose -f config/compose.yml up --build
# Grafana is then at http://127.0.0.1:3000, and the live page at http://127.0.0.1:9464.
name: tokenclock

x-tokenclock: &tokenclock
  build: ..
  read_only: true
  cap_drop: [ALL]

services:
  simulator:
    <<: *tokenclock
    command: simulate --listen 0.0.0.0:8000 --jitter 0.4 --slowdown 0.01 --failure-rate 0.005

  tokenclock:
    <<: *tokenclock
    environment:
      # Put your own model server here.
      TOKENCLOCK_UPSTREAM: http://simulator:8000
      TOKENCLOCK_REQUEST_LOG: "-"
      TOKENCLOCK_SLO: '[{name = "interactive", ttft = "500ms", tpot = "50ms", max_gap = "2s"}]'
    ports: ["127.0.0.1:8080:8080", "127.0.0.1:9464:9464"]
    stop_grace_period: 40s
    depends_on: [simulator]

  load:
    <<: *tokenclock
    command: bench --target http://tokenclock:8080 --model simulated --request-rate 5 --requests 3000
    restart: unless-stopped
    depends_on: [tokenclock]

  prometheus:
    image: prom/prometheus:v3.5.0
    command: --config.file=/etc/prometheus/prometheus.yml --enable-feature=native-histograms,exemplar-storage,created-timestamp-zero-ingestion
    volumes: ["./prometheus:/etc/prometheus:ro"]
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    image: grafana/grafana:12.2.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/tokenclock.json
    volumes:
      - ../grafana/provisioning:/etc/grafana/provisioning:ro
      - ../grafana/dashboards:/etc/grafana/dashboards:ro
    ports: ["127.0.0.1:3000:3000"]
    depends_on: [prometheus]
