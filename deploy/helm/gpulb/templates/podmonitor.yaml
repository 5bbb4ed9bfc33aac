{{- if .Values.podMonitor.enabled -}}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "gpulb.name" . }}
  labels:
    {{- include "gpulb.labels" . | nindent 4 }}
    {{- with .Values.podMonitor.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  # Gives job="gpulb", which the alert rules expect.
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels: {{- include "gpulb.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - {port: admin, path: /metrics, interval: {{ .Values.podMonitor.interval }}}
    {{- if .Values.podMonitor.workers }}
    - port: admin
      path: /metrics/workers
      interval: {{ .Values.podMonitor.interval }}
      # A job of its own, or the two pages would share one `up` series.
      relabelings: [{action: replace, targetLabel: job, replacement: gpulb-workers}]
    {{- end }}
{{- end }}
