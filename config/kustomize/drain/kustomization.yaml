# Makes the engine wait for the drain, adds the grace periods that the Deployment does not set itself, and marks
# the pods that may be Guaranteed.
#
# Kustomize cannot patch "only if this field is unset", but it can select by whether a label is there. So the
# labels are put aside, each object in question stands in for them in turn, and the last patch restores them.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  # The pod. Kubernetes' default of 30 s would cut long streams.
  - target: {kind: Deployment, labelSelector: tokenclock=enabled}
    patch: |
      - {op: move, from: /metadata/labels, path: /savedLabels}
      - {op: copy, from: /spec/template/spec, path: /metadata/labels}
      - {op: add, path: /metadata/labels/tokenclock-looks-at, value: pod}
  - target: {kind: Deployment, labelSelector: "tokenclock-looks-at=pod,!terminationGracePeriodSeconds"}
    patch: |
      - {op: add, path: /spec/template/spec/terminationGracePeriodSeconds, value: 300}

  # The engine. A sidecar is signalled only after the engine has exited, so the engine waits for the drain.
  - target: {kind: Deployment, labelSelector: tokenclock-looks-at=pod}
    patch: |
      - {op: copy, from: /spec/template/spec/containers/0, path: /metadata/labels}
      - {op: add, path: /metadata/labels/tokenclock-looks-at, value: engine}
  - target: {kind: Deployment, labelSelector: "tokenclock-looks-at=engine,!lifecycle"}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/lifecycle, value: {}}
  - target: {kind: Deployment, labelSelector: tokenclock-looks-at=engine}
    patch: |
      - op: add
        path: /spec/template/spec/containers/0/lifecycle/preStop
        value: {httpGet: {path: "/drained?delay=10s&close=true", port: 9464}}

  # Its liveness probe. A hung engine's streams never end, so its restart must not wait for them.
  - target: {kind: Deployment, labelSelector: "tokenclock-looks-at=engine,livenessProbe"}
    patch: |
      - {op: copy, from: /spec/template/spec/containers/0/livenessProbe, path: /metadata/labels}
      - {op: add, path: /metadata/labels/tokenclock-looks-at, value: probe}
  - target: {kind: Deployment, labelSelector: "tokenclock-looks-at=probe,!terminationGracePeriodSeconds"}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/livenessProbe/terminationGracePeriodSeconds, value: 15}

  # Its CPU limit. A pod with one may be Guaranteed, and the engine's cores pinned.
  - target: {kind: Deployment, labelSelector: tokenclock-looks-at}
    patch: |
      - {op: copy, from: /spec/template/spec/containers/0, path: /metadata/labels}
      - {op: add, path: /metadata/labels/tokenclock-looks-at, value: engine}
  - target: {kind: Deployment, labelSelector: "tokenclock-looks-at=engine,resources"}
    patch: |
      - {op: copy, from: /spec/template/spec/containers/0/resources, path: /metadata/labels}
      - {op: add, path: /metadata/labels/tokenclock-looks-at, value: resources}
  - target: {kind: Deployment, labelSelector: "tokenclock-looks-at=resources,limits"}
    patch: |
      - {op: copy, from: /spec/template/spec/containers/0/resources/limits, path: /metadata/labels}
      - {op: add, path: /metadata/labels/tokenclock-looks-at, value: limits}
  - target: {kind: Deployment, labelSelector: "tokenclock-looks-at=limits,cpu"}
    patch: |
      - {op: add, path: /savedLabels/tokenclock-qos, value: guaranteed}

  - target: {kind: Deployment, labelSelector: tokenclock-looks-at}
    patch: |
      - {op: move, from: /savedLabels, path: /metadata/labels}
