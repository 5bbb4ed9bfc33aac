upstreams:
  llm:
    command: llama-server -m ${MODEL} --alias chat --parallel ${SLOTS:-2} --ctx-size 4096 --host 127.0.0.1 --port {port}
    concurrency: ${SLOTS:-2}
    api: openai
    ready: /health
