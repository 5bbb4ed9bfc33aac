"""Real llama-servers that take turns on one simulated GPU."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from conftest import BINARY, COMPAT, started

NAMES = ["first", "second", "third"]


@pytest.fixture
def gpulb(tmp_path):
    def upstream(name, model, size):
        command = f"{COMPAT}/bin/llama-server -m {COMPAT}/{model} --alias {name} -t 1 -c 2048 --offline"
        pooled = {"workers": {"min": 0, "max": 1}, "gpu_memory": size}
        return {"preset": "llama-server", "command": command, "match": {"models": [name]}} | pooled

    upstreams = {name: upstream(name, "smol.gguf", "60GiB") for name in NAMES}
    upstreams |= {"absent": upstream("absent", "absent.gguf", "1GiB"), "huge": upstream("huge", "smol.gguf", "90GiB")}
    (tmp_path / "config.yaml").write_text(json.dumps({"listen": 0, "admin": {"listen": 0}, "upstreams": upstreams}))
    with started(tmp_path, [BINARY, "run", "--simulate", "1"], {"XDG_STATE_HOME": str(tmp_path)}) as gpulb:
        yield gpulb


@pytest.fixture
def client(gpulb):
    return openai.OpenAI(base_url=f"http://{gpulb.address}/v1", api_key="none", max_retries=0)


def stream(client, model):
    """Gives the name that the server calls itself, and its answer."""
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    chunks = [
        *client.chat.completions.create(model=model, messages=messages, max_tokens=16, temperature=0, stream=True)
    ]
    return chunks[0].model, "".join(chunk.choices[0].delta.content or "" for chunk in chunks)


def test_listing_starts_nothing_and_each_request_swaps_its_model_in(gpulb, client):
    assert {model.id for model in client.models.list()} == {*NAMES, "absent", "huge"}
    assert client.models.retrieve("second").id == "second" and not gpulb.workers()
    for name in [*NAMES, NAMES[0]]:
        served_by, answer = stream(client, name)
        assert served_by == name and "Paris" in answer
        assert [worker["upstream"] for worker in gpulb.workers()] == [name]


def test_streams_of_all_models_at_once_are_whole(client):
    with ThreadPoolExecutor(6) as pool:
        replies = list(pool.map(lambda name: stream(client, name), NAMES * 4))
    assert [name for name, _ in replies] == NAMES * 4 and all("Paris" in answer for _, answer in replies)


@pytest.mark.parametrize(("model", "code"), [("absent", "start_failed"), ("huge", "no_room")])
def test_the_client_reads_why_a_model_cannot_run(client, model, code):
    with pytest.raises(openai.InternalServerError) as refused:
        stream(client, model)
    assert refused.value.code == code
