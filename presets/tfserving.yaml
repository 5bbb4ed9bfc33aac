# TensorFlow Serving: tensorflow_model_server --model_name=NAME --model_base_path=/models/NAME
# It has no flag for its address, so it listens on every interface.
settings:
  api: tfserving
  # It has no route for its own health, and opens its ports once the models are loaded.
  ready: tcp
arguments:
  - add: ["--port={grpc_port}"]
  - add: ["--rest_api_port={port}"]
