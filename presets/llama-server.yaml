# llama.cpp: llama-server -m MODEL.gguf
settings:
  api: openai
  ready: /health
  metrics: /metrics
env:
  LLAMA_ARG_ENDPOINT_METRICS: 1
arguments:
  - add: [--host, 127.0.0.1]
  - add: [--port, "{port}"]
