upstreams:
  llm:
    preset: vllm
    command: |
      docker run --rm --name llm-{port} --gpus device={gpu_uuid} --ipc host
        -p 127.0.0.1:{port}:{port}
        # One download serves all the copies.
        -v ~/.cache/huggingface:/root/.cache/huggingface
        vllm/vllm-openai Qwen/Qwen3-0.6B --host 0.0.0.0
    stop_command: docker rm -f llm-{port}
