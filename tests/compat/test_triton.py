import itertools
import queue
import threading
import urllib.request
import uuid

import numpy
import pytest
from conftest import until
from kserve_client import Client
from tritonclient.utils import InferenceServerException, shared_memory

IDS = itertools.count(1)


@pytest.fixture(params=["http", "grpc"])
def client(request, triton):
    triton.until_ready()
    return Client(triton, request.param)


def test_inferences_spread_in_every_encoding(client):
    assert client.api.is_server_ready() and client.api.is_model_ready("add")
    compression = "request_compression_algorithm" if client.is_http else "compression_algorithm"
    answers = {
        client.infer("add", client.tensor([1] * 100_000, binary), **{compression: algorithm})
        for binary, algorithm in itertools.product([True, False], [None, "gzip", "deflate"])
    }
    assert answers == {(100_000, 0), (100_000, 1)}


def test_shared_memory_and_a_loaded_model_reach_every_worker_and_survive_a_crash(client, triton):
    key = f"/gpulb-{uuid.uuid4().hex}"
    region = shared_memory.create_shared_memory_region("frame", key, 8)
    try:
        shared_memory.set_shared_memory_region(region, [numpy.array([[3, 4]], numpy.int32)])
        client.api.register_system_shared_memory("frame", key, 8)
        client.api.load_model("extra")
        tensor = client.module.InferInput("x", [1, 2], "INT32").set_shared_memory("frame", 8)
        assert [client.infer("extra", tensor, gpu) for gpu in (0, 1)] == [(7, 0), (7, 1)]
        triton.crash(1)
        assert client.infer("extra", tensor, 1) == (7, 1)
        client.api.unregister_system_shared_memory("frame")
        client.api.unload_model("extra")
        for gpu in (0, 1):
            with pytest.raises(InferenceServerException, match="frame"):
                client.infer("add", tensor, gpu)
            until(
                "it is unloaded",
                lambda gpu=gpu: not client.api.is_model_ready("extra", headers={"x-gpu-affinity": str(gpu)}),
            )
    finally:
        shared_memory.destroy_shared_memory_region(region)


def test_a_failed_load_gives_tritons_error_and_leaves_every_worker_ready(client):
    with pytest.raises(InferenceServerException, match="this model is broken"):
        client.api.load_model("broken")
    assert all(client.api.is_server_ready(headers={"x-gpu-affinity": gpu}) for gpu in "01")


def test_log_settings_reach_every_worker(client):
    for value in (False, True):
        client.api.update_log_settings({"log_warning": value})
        for gpu in "01":
            settings = client.api.get_log_settings(headers={"x-gpu-affinity": gpu})
            assert (settings["log_warning"] if client.is_http else settings.settings["log_warning"].bool_param) is value


def test_sequences_add_up_until_their_worker_dies(client, triton):
    ids, one = [next(IDS) for _ in range(4)], client.tensor([1])
    homes = [client.infer("total", one, sequence_id=i, sequence_start=True)[1] for i in ids]
    assert sorted(homes) == [0, 0, 1, 1]
    for total in (2, 3, 4):
        assert [client.infer("total", one, sequence_id=i) for i in ids[::-1]] == [(total, gpu) for gpu in homes[::-1]]
    triton.crash(0)
    for i, home in zip(ids, homes, strict=True):
        if home == 0:
            with pytest.raises(InferenceServerException, match="start the sequence again"):
                client.infer("total", one, sequence_id=i)
        else:
            assert client.infer("total", one, sequence_id=i, sequence_end=True) == (5, 1)


def test_a_stream_carries_its_own_sequences_and_refuses_anothers(triton):
    client, replies = Client(triton, "grpc"), queue.Queue()
    own, other, one = next(IDS), next(IDS), client.tensor([1])
    client.infer("total", one, 1, sequence_id=other, sequence_start=True)
    client.api.start_stream(
        lambda result, error: replies.put(error or tuple(result.as_numpy("y")[0])), headers={"x-gpu-affinity": "0"}
    )
    client.api.async_stream_infer("total", [one], sequence_id=own, sequence_start=True)
    client.api.async_stream_infer("total", [one], sequence_id=own, sequence_end=True)
    client.api.async_stream_infer("total", [one], sequence_id=other)
    assert [replies.get(timeout=60) for _ in range(2)] == [(1, 0), (2, 0)]
    assert "on another worker" in str(replies.get(timeout=60))
    client.api.stop_stream()
    assert client.infer("total", one, sequence_id=other, sequence_end=True) == (2, 1)


