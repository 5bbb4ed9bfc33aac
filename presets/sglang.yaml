# SGLang: python -m sglang.launch_server --model-path MODEL
settings:
  api: openai
  ready: /health
env:
  # Otherwise each probe generates a token, which would show as foreign load.
  SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION: 0
arguments:
  - add: [--host, 127.0.0.1]
  - add: [--port, "{port}"]
