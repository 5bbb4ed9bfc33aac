# NVIDIA Triton Inference Server: tritonserver --model-repository /models
settings:
  api: kserve
  # Not ready is 400 there, which `auto` would let pass.
  ready: /v2/health/ready
  metrics: "{metrics_port}/metrics"
arguments:
  - add: [--http-address, 127.0.0.1]
  - add: [--http-port, "{port}"]
  - add: [--grpc-address, 127.0.0.1]
    unless: [--allow-grpc false, --allow-grpc off, --allow-grpc 0]
  - add: [--grpc-port, "{grpc_port}"]
    unless: [--allow-grpc false, --allow-grpc off, --allow-grpc 0]
  # Every copy opens a metrics port, and exits if that is taken.
  - add: [--metrics-address, 127.0.0.1]
    unless: [--allow-metrics false, --allow-metrics off, --allow-metrics 0]
  - add: [--metrics-port, "{metrics_port}"]
    unless: [--allow-metrics false, --allow-metrics off, --allow-metrics 0]
  # Otherwise one load that fails makes it unready until it restarts, though its other models still serve.
  - add: [--strict-readiness=false]
