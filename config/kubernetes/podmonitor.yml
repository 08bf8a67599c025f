# For the Prometheus Operator. Add the labels that your Prometheus selects monitors by.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: tokenclock
spec:
  selector:
    matchLabels: {app: vllm}
  # Gives job="vllm", which keda.yml selects.
  jobLabel: app
  podMetricsEndpoints:
    - port: admin
      interval: 15s
      relabelings:
        # The dashboard's per-pod views then show names, not addresses.
        - {sourceLabels: [__meta_kubernetes_pod_name], targetLabel: instance}
    # vLLM's own metrics, through the sidecar.
    - port: http
      interval: 15s
