"""Answers with the sum of its input, and with its GPU."""

import os

import numpy
from mlserver import MLModel
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceResponse


class Add(MLModel):
    async def predict(self, payload):
        total = NumpyCodec.decode_input(payload.inputs[0]).sum()
        output = numpy.array([[total, int(os.environ["CUDA_VISIBLE_DEVICES"])]], numpy.int32)
        return InferenceResponse(model_name=self.name, outputs=[NumpyCodec.encode_output("y", output)])
