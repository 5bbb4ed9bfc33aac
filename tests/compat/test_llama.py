import json
import re

import openai
import pytest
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
