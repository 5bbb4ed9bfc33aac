"""The second step: calls an image bright or dark, and names its worker's GPU."""

import os
from typing import Any

import numpy
import triton_python_backend_utils as triton


class TritonPythonModel:
    def answer(self, request: Any) -> Any:
        image = triton.get_input_tensor_by_name(request, "image").as_numpy()
        label = numpy.array(["bright" if image.mean() > 0.5 else "dark"], object)
        gpu = numpy.array([os.environ["CUDA_VISIBLE_DEVICES"]], object)
        return triton.InferenceResponse([triton.Tensor("label", label), triton.Tensor("gpu", gpu)])

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self.answer(request) for request in requests]
