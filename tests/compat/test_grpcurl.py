import json
import subprocess

import pytest
from conftest import COMPAT
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from tritonclient.grpc import model_config_pb2, service_pb2


@pytest.fixture
def grpcurl(triton, tmp_path):
    """Triton has no reflection, so the descriptors come from its client."""
    descriptors = FileDescriptorSet()
    for module in (model_config_pb2, service_pb2):
        module.DESCRIPTOR.CopyToProto(descriptors.file.add())
    (tmp_path / "set").write_bytes(descriptors.SerializeToString())

    def call(method, gpu, *messages):
        flags = ["-plaintext", "-protoset", tmp_path / "set", "-H", f"x-gpu-affinity: {gpu}", "-d", "@"]
        command = [COMPAT / "conda/bin/grpcurl", *flags, triton.address, f"inference.GRPCInferenceService/{method}"]
        return subprocess.run(
            command, input="".join(map(json.dumps, messages)), capture_output=True, text=True, timeout=60
        )

    return call


def request(value, **parameters):
    tensor = {"name": "x", "datatype": "INT32", "shape": [1, 1], "contents": {"int_contents": [value]}}
    return {
        "model_name": "total",
        "inputs": [tensor],
        "parameters": {"sequence_id": {"int64_param": 1 << 40}} | parameters,
    }


def test_a_unary_call_and_a_stream_pass(grpcurl):
    assert json.loads(grpcurl("ServerReady", "", {}).stdout) == {"ready": True}
    yes = {"bool_param": True}
    stream = grpcurl("ModelStreamInfer", 1, request(2, sequence_start=yes), request(3, sequence_end=yes))
    # The 32-bit numbers 5 and 1.
    assert stream.returncode == 0 and "BQAAAAEAAAA=" in stream.stdout


def test_it_shows_gpulbs_own_errors(grpcurl):
    refused = grpcurl("ServerReady", 63, {})
    assert "InvalidArgument" in refused.stderr and "there is no GPU 63" in refused.stderr
