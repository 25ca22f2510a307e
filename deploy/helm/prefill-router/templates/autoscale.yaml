{{- with .Values.engines.autoscale }}
{{- if include "engines.count" (list "autoscale.max" .max) | int }}
{{- $name := printf "%s-combined" (include "router.name" $) }}
{{- if not $.Values.engines.enabled }}{{ fail "engines.autoscale needs engines.enabled" }}{{ end }}
{{- if not $.Values.monitoring.serviceMonitor }}{{ fail "engines.autoscale needs monitoring.serviceMonitor, by whose labels it finds the routers' metrics" }}{{ end }}
{{- $least := (include "engines.layout" $ | fromJson).combined | int }}
{{- if not (and (ge $least 1) (gt (int .max) $least)) }}
{{- fail (printf "engines.autoscale.max must be above engines.combined, which is the least: that is %d now, and must be 1 or more" $least) }}
{{- end }}
{{- if not (and (gt (float64 .saturation) 0.0) (le (float64 .saturation) 1.0)) }}
{{- fail "engines.autoscale.saturation must be above 0 and at most 1, such as 0.8" }}
{{- end }}
{{- if not (regexMatch "^https?://." (toString .prometheus)) }}
{{- fail "set engines.autoscale.prometheus, such as http://prometheus-operated.monitoring:9090" }}
{{- end }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ $name }}
  namespace: {{ include "router.podNamespace" $ | quote }}
  labels: {{- include "router.labels" (list $ "combined") | nindent 4 }}
spec:
  scaleTargetRef: {name: {{ $name }}}
  minReplicaCount: {{ $least }}
  maxReplicaCount: {{ int .max }}
  advanced:
    horizontalPodAutoscalerConfig:
      name: {{ $name }}  # KEDA's own would pass 63 characters with a long release name
      behavior:
        scaleUp:  # refused clients that retry can make the demand look larger than it is
          policies: [{type: Percent, value: 50, periodSeconds: 120}]
        scaleDown:  # each pod that goes takes its cache along
          stabilizationWindowSeconds: 900
          policies: [{type: Pods, value: 1, periodSeconds: 600}]
  triggers:
    - type: prometheus
      metricType: Value  # the ready pods, times the figure over its threshold
      metadata:
        serverAddress: {{ quote .prometheus }}
        query: 'max(avg by (model) (avg_over_time(router_saturation{namespace="{{ $.Release.Namespace }}", service="{{ include "router.name" $ }}"}[2m])))'
        threshold: {{ quote .saturation }}
        ignoreNullValues: "false"  # with no figure, the fleet keeps its size
{{- end }}
{{- end }}
