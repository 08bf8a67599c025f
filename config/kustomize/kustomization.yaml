# Adds the sidecar to each Deployment that has the label `tokenclock: enabled`, and points each Service
# with that label at it. The engine is taken to be the first container, on port 8000, and the Service's
# first port to be its.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
configMapGenerator:
  - name: tokenclock
    files: [tokenclock.toml]
    # The sidecar reloads the file, and a new name would restart the engine.
    options: {disableNameSuffixHash: true}
components: [drain]
patches:
  - target: {kind: Deployment, labelSelector: tokenclock=enabled}
    path: sidecar.yaml
  # A pod is Guaranteed only if every container's requests equal its limits. `drain` has set this label.
  - target: {kind: Deployment, labelSelector: tokenclock-qos=guaranteed}
    patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: any}
      spec:
        template:
          spec:
            initContainers:
              - name: tokenclock
                resources: {requests: {cpu: 500m, memory: 1Gi}, limits: {cpu: 500m, memory: 1Gi}}
  - target: {kind: Deployment, labelSelector: tokenclock-qos}
    patch: |
      - {op: remove, path: /metadata/labels/tokenclock-qos}
  # A number, because before Kubernetes 1.33 a Service cannot find a native sidecar's port by name.
  - target: {kind: Service, labelSelector: tokenclock=enabled}
    patch: |
      - {op: add, path: /spec/ports/0/targetPort, value: 8080}
