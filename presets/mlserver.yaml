# Seldon MLServer: mlserver start /models
settings:
  api: kserve
  # It says 400 while a model is not ready, which `auto` would let pass.
  ready: /v2/health/ready
env:
  MLSERVER_HOST: 127.0.0.1
  MLSERVER_HTTP_PORT: "{port}"
  MLSERVER_GRPC_PORT: "{grpc_port}"
  MLSERVER_METRICS_PORT: "{metrics_port}"
  # Each copy needs its own, or they delete each other's files.
  MLSERVER_METRICS_DIR: ".metrics-{gpu}-{worker}"
  MLSERVER_ENVIRONMENTS_DIR: ".envs-{gpu}-{worker}"
