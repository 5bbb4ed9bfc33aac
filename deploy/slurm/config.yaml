# Port 0 takes a free one, since jobs share a node's ports. The job's log names both.
listen: ${LISTEN:-0.0.0.0:0}
api_keys: ["${GPULB_API_KEY}"]
admin:
  listen: 127.0.0.1:0
  token: ${GPULB_ADMIN_TOKEN}

upstreams:
  llm:
    preset: vllm
    command: vllm serve ${MODEL}
    gpus: all # of those that Slurm gave the job
