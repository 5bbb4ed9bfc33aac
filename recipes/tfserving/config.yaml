upstreams:
  tf:
    preset: tfserving
    command: tensorflow_model_server --model_name=half_plus_two --model_base_path=/models/half_plus_two
    gpus: 0-9
