# Required: a model server's image with gpulb added by deploy/Dockerfile, tag included.
image: ""
imagePullPolicy: IfNotPresent
imagePullSecrets: []

# Pods, each on a node of its own. Ignored with autoscaling.
replicas: 1
# GPUs for each pod: all that a node has.
gpus: 8
gpuResource: nvidia.com/gpu
# CPU and memory, for gpulb and all its workers together.
resources: {}
# The size of /dev/shm, which counts as the pod's memory.
shmSize: 16Gi

# gpulb's config file, less listen and admin.listen. It needs upstreams.
# None is given here, since Helm would add it to yours.
config:
  shutdown:
    # Connections still arrive after SIGTERM, until every node has dropped the endpoint.
    delay: 10s
  log:
    format: json

# For the config's ${VAR}s and for the workers. Secrets belong here, not in the config.
env: []
envFrom: []
volumes: []
volumeMounts: []

# A volume for downloaded models, such as {hostPath: …} or {persistentVolumeClaim: …}. It is mounted at /cache, and
# XDG_CACHE_HOME and XDG_STATE_HOME name it. Without one, each new container downloads and measures its models again.
cache: {}

# How long a pod may take to load its models before it is restarted. Above 600, it is also the default start_timeout.
startupSeconds: 900
# If null: shutdown.delay + shutdown.grace + the longest stop_timeout (twice, with a stop_command) + 5.
terminationGracePeriodSeconds: null

# Listen on [::], for a cluster whose pods have IPv6 addresses.
ipv6: false

service:
  type: ClusterIP
  port: 8000
  annotations: {}
  # ClientIP keeps a client's connections on one pod.
  sessionAffinity: None

disruptionBudget:
  enabled: true
  maxUnavailable: 1

# Needs the Prometheus Operator.
podMonitor:
  enabled: false
  interval: 15s
  # Also scrape the workers' own metrics, as the job gpulb-workers.
  workers: true
  labels: {}

# Needs gpulb_queue_depth in the custom metrics API, and an upstream whose concurrency is not unlimited.
autoscaling:
  enabled: false
  minReplicas: 1
  maxReplicas: 4
  # Waiting requests for each pod, on average.
  queueDepth: 8
  # The queue empties as soon as there are enough pods, which is no sign that there are too many.
  scaleDownAfterSeconds: 1800

nodeSelector: {}
tolerations:
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
runtimeClassName: ""
priorityClassName: ""
serviceAccountName: ""
podAnnotations: {}
podLabels: {}
podSecurityContext: {}
securityContext:
  allowPrivilegeEscalation: false
