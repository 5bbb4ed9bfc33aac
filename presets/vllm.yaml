# vLLM: vllm serve MODEL
settings:
  api: openai
  ready: /health
  deep_probe: /health_generate
  metrics: /metrics
# A YAML file of flags may have one of the first two.
memory_flags: [--gpu-memory-utilization, --kv-cache-memory-bytes, --config]
arguments:
  - add: [--host, 127.0.0.1]
  - add: [--port, "{port}"]
