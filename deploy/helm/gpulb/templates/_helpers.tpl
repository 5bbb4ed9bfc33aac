{{/* At most 54 characters, which leaves room for "-headless". */}}
{{- define "gpulb.name" -}}
{{- contains "gpulb" .Release.Name | ternary .Release.Name (print .Release.Name "-gpulb") | trunc 54 | trimSuffix "-" -}}
{{- end -}}

{{- define "gpulb.selector" -}}
app.kubernetes.io/name: gpulb
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "gpulb.labels" -}}
{{ include "gpulb.selector" . }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ .Chart.Name }}-{{ .Chart.Version }}
{{- end -}}

{{/* A duration of the config, such as 90, 250ms or 1m 30s, in seconds rounded up. */}}
{{- define "gpulb.seconds" -}}
{{- $text := toString . | lower | nospace -}}
{{- $part := "[0-9]+(\\.[0-9]+)?(ms|s|m|h|$)" -}}
{{- if not (regexMatch (printf "^(%s)+$" $part) $text) -}}
  {{- fail (printf "the chart cannot read the duration %q; write it in ms, s, m or h, or set terminationGracePeriodSeconds" (toString .)) -}}
{{- end -}}
{{- $units := dict "ms" 0.001 "" 1 "s" 1 "m" 60 "h" 3600 -}}
{{- $seconds := 0 -}}
{{- range regexFindAll $part $text -1 -}}
  {{- $seconds = mulf (regexFind "[0-9.]+" .) (regexFind "[a-z]+" . | get $units) | addf $seconds -}}
{{- end -}}
{{- ceil $seconds | int -}}
{{- end -}}

{{/* The defaults here are gpulb's own. The last 5 s are for it to exit. */}}
{{- define "gpulb.terminationGrace" -}}
{{- if kindIs "invalid" .Values.terminationGracePeriodSeconds -}}
  {{- $stop := 0 -}}
  {{- range .Values.config.upstreams -}}
    {{- $times := dig "stop_command" "" . | empty | ternary 1 2 -}}
    {{- $stop = dig "stop_timeout" "10s" . | include "gpulb.seconds" | mul $times | max $stop -}}
  {{- end -}}
  {{- $delay := dig "shutdown" "delay" "0s" .Values.config | include "gpulb.seconds" -}}
  {{- $grace := dig "shutdown" "grace" "30s" .Values.config | include "gpulb.seconds" -}}
  {{- add $delay $grace $stop 5 -}}
{{- else -}}
  {{- int .Values.terminationGracePeriodSeconds -}}
{{- end -}}
{{- end -}}
