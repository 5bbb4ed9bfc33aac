{{- if .Values.autoscaling.enabled }}
{{- $queues := false }}
{{- range .Values.config.upstreams }}
  {{- $queues = or $queues (dig "concurrency" "auto" . | toString | ne "unlimited") }}
{{- end }}
{{- if not $queues }}
  {{- fail "autoscaling needs concurrency other than unlimited on an upstream, or requests do not queue in gpulb" }}
{{- end -}}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ include "gpulb.name" . }}
  labels: {{- include "gpulb.labels" . | nindent 4 }}
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: Deployment
    name: {{ include "gpulb.name" . }}
  minReplicas: {{ .Values.autoscaling.minReplicas }}
  maxReplicas: {{ .Values.autoscaling.maxReplicas }}
  metrics:
    - type: Pods
      pods:
        metric: {name: gpulb_queue_depth}
        target: {type: AverageValue, averageValue: {{ quote .Values.autoscaling.queueDepth }}}
  # One node at a time: a queue grows far faster than the shortfall that causes it.
  behavior:
    scaleUp:
      stabilizationWindowSeconds: 60
      policies:
        - {type: Pods, value: 1, periodSeconds: 300}
    scaleDown:
      stabilizationWindowSeconds: {{ .Values.autoscaling.scaleDownAfterSeconds }}
      policies:
        - {type: Pods, value: 1, periodSeconds: 600}
{{- end }}
