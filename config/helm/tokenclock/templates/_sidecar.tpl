{{/*
For the pods of a chart that depends on this one. Pass each `.Subcharts.tokenclock`.
Each gives a single line, so that it can stand at any indentation.
*/}}

{{- define "tokenclock.name" -}}
{{ printf "%s-tokenclock" (.Release.Name | trunc 42 | trimSuffix "-") }}
{{- end }}

{{/* For the pod's labels. The PodMonitor selects by them. */}}
{{- define "tokenclock.podLabels" -}}
tokenclock: {{ include "tokenclock.name" . }}
{{- end }}

{{/* An item of `volumes`. */}}
{{- define "tokenclock.volume" -}}
{name: tokenclock, projected: {sources: [{configMap: {name: {{ include "tokenclock.name" . }}}}, {secret: {name: {{ .Values.sessionKeySecret | default (include "tokenclock.name" .) }}}}]}}
{{- end }}

{{/* The engine's `lifecycle`. A sidecar is signalled only after the engine has exited. */}}
{{- define "tokenclock.lifecycle" -}}
preStop: {httpGet: {path: "/drained?delay=10s&close=true", port: {{ .Values.adminPort }}}}
{{- end }}

{{/* For the engine's `livenessProbe`. A hung engine's streams never end, so its restart must not wait for them. */}}
{{- define "tokenclock.livenessGrace" -}}
terminationGracePeriodSeconds: 15
{{- end }}

{{/* The Service's `targetPort`. Before Kubernetes 1.33, a Service cannot find a native sidecar's port by name. */}}
{{- define "tokenclock.port" -}}
{{ .Values.port }}
{{- end }}

{{/* An item of `initContainers`. */}}
{{- define "tokenclock.sidecar" -}}
{{- $equal := dict "cpu" "500m" "memory" "1Gi" }}
{{- $resources := .Values.resources | default (dict "requests" $equal "limits" $equal) }}
{{- merge (dict "restartPolicy" "Always" "resources" $resources) (include "tokenclock.container" . | fromYaml) | toJson }}
{{- end }}

{{/* Changes with the keys that a running process cannot reload, and only with those, since a roll loads the model again. */}}
{{- define "tokenclock.restartChecksum" -}}
{{- $config := fromToml .Values.config }}
{{- if $config.Error }}{{ fail (printf "`config` is not valid TOML: %s" $config.Error) }}{{ end }}
{{- $whole := omit $config "slo" "stall" "routes" "upstream_tls" "labels" "timeouts" "tls" }}
{{- $labels := omit ($config.labels | default dict) "models" }}
{{- list $whole $labels ($config.timeouts | default dict).tokenizer (empty ($config.tls | default dict).cert_file) | toJson | sha256sum | trunc 16 }}
{{- end }}

{{- define "tokenclock.container" -}}
name: tokenclock
image: {{ printf "%s:%s" .Values.image.repository (toString .Values.image.tag) | quote }}
ports:
  - {name: tokenclock, containerPort: {{ .Values.port }}}
  - {name: tokenclock-adm, containerPort: {{ .Values.adminPort }}}
env:
  - {name: TOKENCLOCK_CONFIG, value: /etc/tokenclock/tokenclock.toml}
  - {name: TOKENCLOCK_UPSTREAM, value: {{ .Values.upstream | quote }}}
  - {name: TOKENCLOCK_LISTEN, value: ":{{ .Values.port }}"}
  - {name: TOKENCLOCK_ADMIN_LISTEN, value: ":{{ .Values.adminPort }}"}
  - {name: TOKENCLOCK_FORWARDING_READY_WHEN, value: {{ dig "forwarding" "ready_when" "replies" (fromToml .Values.config) | quote }}}
  - {name: TOKENCLOCK_REQUEST_LOG, value: {{ dig "request_log" "-" (fromToml .Values.config) | quote }}}
  - {name: TOKENCLOCK_SESSIONS_KEY_FILE, value: {{ dig "sessions" "key_file" "/etc/tokenclock/session.key" (fromToml .Values.config) | quote }}}
  - {name: RESTART_CHECKSUM, value: {{ include "tokenclock.restartChecksum" . | quote }}}
  {{- range .Values.env }}
  - {{ toJson . }}
  {{- end }}
startupProbe:
  httpGet: {path: /healthz, port: {{ .Values.adminPort }}}
  periodSeconds: 1
  failureThreshold: 60
livenessProbe:
  httpGet: {path: /healthz, port: {{ .Values.adminPort }}}
  timeoutSeconds: 5
  {{ include "tokenclock.livenessGrace" . }}
readinessProbe:
  httpGet: {path: /readyz, port: {{ .Values.adminPort }}}
  periodSeconds: 5
  timeoutSeconds: 3
securityContext:
  runAsNonRoot: true
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
  seccompProfile: {type: RuntimeDefault}
volumeMounts:
  - {name: tokenclock, mountPath: /etc/tokenclock, readOnly: true}
{{- end }}
