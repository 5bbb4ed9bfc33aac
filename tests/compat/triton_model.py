"""Answers with the sum of its input, over the whole sequence if there is one, and with its GPU."""

import os
from collections import Counter

import numpy
import triton_python_backend_utils as triton


class TritonPythonModel:
    def initialize(self, _):
        self.totals = Counter()

    def answer(self, request):
        total = triton.get_input_tensor_by_name(request, "x").as_numpy().sum()
        if sequence := request.correlation_id():
            total = self.totals[sequence] = self.totals[sequence] + total
        output = numpy.array([[total, int(os.environ["CUDA_VISIBLE_DEVICES"])]], numpy.int32)
        return triton.InferenceResponse([triton.Tensor("y", output)])

    def execute(self, requests):
        return [self.answer(request) for request in requests]
