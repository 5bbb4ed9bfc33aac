"""NVIDIA's own client, over either transport."""

import numpy
import tritonclient.grpc
import tritonclient.http


class Client:
    def __init__(self, gpulb, transport):
        self.module = getattr(tritonclient, transport)
        self.api = self.module.InferenceServerClient(gpulb.address)
        self.is_http = transport == "http"

    def tensor(self, values, binary=True):
        tensor = self.module.InferInput("x", [1, len(values)], "INT32")
        return tensor.set_data_from_numpy(numpy.array([values], numpy.int32), *[binary] * self.is_http)

    def infer(self, model, tensor, gpu=None, **options):
        """Gives the sum, and the GPU that made it."""
        headers = {} if gpu is None else {"x-gpu-affinity": str(gpu)}
        return tuple(self.api.infer(model, [tensor], headers=headers, **options).as_numpy("y")[0])
