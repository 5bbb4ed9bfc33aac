# vLLM on two nodes of eight GPUs. The Secret holds GPULB_API_KEY, and HF_TOKEN if the model needs one.
image: vllm-gpulb:1
replicas: 2
gpus: 8
cache:
  hostPath: {path: /var/cache/gpulb, type: DirectoryOrCreate}

env:
  - {name: MODEL, value: org/model}
envFrom:
  - secretRef: {name: llm-keys}

config:
  api_keys: ["${GPULB_API_KEY}"]
  shutdown:
    grace: 2m # the longest answer
  upstreams:
    llm:
      preset: vllm
      command: vllm serve ${MODEL}
      concurrency: 64
