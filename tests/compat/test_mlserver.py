import pytest
from kserve_client import Client
from tritonclient.utils import InferenceServerException


def infer(client, model, gpu=None):
    """MLServer has no binary tensors over HTTP."""
    outputs = [client.module.InferRequestedOutput("y", *[False] * client.is_http)]
    headers = {"content-type": "application/json"} if client.is_http else {}
    headers |= {} if gpu is None else {"x-gpu-affinity": str(gpu)}
    return tuple(
        client.api.infer(model, [client.tensor([1, 2], False)], outputs=outputs, headers=headers).as_numpy("y")[0]
    )


@pytest.mark.parametrize("transport", ["http", "grpc"])
def test_inferences_spread(mlserver, transport):
    client = Client(mlserver, transport)
    assert {infer(client, "add") for _ in range(8)} == {(3, 0), (3, 1)}


def test_an_unload_reaches_every_worker_and_survives_a_crash(mlserver):
    client = Client(mlserver, "grpc")
    client.api.unload_model("extra")
    mlserver.crash(1)
    for gpu in (0, 1):
        with pytest.raises(InferenceServerException, match="not found"):
            infer(client, "extra", gpu)
    client.api.load_model("extra")
    assert [infer(client, "extra", gpu) for gpu in (0, 1)] == [(3, 0), (3, 1)]
