upstreams:
  ollama:
    preset: ollama
    command: ollama serve
    pin_by: uuid
