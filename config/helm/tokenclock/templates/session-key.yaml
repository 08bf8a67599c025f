{{- if not .Values.sessionKeySecret }}
{{- /* An upgrade keeps the key, so that old and new pods give a conversation the same id. */}}
{{- $existing := lookup "v1" "Secret" .Release.Namespace (include "tokenclock.name" .) }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "tokenclock.name" . }}
data:
  session.key: {{ dig "data" "session.key" (randAlphaNum 32 | b64enc) $existing | quote }}
{{- end }}
