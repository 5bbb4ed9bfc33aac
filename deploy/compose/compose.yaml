# vLLM on every GPU of this host. Put MODEL and GPULB_ADMIN_TOKEN in .env beside this file, and run
#   docker compose up --build --wait
name: gpulb

services:
  gpulb:
    build:
      context: ../..
      dockerfile: deploy/Dockerfile
      args:
        BASE: ${BASE:-vllm/vllm-openai}
    environment:
      MODEL: ${MODEL:?name the model to serve}
      GPULB_ADMIN_TOKEN: ${GPULB_ADMIN_TOKEN:?choose a token for the admin port}
      HF_TOKEN:
      HF_HOME: /cache
      # For the sizes that the pool has measured.
      XDG_STATE_HOME: /cache
    ports:
      # Set api_keys in the config before you open these to other machines.
      - 127.0.0.1:8000:8000
      - 127.0.0.1:8099:8099
    volumes:
      # The folder, since a mounted file goes stale when an editor replaces it.
      - ./config:/etc/gpulb:ro
      - cache:/cache
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
    # All workers share it, and the default is 64 MB.
    shm_size: 16gb
    # More than shutdown.delay + shutdown.grace + stop_timeout (twice, with a stop_command). The default is 10 s.
    stop_grace_period: 60s
    restart: unless-stopped

volumes:
  cache:
