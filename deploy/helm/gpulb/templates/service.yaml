apiVersion: v1
kind: Service
metadata:
  name: {{ include "gpulb.name" . }}
  labels: {{- include "gpulb.labels" . | nindent 4 }}
  {{- with .Values.service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  sessionAffinity: {{ .Values.service.sessionAffinity }}
  selector: {{- include "gpulb.selector" . | nindent 4 }}
  ports:
    - {name: traffic, port: {{ .Values.service.port }}, targetPort: traffic}
---
# Resolves to every ready pod, for clients that spread gRPC calls or keep to one pod.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "gpulb.name" . }}-headless
  labels: {{- include "gpulb.labels" . | nindent 4 }}
spec:
  clusterIP: None
  selector: {{- include "gpulb.selector" . | nindent 4 }}
  ports:
    - {name: traffic, port: 8000, targetPort: traffic}
