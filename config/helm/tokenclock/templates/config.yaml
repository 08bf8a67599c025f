apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "tokenclock.name" . }}
data:
  tokenclock.toml: {{ .Values.config | quote }}
