{{/* Short enough for the longest suffix, "-aggregator". */}}
{{- define "router.name" -}}
{{- ternary .Release.Name (printf "%s-router" .Release.Name) (contains "router" .Release.Name) | trunc 52 | trimSuffix "-" -}}
{{- end }}

{{/* These two take (list ROOT COMPONENT). */}}
{{- define "router.selector" -}}
app.kubernetes.io/name: prefill-router
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "router.labels" -}}
{{ include "router.selector" . }}
app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end }}

{{- define "router.podSelector" -}}
{{- .Values.discovery.selector | default (printf "prefill-router/fleet=%s" .Release.Name) -}}
{{- end }}

{{- define "router.podNamespace" -}}
{{- .Values.discovery.namespace | default .Release.Namespace -}}
{{- end }}

{{- define "router.runsValkey" -}}
{{- if and (gt (int .Values.replicaCount) 1) (not .Values.valkey.url) }}true{{ end -}}
{{- end }}

{{- define "router.scheme" -}}
{{- if dig "tls" "cert" "" .Values.config }}https{{ else }}http{{ end -}}
{{- end }}

{{- define "router.image" -}}
image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* Valkey and the canary go where the routers do. */}}
{{- define "router.sidePlacement" -}}
automountServiceAccountToken: false
enableServiceLinks: false
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
nodeSelector: {{ toJson .Values.nodeSelector }}
tolerations: {{ toJson .Values.tolerations }}
{{- end }}

{{- define "router.hasApiKeys" -}}
{{- $variables := list }}
{{- range .Values.extraEnv }}{{ $variables = append $variables .name }}{{ end }}
{{- if or .Values.secrets.apiKeys (has "ROUTER_API_KEYS" $variables) }}true{{ end -}}
{{- end }}

{{/* Prometheus needs a key to read each API key's usage. The chart makes one, unless `secrets` names one. */}}
{{- define "router.makesMetricsKey" -}}
{{- if and .Values.monitoring.serviceMonitor (include "router.hasApiKeys" .) (not .Values.secrets.metricsKey) }}true{{ end -}}
{{- end }}

{{/* Gives the Secret's name and key as YAML, or nothing. */}}
{{- define "router.metricsKey" -}}
{{- if include "router.makesMetricsKey" . -}}
{name: {{ include "router.name" . }}-metrics, key: metrics-key}
{{- else if .Values.secrets.metricsKey }}
{{- toJson .Values.secrets.metricsKey }}
{{- end }}
{{- end }}

{{/* Takes (list VARIABLE REFERENCE). */}}
{{- define "router.secretEnv" -}}
{{- $variable := first . }}
{{- with last . }}
- name: {{ $variable }}
  valueFrom:
    secretKeyRef:
      name: {{ required "each entry of `secrets` needs a name and a key" .name | quote }}
      key: {{ required "each entry of `secrets` needs a name and a key" .key | quote }}
{{- end }}
{{- end }}

{{- define "router.restricted" -}}
runAsNonRoot: true
runAsUser: 10001
runAsGroup: 10001
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- define "router.config" -}}
{{- $config := deepCopy .Values.config }}
{{- range list "api_keys" "admin_key" "metrics_key" "worker_api_key" }}
{{- if hasKey $config . }}{{ fail (printf "config.%s would be stored in a ConfigMap: put it in a Secret, and name that under `secrets`" .) }}{{ end }}
{{- end }}
{{- range $key, $value := dict "host" "service" "port" "service.port" "kubernetes" "discovery" "valkey" "valkey" "allow_anonymous" "allowAnonymous" }}
{{- if hasKey $config $key }}{{ fail (printf "the chart sets config.%s itself: use the value `%s`" $key $value) }}{{ end }}
{{- end }}
{{- range keys (omit .Values.secrets "apiKeys" "adminKey" "metricsKey" "workerApiKey" "valkeyPassword") }}
{{- fail (printf "secrets.%s is unknown: choose from apiKeys, adminKey, metricsKey, workerApiKey, valkeyPassword" .) }}
{{- end }}
{{- if regexMatch ":[^/]*@" .Values.valkey.url }}{{ fail "valkey.url holds a password: use secrets.valkeyPassword" }}{{ end }}
{{- $config = merge $config (dict "version" 1 "host" "0.0.0.0" "port" 8000 "usage_dir" "/var/lib/router-usage") }}
{{- with .Values.discovery }}
{{- if .enabled }}
{{- $pods := dict "selector" (include "router.podSelector" $) "namespace" (include "router.podNamespace" $) }}
{{- $_ := set $config "kubernetes" (merge $pods (dict "port" .port "scheme" .scheme "role_label" .roleLabel)) }}
{{- else if not $config.workers }}
{{- fail "no workers: set discovery.enabled, or list config.workers" }}
{{- end }}
{{- end }}
{{- if or .Values.valkey.url (include "router.runsValkey" .) }}
{{- $url := .Values.valkey.url | default (printf "valkey://%s-valkey:6379" (include "router.name" .)) }}
{{- $_ := set $config "valkey" (dict "url" $url "prefix" (printf "%s:%s" .Release.Namespace .Release.Name)) }}
{{- end }}
{{- if .Values.engines.kvPool }}
{{- $config = merge $config (dict "handoff" "store" "kv_pool" (printf "http://%s:9003/metrics" (include "engines.master" .))) }}
{{- end }}
{{- if .Values.profile }}
{{- if $config.profile }}{{ fail "give profile or config.profile, not both" }}{{ end }}
{{- $_ := set $config "profile" "/etc/router/profile.yaml" }}
{{- end }}
{{- /* Claude Code asks for claude-* models. */}}
{{- $aliases := $config.model_aliases | default dict }}
{{- $nameFlag := regexFind "--served.model.name[= ][^ ]+" (join " " .Values.engines.args) }}
{{- $servedName := regexReplaceAll "^[^= ]+." $nameFlag "" | default .Values.engines.model }}
{{- if and .Values.engines.enabled (not (hasKey $aliases "*")) (not (hasKey $aliases "claude*")) }}
{{- $_ := set $config "model_aliases" (merge $aliases (dict "claude-*" $servedName)) }}
{{- end }}
{{- toYaml $config }}
{{- end }}
