# Scales on open requests, which rise before latency does. KEDA divides each query by the replicas.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: vllm
spec:
  scaleTargetRef: {name: vllm}
  minReplicaCount: 1
  maxReplicaCount: 8
  triggers:
    # Find the concurrency at which one pod still meets your SLO with `tokenclock bench`.
    - type: prometheus
      metadata:
        serverAddress: http://prometheus-operated.monitoring:9090
        query: sum(avg_over_time(tokenclock_requests_in_flight{job="vllm"}[1m]))
        threshold: "32"
    - type: prometheus
      metadata:
        serverAddress: http://prometheus-operated.monitoring:9090
        query: sum(avg_over_time(tokenclock_requests_in_flight{job="vllm", phase="waiting"}[1m]))
        threshold: "4"
