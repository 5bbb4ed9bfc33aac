{{- $grace := include "gpulb.terminationGrace" . -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "gpulb.name" . }}
  labels: {{- include "gpulb.labels" . | nindent 4 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ int .Values.replicas }}
  {{- end }}
  strategy:
    type: RollingUpdate
    # A new pod needs the GPUs of an old one, unless a node stands idle.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  # One pod's drain, ten minutes to pull the image, and the next one's start.
  progressDeadlineSeconds: {{ add $grace 600 .Values.startupSeconds }}
  selector:
    matchLabels: {{- include "gpulb.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "gpulb.selector" . | nindent 8 }}
        {{- with .Values.podLabels }}{{ toYaml . | nindent 8 }}{{ end }}
      annotations:
        # Only the keys that gpulb reads once. It applies any other edit itself, in the same pod.
        checksum/restart: {{ list .Values.ipv6 .Values.config.threads (dig "nvml" "simulate_if_missing" 0 .Values.config) | toJson | sha256sum | quote }}
        {{- with .Values.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      terminationGracePeriodSeconds: {{ $grace }}
      # A Service named vllm would set VLLM_PORT, which vLLM reads.
      enableServiceLinks: false
      automountServiceAccountToken: false
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {{- include "gpulb.selector" . | nindent 18 }}
      {{- range $key := list "imagePullSecrets" "nodeSelector" "tolerations" "runtimeClassName" "priorityClassName" "serviceAccountName" }}
      {{- with get $.Values $key }}
      {{ $key }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      securityContext: {{ toJson .Values.podSecurityContext }}
      containers:
        - name: gpulb
          image: {{ required "image is required; build one with deploy/Dockerfile" .Values.image | quote }}
          imagePullPolicy: {{ .Values.imagePullPolicy }}
          args: [run, --config, /etc/gpulb/config.yaml]
          {{- $env := .Values.env | default list }}
          {{- if .Values.cache }}{{ $env = prepend $env (dict "name" "XDG_CACHE_HOME" "value" "/cache") }}{{ end }}
          {{- if .Values.cache }}{{ $env = prepend $env (dict "name" "XDG_STATE_HOME" "value" "/cache") }}{{ end }}
          {{- with $env }}
          env: {{ toJson . }}
          {{- end }}
          {{- range $key := list "envFrom" "securityContext" }}
          {{- with get $.Values $key }}
          {{ $key }}: {{ toJson . }}
          {{- end }}
          {{- end }}
          resources: {{ dict "limits" (dict .Values.gpuResource .Values.gpus) | mergeOverwrite (deepCopy .Values.resources) | toJson }}
          ports:
            - {name: traffic, containerPort: 8000}
            - {name: admin, containerPort: 8099}
          # On the admin port, which has no TLS.
          startupProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: {{ div (add .Values.startupSeconds 4) 5 }}
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 2
          # Slow to fail, since a restart loads every model again.
          livenessProbe:
            httpGet: {path: /livez, port: admin}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          # So that kubectl describe shows why a config was refused.
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            # The whole folder, since a subPath mount is never updated.
            - {name: config, mountPath: /etc/gpulb, readOnly: true}
            - {name: shm, mountPath: /dev/shm}
            {{- if .Values.cache }}
            - {name: model-cache, mountPath: /cache}
            {{- end }}
            {{- with .Values.volumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        - name: config
          configMap:
            name: {{ include "gpulb.name" . }}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: {{ .Values.shmSize }}}
        {{- with .Values.cache }}
        - {{ merge (dict "name" "model-cache") . | toJson }}
        {{- end }}
        {{- with .Values.volumes }}{{ toYaml . | nindent 8 }}{{ end }}
