{{- if .Values.engines.enabled }}
{{- $engines := .Values.engines }}
{{- if or .Values.discovery.selector (not .Values.discovery.enabled) (ne (toString .Values.discovery.port) "8000") }}
{{- fail "engines.enabled needs discovery with its default selector and port" }}
{{- end }}
{{- if ne (.Values.config.handoff | default "nixl") "nixl" }}{{ fail "the chart's engines need config.handoff: nixl" }}{{ end }}
{{- range $role, $count := dict "combined" $engines.combined "aggregator" $engines.aggregators }}
{{- $component := list $ $role }}
{{- $transfer := dict "kv_connector" "NixlConnector" "kv_role" "kv_producer" }}
{{- if eq $role "combined" }}
{{- $transfer = merge (dict "kv_role" "kv_consumer" "kv_load_failure_policy" "recompute") $transfer }}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "router.name" $ }}-{{ $role }}
  namespace: {{ include "router.podNamespace" $ | quote }}
  labels: {{- include "router.labels" $component | nindent 4 }}
spec:
  replicas: {{ int $count }}
  progressDeadlineSeconds: 3600
  strategy:
    rollingUpdate: {maxUnavailable: 1, maxSurge: 0}  # there may be no spare GPU
  selector:
    matchLabels: {{- include "router.selector" $component | nindent 6 }}
  template:
    metadata:
      # No version label: a new router must not restart the engines and empty their caches.
      labels: {{- include "router.selector" $component | nindent 8 }}
        prefill-router/fleet: {{ $.Release.Name | quote }}
        {{ $.Values.discovery.roleLabel }}: {{ $role }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false  # a Service named "vllm" would set VLLM_PORT
      terminationGracePeriodSeconds: {{ add $engines.drainSeconds 30 }}
      imagePullSecrets: {{ toJson $.Values.imagePullSecrets }}
      nodeSelector: {{ toJson $engines.nodeSelector }}
      tolerations: {{ toJson $engines.tolerations }}
      containers:
        - name: vllm
          image: {{ required "set engines.image, such as vllm/vllm-openai:VERSION" $engines.image | quote }}
          command: [vllm, serve]
          args:
            - {{ $engines.model | quote }}
            - --port=8000
            - --enable-prompt-tokens-details
            - --kv-transfer-config
            - {{ toJson $transfer | quote }}
            {{- range $engines.args }}
            - {{ kindIs "string" . | ternary . (toJson .) | quote }}
            {{- end }}
          env:
            - name: VLLM_NIXL_SIDE_CHANNEL_HOST  # by default localhost, which no other pod reaches
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            {{- include "router.secretEnv" (list "VLLM_API_KEY" $.Values.secrets.workerApiKey) | nindent 12 }}
            {{- with $engines.extraEnv }}{{ toYaml . | nindent 12 }}{{ end }}
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:
            httpGet: {path: /health, port: http}
            failureThreshold: 180  # half an hour, to download and load the weights
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          {{- if $engines.drainSeconds }}
          lifecycle:
            preStop:
              sleep: {seconds: {{ int $engines.drainSeconds }}}
          {{- end }}
          resources: {{ toJson $engines.resources }}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
            {{- with $engines.extraVolumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        - name: shm
          emptyDir: {medium: Memory}
        {{- with $engines.extraVolumes }}{{ toYaml . | nindent 8 }}{{ end }}
{{- end }}
{{- end }}
