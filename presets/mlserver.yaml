# Seldon MLServer: mlserver start /models
settings:
  api: kserve
  # It says 400 while a model is not ready, which `auto` would let pass.
  ready: /v2/health/ready
  metrics: "{metrics_port}/metrics"
env:
  MLSERVER_HOST: 127.0.0.1
  MLSERVER_HTTP_PORT: "{port}"
  MLSERVER_GRPC_PORT: "{grpc_port}"
  MLSERVER_METRICS_PORT: "{metrics_port}"
  # Each copy needs its own, or they delete each other's files. The default is in `workdir`, which may be read-only.
  MLSERVER_METRICS_DIR: "{scratch}/metrics"
  MLSERVER_ENVIRONMENTS_DIR: "{scratch}/environments"
port:
  hint: if the models' settings.json has http_port, grpc_port, metrics_port or host, remove them, since they win over gpulb's
