"""Takes 40 ms for a batch, and 2 ms more for each request in it."""

import time

import triton_python_backend_utils as triton


class TritonPythonModel:
    def execute(self, requests):
        time.sleep(0.04 + 0.002 * len(requests))
        inputs = [triton.get_input_tensor_by_name(request, "x").as_numpy() for request in requests]
        return [triton.InferenceResponse([triton.Tensor("y", x)]) for x in inputs]
