# yaml-language-server: $schema=config.schema.json
# Runs one worker per GPU behind one endpoint. docs/config.md lists every key.
listen: 127.0.0.1:8000 # HTTP/1.1, HTTP/2 and gRPC; 0.0.0.0:8000 takes other machines too

nvml:
  simulate_if_missing: 4 # with no NVIDIA driver, pretend to have 4 GPUs; remove this on a real host

upstreams:
  echo:
    # Put your own server here, such as: python server.py --port {port}
    command: "{self} echo-worker --port {port}"
    gpus: all # or 0-3, or [0, 2]
