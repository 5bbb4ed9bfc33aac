import json
import re
import urllib.request

import anthropic
import openai
import pytest
from conftest import BINARY, COMPAT, started
from recipe import Recipe


@pytest.fixture
def client(llama):
    return openai.OpenAI(base_url=f"http://{llama.address}/v1", api_key="none", max_retries=0)


def chat(client, *turns):
    """Gives the GPU, and how many of the prompt's tokens llama-server had cached."""
    messages = [{"role": ("user", "assistant")[number % 2], "content": turn} for number, turn in enumerate(turns)]
    reply = client.chat.completions.with_raw_response.create(model="smol", messages=messages, max_tokens=2)
    return reply.headers["x-gpu-device"], reply.parse().timings["cache_n"]


def test_it_lists_its_model_and_streams_an_answer(client):
    assert [model.id for model in client.models.list()] == ["smol"]
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    chunks = client.chat.completions.create(model="smol", messages=messages, max_tokens=16, temperature=0, stream=True)
    assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)


def test_conversations_spread_and_return_to_their_caches(client):
    openings = [f"Here is a list of {thing}. " * 40 for thing in ("rivers", "planets")]
    homes = [chat(client, opening)[0] for opening in openings]
    assert sorted(homes) == ["0", "1"]
    for opening, home in [*zip(openings, homes, strict=True)][::-1]:
        gpu, cached = chat(client, opening, "I see.", "Name one.")
        assert gpu == home and cached > 250


def test_the_client_reads_gpulbs_own_errors(client):
    with pytest.raises(openai.BadRequestError) as refused:
        client.models.list(extra_headers={"x-gpu-affinity": "63"})
    assert refused.value.code == "bad_affinity"


def test_anthropics_client_with_a_key_for_gpulb_and_another_for_the_server(tmp_path):
    command = f"{COMPAT}/bin/llama-server -m {COMPAT}/smol.gguf -t 1 -c 4096 -np 2 --offline --api-key inner-key"
    upstream = {"preset": "llama-server", "command": command, "worker_headers": {"authorization": "Bearer inner-key"}}
    config = {"listen": 0, "admin": {"listen": 0}, "api_keys": ["outer-key"], "upstreams": {"m": upstream}}
    (tmp_path / "config.yaml").write_text(json.dumps(config))
    with started(tmp_path, [BINARY, "run", "--simulate", "2"], {}) as gpulb:
        client = anthropic.Anthropic(base_url=f"http://{gpulb.address}", api_key="outer-key", max_retries=0)
        question = [{"role": "user", "content": "What is the capital of France?"}]
        with client.messages.stream(model="m", messages=question, max_tokens=16, extra_body={"temperature": 0}) as it:
            assert "Paris" in it.get_final_text()
        with pytest.raises(anthropic.AuthenticationError):
            client.with_options(api_key="inner-key").messages.create(model="m", messages=question, max_tokens=1)

        def gpu_for(thing, turn):
            system = [{"type": "text", "text": f"x-anthropic-billing-header: cc_version=2; cch={turn:05x};"}]
            messages = [{"role": "user", "content": f"Here is a list of {thing}. " * 40 + "Go on. " * turn}]
            reply = client.messages.with_raw_response.create(model="m", system=system, messages=messages, max_tokens=1)
            return reply.headers["x-gpu-device"]

        homes = [{gpu_for(thing, turn) for turn in range(3)} for thing in ("rivers", "planets")]
        assert homes in ([{"0"}, {"1"}], [{"1"}, {"0"}])
        page = urllib.request.urlopen(f"http://{gpulb.admin}/metrics/workers").read().decode()
        assert len(re.findall(r'^llamacpp:prompt_tokens_total\{upstream="m",gpu="\d"', page, re.MULTILINE)) == 2


def test_the_recipe_for_one_llm_per_gpu(tmp_path):
    recipe = Recipe("llm", tmp_path)
    with recipe.running(gpus=2):
        assert int(recipe.follow()["tokens"]) > 80
        slots = json.loads(recipe.shell("curl -s localhost:8000/props"))["total_slots"]
        assert f"concurrency: ${{SLOTS:-{slots}}}" in recipe.config.read_text()


def test_the_recipes_line_for_vllm_makes_a_valid_config(tmp_path):
    recipe = Recipe("llm", tmp_path)
    recipe.config.write_text(re.sub(r" *command: .*\n", recipe.blocks("yaml")[1], recipe.config.read_text()))
    assert "vllm serve" in recipe.shell(f"MODEL=org/model gpulb check -c {recipe.config} --simulate 2")
