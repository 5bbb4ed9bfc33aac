limits:
  body: 4MiB
upstreams:
  frames:
    command: python3 server.py --port {port}
    concurrency: 1
