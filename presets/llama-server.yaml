# llama.cpp: llama-server -m MODEL.gguf
settings:
  api: openai
  ready: /health
arguments:
  - add: [--host, 127.0.0.1]
  - add: [--port, "{port}"]
