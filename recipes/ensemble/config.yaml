upstreams:
  triton:
    preset: triton
    command: tritonserver --model-repository models
