# The model server. For a stand-alone proxy, its Service, such as http://vllm:8000.
upstream: http://127.0.0.1:8000
port: 8080
adminPort: 9464

image:
  # Build it from the Dockerfile, and push it to your own registry.
  repository: tokenclock
  tag: 0.1.0

# The configuration file, as TOML. Running pods reload it when it changes, and they roll if a key changes that needs a restart.
config: |
  # With no CPU limit, the default would be one worker for each of the node's cores.
  workers = 2

# The chart makes a Secret with which all pods give a conversation the same session id. `helm template`, and so Argo CD,
# would make a new one each time. There, name a Secret of your own, with at least 16 random bytes under `session.key`.
sessionKeySecret: ""

# More variables, such as OTEL_EXPORTER_OTLP_ENDPOINT, in the form of a container's `env`.
env: []

# Unless this is set, a sidecar has 500m of CPU and 1Gi as both its requests and its limits, so that a Guaranteed pod
# stays Guaranteed and its engine keeps its pinned cores. That is enough for about 20,000 chunks a second.
# A stand-alone proxy requests 250m and 128Mi, and has a limit of 1Gi and none on CPU, since throttling delays tokens.
resources: {}

# A Deployment and a Service of its own. Leave it off if only the sidecar template is used.
proxy:
  enabled: false
  replicas: 1
  graceSeconds: 300

# These two need the Prometheus Operator. `labels` are those that your Prometheus selects by.
podMonitor:
  enabled: false
  labels: {}
  interval: 15s
  # Also scrapes the engine's own /metrics through the sidecar. A stand-alone proxy never does.
  engineMetrics: true
rules:
  enabled: false
  labels: {}

# A ConfigMap for Grafana's dashboard sidecar.
dashboard:
  enabled: false
  labels: {grafana_dashboard: "1"}
