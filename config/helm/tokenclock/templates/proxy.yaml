{{- if .Values.proxy.enabled }}
{{- if contains "//127.0.0.1" .Values.upstream }}
{{- fail "a stand-alone proxy needs `upstream`: the model server's Service, such as http://vllm:8000" }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "tokenclock.name" . }}
spec:
  replicas: {{ .Values.proxy.replicas }}
  selector:
    matchLabels: &proxy
      {{- include "tokenclock.podLabels" . | nindent 6 }}
      app.kubernetes.io/component: tokenclock-proxy
  template:
    metadata:
      labels: *proxy
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: {{ .Values.proxy.graceSeconds }}
      containers:
        - args: [serve]
          resources: {{ .Values.resources | default (fromYaml "{requests: {cpu: 250m, memory: 128Mi}, limits: {memory: 1Gi}}") | toJson }}
          lifecycle:
            {{ include "tokenclock.lifecycle" . }}
          {{- include "tokenclock.container" . | nindent 10 }}
      volumes:
        - {{ include "tokenclock.volume" . }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "tokenclock.name" . }}
spec:
  selector:
    {{- include "tokenclock.podLabels" . | nindent 4 }}
    app.kubernetes.io/component: tokenclock-proxy
  ports:
    - {name: http, port: {{ .Values.port }}, targetPort: {{ .Values.port }}}
{{- end }}
