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
# Sleep needs VLLM_SERVER_DEV_MODE=1, which opens these routes to any client. Each is the start of a path.
blocked_with_sleep:
  [/collective_rpc, /server_info, /sleep, /wake_up, /is_sleeping, /reset_, /pause, /resume, /is_paused, /abort_requests,
   /checkpoint/, /init_weight_, /start_weight_, /start_draft_weight_, /update_weight, /finish_weight_, /weight_,
   /get_world_size]
