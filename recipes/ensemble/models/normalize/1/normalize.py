"""The first step: scales pixels to between 0 and 1, and names its worker's GPU."""

import os
from typing import Any

import numpy
import triton_python_backend_utils as triton


class TritonPythonModel:
    def answer(self, request: Any) -> Any:
        image = triton.get_input_tensor_by_name(request, "pixels").as_numpy().astype(numpy.float32) / 255
        gpu = numpy.array([os.environ["CUDA_VISIBLE_DEVICES"]], object)
        return triton.InferenceResponse([triton.Tensor("image", image), triton.Tensor("gpu", gpu)])

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self.answer(request) for request in requests]
