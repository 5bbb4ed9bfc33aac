{{- if not .Values.config.upstreams }}
  {{- fail "config.upstreams is required" }}
{{- end }}
{{- if or (hasKey .Values.config "listen") (dig "admin" "listen" "" .Values.config) }}
  {{- fail "the chart sets config.listen and config.admin.listen; for another port, set service.port" }}
{{- end }}
{{- /* Probes and Services come to the pod's address, not to loopback. */}}
{{- $host := .Values.ipv6 | ternary "[::]" "0.0.0.0" }}
{{- $listeners := dict "listen" (print $host ":8000") "admin" (dict "listen" (print $host ":8099")) }}
{{- $config := mergeOverwrite (deepCopy .Values.config) $listeners }}
{{- /* With its own default, gpulb would end a slow load before the startup probe does. */}}
{{- range $config.upstreams }}
  {{- if and (hasKey . "command") (not (hasKey . "start_timeout")) }}
    {{- $_ := set . "start_timeout" (printf "%ds" (max 600 $.Values.startupSeconds)) }}
  {{- end }}
{{- end }}
{{- $config = toYaml $config }}
{{- /* Helm reads a bare {port} in a list as a map, and writes it as "port: null". */}}
{{- $config = regexReplaceAll `(?m)^( *- )(\w*port|socket|scratch|gpu|gpu_uuid|worker|self): null$` $config `${1}"{${2}}"` -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "gpulb.name" . }}
  labels: {{- include "gpulb.labels" . | nindent 4 }}
data:
  config.yaml: |
    {{- $config | nindent 4 }}
