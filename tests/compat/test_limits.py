"""The learned limit and the token counts, with real servers and no `concurrency`."""

import json
import os
import random
import shutil
import sys
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from conftest import BINARY, COMPAT, HERE, started, until


def one_worker(folder, preset, command, env):
    flags = ["--simulate", "1", "--listen", "0", "--admin", "0", "--preset", preset]
    return started(folder, [BINARY, "run", *flags, "--", *command], env)


def llama(folder, slots):
    command = [COMPAT / "conda/bin/llama-server", "-m", COMPAT / "smol.gguf", "-t", "1", "-c", "2048", "--offline"]
    return one_worker(folder, "llama-server", [*command, "-np", str(slots)], {})


def batching_triton(folder):
    server, model = COMPAT / "triton/lib/python3.11/site-packages/pytriton/tritonserver", folder / "models/m"
    (model / "1").mkdir(parents=True)
    shutil.copy(HERE / "triton_batch_model.py", model / "1/model.py")
    (model / "config.pbtxt").write_text(
        'backend: "python" max_batch_size: 8 instance_group [{ kind: KIND_CPU }] dynamic_batching {}\n'
        'input [{ name: "x" data_type: TYPE_INT32 dims: [1] }] output [{ name: "y" data_type: TYPE_INT32 dims: [1] }]'
    )
    command = [server / "bin/tritonserver", "--model-repository", "models", "--backend-directory", server / "backends"]
    env = {"PATH": f"{COMPAT}/triton/bin:{os.environ['PATH']}", "LD_LIBRARY_PATH": f"{sys.base_prefix}/lib"}
    return one_worker(folder, "triton", command, env)


def post(gpulb, path, body):
    headers = {"content-type": "application/json"}
    request = urllib.request.Request(f"http://{gpulb.address}{path}", json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request) as reply:
        return reply.read()


def complete(gpulb):
    body = {"prompt": "Once upon a time", "max_tokens": random.randint(1, 8), "ignore_eos": True}
    post(gpulb, "/v1/completions", body)


def infer(gpulb):
    tensor = {"name": "x", "shape": [1, 1], "datatype": "INT32", "data": [1]}
    post(gpulb, "/v2/models/m/infer", {"inputs": [tensor]})


@contextmanager
def flood(clients, send):
    """Gives a list that grows with each reply. A refusal fails the test."""
    has_ended, replies = threading.Event(), []

    def client():
        while not has_ended.is_set():
            replies.append(send())

    with ThreadPoolExecutor(clients) as pool:
        futures = [pool.submit(client) for _ in range(clients)]
        try:
            yield replies
        finally:
            has_ended.set()
    for future in futures:
        future.result()


def until_the_limit_is(gpulb, least, most):
    until(f"the limit is {least} to {most}", lambda: least <= (gpulb.workers()[0]["concurrency"] or 0) <= most)


@pytest.mark.parametrize(("slots", "least", "most"), [(1, 1, 2), (4, 3, 8)])
def test_llama_servers_slots_are_learned(tmp_path, slots, least, most):
    with llama(tmp_path, slots) as gpulb, flood(16, lambda: complete(gpulb)):
        until_the_limit_is(gpulb, least, most)


def test_tritons_dynamic_batching_gets_a_limit_that_fills_its_batches(tmp_path):
    with batching_triton(tmp_path) as gpulb, flood(48, lambda: infer(gpulb)):
        until_the_limit_is(gpulb, 12, 32)


def test_llama_servers_tokens_are_counted_in_every_api(tmp_path):
    chat = {"messages": [{"role": "user", "content": "Tell a long story."}], "max_tokens": 5, "temperature": 0}
    bodies = {"/v1/chat/completions": chat, "/v1/messages": chat}
    bodies["/v1/responses"] = {"input": "Tell a long story.", "max_output_tokens": 5, "temperature": 0}
    with llama(tmp_path, 1) as gpulb:
        prompt = json.loads(post(gpulb, "/v1/chat/completions", chat))["usage"]["prompt_tokens"]
        for path, body in bodies.items():
            for stream in (False, True):
                post(gpulb, path, body | {"stream": stream})

        def usage():
            with urllib.request.urlopen(f"http://{gpulb.admin}/api/usage") as reply:
                return json.load(reply)["usage"][0]

        until("all are counted", lambda: usage()["requests"] == 7)
        assert (usage()["input_tokens"], usage()["output_tokens"]) == (7 * prompt, 7 * 5)
