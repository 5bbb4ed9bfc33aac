"""Asks for a model's status 100 times on one gRPC channel, and prints the GPUs that answered."""

import argparse

import grpc

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("address")
parser.add_argument("--gpu", default="", help="the GPU that must answer")
arguments = parser.parse_args()

# {model_spec: {name: "half_plus_two"}}, encoded here because the generated stubs need all of TensorFlow.
REQUEST = b"\x0a\x0f\x0a\x0dhalf_plus_two"

with grpc.insecure_channel(arguments.address) as channel:
    status: "grpc.UnaryUnaryMultiCallable[bytes, bytes]"
    status = channel.unary_unary("/tensorflow.serving.ModelService/GetModelStatus")
    calls = [status.future(REQUEST, timeout=60, metadata=(("x-gpu-affinity", arguments.gpu),)) for _ in range(100)]
    gpus = set()
    for call in calls:
        call.result()
        gpus.add(dict(call.initial_metadata())["x-gpu-device"])
print(*sorted(gpus))
