# Text Embeddings Inference: text-embeddings-router --model-id MODEL
# The probe stays `auto`, which suits both its HTTP build and its gRPC build.
settings:
  metrics: /metrics
env:
  # As variables, since a release that lacks one of these flags would refuse it.
  PROMETHEUS_PORT: "{metrics_port}"
  UDS_PATH: "/tmp/text-embeddings-inference-{port}"
arguments:
  - add: [--hostname, 127.0.0.1]
  - add: [--port, "{port}"]
