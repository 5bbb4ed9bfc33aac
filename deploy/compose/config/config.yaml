# A published port does not reach the container's loopback address.
listen: 0.0.0.0:8000
admin:
  listen: 0.0.0.0:8099
  token: ${GPULB_ADMIN_TOKEN}

upstreams:
  llm:
    preset: vllm
    command: vllm serve ${MODEL}
    start_timeout: 15m # as long as the health check waits
