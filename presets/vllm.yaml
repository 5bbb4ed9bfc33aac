# vLLM: vllm serve MODEL
settings:
  api: openai
  ready: /health
  deep_probe: /health_generate
arguments:
  - add: [--host, 127.0.0.1]
  - add: [--port, "{port}"]