def test_a_rolling_restart_waits_for_a_sequence_and_fails_no_call(triton):
    client, sequence, done, answers = Client(triton, "grpc"), next(IDS), threading.Event(), []
    one = client.tensor([1])

    def keep_calling():
        while not done.wait(0.01) and len(answers) < 50_000:
            try:
                answers.append(client.infer("add", one)[0])
            except InferenceServerException as error:
                answers.append(error)

    client.infer("total", one, 0, sequence_id=sequence, sequence_start=True)
    caller = threading.Thread(target=keep_calling)
    caller.start()
    try:
        restart = triton.command("restart")
        until("the drain begins", lambda: triton.workers()[0]["state"] == "draining")
        assert client.infer("total", one, sequence_id=sequence, sequence_end=True) == (2, 0)
        assert restart.wait(180) == 0
    finally:
        done.set()
        caller.join()
    assert set(answers) == {1}


def test_upgrades_under_load_keep_a_region_a_sequence_and_a_stream(client, triton):
    key, done, answers, replies = f"/gpulb-{uuid.uuid4().hex}", threading.Event(), [], queue.Queue()
    region, pids = shared_memory.create_shared_memory_region("kept", key, 8), [w["pid"] for w in triton.workers()]
    sequence, streamed, one, streamer = next(IDS), next(IDS), client.tensor([1]), Client(triton, "grpc")

    def keep_calling():
        caller = Client(triton, "http" if client.is_http else "grpc")
        tensor = caller.module.InferInput("x", [1, 2], "INT32").set_shared_memory("kept", 8)
        while not done.wait(0.002) and len(answers) < 50_000:
            try:
                answers.append(caller.infer("add", tensor)[0])
            except Exception as error:
                answers.append(error)

    shared_memory.set_shared_memory_region(region, [numpy.array([[3, 4]], numpy.int32)])
    client.api.register_system_shared_memory("kept", key, 8)
    callers = [threading.Thread(target=keep_calling) for _ in range(3)]
    try:
        home = client.infer("total", one, sequence_id=sequence, sequence_start=True)[1]
        streamer.api.start_stream(lambda result, error: replies.put(error or tuple(result.as_numpy("y")[0])))
        streamer.api.async_stream_infer("add", [streamer.tensor([1])])
        gpu = replies.get(timeout=60)[1]
        for caller in callers:
            caller.start()
        for total in (2, 3, 4):
            assert triton.command("upgrade").wait(180) == 0
            assert client.infer("total", one, sequence_id=sequence, sequence_end=total == 4) == (total, home)
        # The stream still runs in the first process. The newest one learns of the sequence that it starts.
        streamer.api.async_stream_infer("total", [streamer.tensor([1])], sequence_id=streamed, sequence_start=True)
        assert replies.get(timeout=60) == (1, gpu)
        streamer.api.stop_stream()
        for total in (2, 3, 4):
            assert client.infer("total", one, sequence_id=streamed, sequence_end=total == 4) == (total, gpu)
    finally:
        done.set()
        for caller in filter(threading.Thread.is_alive, callers):
            caller.join()
        client.api.unregister_system_shared_memory("kept")
        shared_memory.destroy_shared_memory_region(region)
    assert set(answers) == {7} and [w["pid"] for w in triton.workers()] == pids


def test_each_copys_own_metrics_are_on_one_page(triton):
    page = urllib.request.urlopen(f"http://{triton.admin}/metrics/workers").read().decode()
    for gpu in "01":
        assert f'nv_inference_request_success{{upstream="default",gpu="{gpu}",worker="{gpu}",model="add"' in page
    assert page.count("# TYPE nv_inference_request_success ") == 1
