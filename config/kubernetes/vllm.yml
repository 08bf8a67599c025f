# vLLM with tokenclock as a native sidecar. Needs Kubernetes 1.29 or later.
apiVersion: v1
kind: ConfigMap
metadata:
  name: tokenclock
data:
  tokenclock.toml: |
    upstream = "http://127.0.0.1:8000"
    provider = "vllm"
    # Records go to standard output, where `kubectl logs` and log collectors find them.
    request_log = "-"
    # With no CPU limit, the default would be one worker for each of the node's cores.
    workers = 2

    [forwarding]
    health_path = "/health"

    [[slo]]
    name = "interactive"
    ttft = "1s"
    tpot = "60ms"
    max_gap = "2s"
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm
spec:
  selector:
    matchLabels: {app: vllm}
  template:
    metadata:
      labels: {app: vllm}
    spec:
      # Covers the preStop delay and the longest stream that should survive a rollout.
      terminationGracePeriodSeconds: 300
      initContainers:
        - name: tokenclock
          # Build it from the Dockerfile, and push it to your own registry.
          image: tokenclock:0.1.0
          restartPolicy: Always
          args: [serve, --config, /etc/tokenclock/tokenclock.toml]
          ports:
            - {name: http, containerPort: 8080}
            - {name: admin, containerPort: 9464}
          # vLLM starts only after this probe passes, so it must not depend on vLLM.
          startupProbe:
            httpGet: {path: /healthz, port: 9464}
            periodSeconds: 1
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: 9464}
            timeoutSeconds: 5
            terminationGracePeriodSeconds: 15
          readinessProbe:
            httpGet: {path: /readyz, port: 9464}
            periodSeconds: 5
            timeoutSeconds: 3
          # No CPU limit: throttling would delay tokens. If you give vLLM equal requests and limits so that its
          # cores are pinned, do the same here, or the pod is not Guaranteed: {cpu: 500m, memory: 1Gi}.
          resources:
            requests: {cpu: 250m, memory: 128Mi}
            limits: {memory: 1Gi}
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: tokenclock, mountPath: /etc/tokenclock, readOnly: true}
      containers:
        - name: vllm
          image: vllm/vllm-openai:v0.35.0
          args: [HuggingFaceTB/SmolLM2-135M-Instruct, --host, 0.0.0.0, --port, "8000"]
          # A sidecar is signalled only after the engine has exited, so the engine waits here: ten
          # seconds for its endpoint to be removed, and then until no request is in flight.
          lifecycle:
            preStop:
              httpGet: {path: "/drained?delay=10s&close=true", port: 9464}
          # These ask vLLM directly. Through the sidecar, a fault of the sidecar's would get vLLM killed.
          startupProbe:
            httpGet: {path: /health, port: 8000}
            failureThreshold: 180
          livenessProbe:
            httpGet: {path: /health, port: 8000}
            timeoutSeconds: 5
            failureThreshold: 6
            # A hung engine's streams never end, so its restart must not wait for them.
            terminationGracePeriodSeconds: 15
          resources:
            limits: {nvidia.com/gpu: "1"}
          volumeMounts:
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: tokenclock
          configMap: {name: tokenclock}
        - name: shared-memory
          emptyDir: {medium: Memory}
---
apiVersion: v1
kind: Service
metadata:
  name: vllm-api
spec:
  selector: {app: vllm}
  ports:
    # A number, because before Kubernetes 1.33 a Service cannot find a native sidecar's port by name.
    - {name: http, port: 80, targetPort: 8080}
