{{- if .Values.podMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "tokenclock.name" . }}
  labels: {{ toJson .Values.podMonitor.labels }}
spec:
  selector:
    matchLabels:
      {{- include "tokenclock.podLabels" . | nindent 6 }}
  podMetricsEndpoints:
    - port: tokenclock-adm
      interval: {{ .Values.podMonitor.interval }}
      relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_name], targetLabel: instance}
    {{- if and .Values.podMonitor.engineMetrics (not .Values.proxy.enabled) }}
    - port: tokenclock
      interval: {{ .Values.podMonitor.interval }}
    {{- end }}
{{- end }}
{{- if .Values.rules.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "tokenclock.name" . }}
  labels: {{ toJson .Values.rules.labels }}
spec:
  {{- .Files.Get "files/rules.yml" | nindent 2 }}
{{- end }}
{{- if .Values.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "tokenclock.name" . }}-dashboard
  labels: {{ toJson .Values.dashboard.labels }}
data:
  tokenclock.json: |
    {{- .Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
