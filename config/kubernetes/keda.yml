# Scales on how full the engines are, which rises before latency does, and on the queue. KEDA divides each query by the replicas.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: vllm
spec:
  scaleTargetRef: {name: vllm}
  minReplicaCount: 1
  maxReplicaCount: 8
  triggers:
    # Near 1, more traffic would mostly queue, whether for work, slots or memory. A pod counts as its fullest engine.
    # Its figure today, times the headroom from `tokenclock plan`, is the most for your SLO.
    - type: prometheus
      metadata:
        serverAddress: http://prometheus-operated.monitoring:9090
        query: sum(max by (instance) (avg_over_time(tokenclock_engine_saturation_ratio{job="vllm"}[2m])))
        threshold: "0.6"
    - type: prometheus
      metadata:
        serverAddress: http://prometheus-operated.monitoring:9090
        query: sum(avg_over_time(tokenclock_requests_in_flight{job="vllm", phase="waiting"}[1m]))
        threshold: "4"
