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
patches:
  # A sidecar is signalled only after the engine has exited, so the engine waits for the drain.
  - target: {kind: Deployment, labelSelector: tokenclock=enabled}
    patch: |
      - op: add
        path: /spec/template/spec/containers/0/lifecycle
        value: {preStop: {httpGet: {path: "/drained?delay=10s&close=true", port: 9464}}}
  - target: {kind: Deployment, labelSelector: tokenclock=enabled}
    path: sidecar.yaml
  - target: {kind: Service, labelSelector: tokenclock=enabled}
    patch: |
      - {op: add, path: /spec/ports/0/targetPort, value: tokenclock}
