apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    spec:
      initContainers:
        - name: tokenclock
          image: tokenclock:0.1.0
          restartPolicy: Always
          args: [serve, --config, /etc/tokenclock/tokenclock.toml]
          # So that a hung engine, which still accepts connections, makes the pod unready.
          env: [{name: TOKENCLOCK_FORWARDING_READY_WHEN, value: replies}]
          ports:
            - {name: tokenclock, containerPort: 8080}
            - {name: tokenclock-adm, containerPort: 9464}
          startupProbe: {httpGet: {path: /healthz, port: 9464}, periodSeconds: 1, failureThreshold: 60}
          livenessProbe: {httpGet: {path: /healthz, port: 9464}, timeoutSeconds: 5, terminationGracePeriodSeconds: 15}
          readinessProbe: {httpGet: {path: /readyz, port: 9464}, periodSeconds: 5, timeoutSeconds: 3}
          # No CPU limit: throttling would delay tokens. `kustomization.yaml` adds one if the pod may be Guaranteed.
          resources: {requests: {cpu: 250m, memory: 128Mi}, limits: {memory: 1Gi}}
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: tokenclock, mountPath: /etc/tokenclock, readOnly: true}
      volumes:
        - name: tokenclock
          configMap: {name: tokenclock}
