# A Gradio app: python app.py
settings:
  # A call is a POST and a GET, and both must reach one copy.
  sticky: cookie
  # Gradio has a queue of its own, and a job runs whether or not its result is being read.
  concurrency: unlimited
# Each client keeps a heartbeat stream open. Gradio 4 has it without /gradio_api.
unqueued_paths:
  - /gradio_api/heartbeat/
  - /heartbeat/
  # The client gives up on a join after 5 s. The stream that brings the result takes the slot.
  - /gradio_api/queue/join
  - /queue/join
  - /login
  - /gradio_api/cancel
  - /gradio_api/reset
  - /gradio_api/info
  - /gradio_api/upload
  - /gradio_api/file=
  - /config
  - /assets/
  - /static/
  - /theme.css
env:
  GRADIO_SERVER_NAME: 127.0.0.1
  GRADIO_SERVER_PORT: "{port}"
port:
  hint: remove server_port and server_name from the app's launch(), since they win over gpulb's
