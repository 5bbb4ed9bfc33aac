# SGLang: python -m sglang.launch_server --model-path MODEL
settings:
  api: openai
  ready: /health
  deep_probe: /health_generate
  # It has the page only with --enable-metrics.
  metrics: /metrics
memory_flags: [--mem-fraction-static, --max-total-tokens, --config]
env:
  # Otherwise each probe generates a token, which would show as foreign load.
  SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION: 0
port:
  # With DP attention it binds these too. 32 apart, one worker's +233 would be among another's ports.
  offsets: [13, 233, 234, 235, 236, 237, 238, 239]
  spacing: 40
  # For NCCL.
  random_from: 22000
arguments:
  - add: [--host, 127.0.0.1]
  - add: [--port, "{port}"]
