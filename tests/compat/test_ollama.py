import json
import os
import subprocess
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import anthropic
import openai
import pytest
from conftest import BINARY, COMPAT, started, until
from recipe import Recipe


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Two models need two different files, or Ollama loads them as one."""
    folder = tmp_path_factory.mktemp("home")
    weights = (COMPAT / "smol.gguf").read_bytes()
    (folder / "a.gguf").write_bytes(weights)
    (folder / "b.gguf").write_bytes(weights[:-4] + bytes(4))
    for name in "ab":
        (folder / f"{name}.modelfile").write_text(
            f"FROM {name}.gguf\nPARAMETER num_thread 1\nPARAMETER num_predict 16\nPARAMETER num_ctx 2048\n"
        )
    return folder


@contextmanager
def serving(home, upstreams):
    preset = {"preset": "ollama", "command": [str(COMPAT / "bin/ollama"), "serve"]}
    config = {"listen": 0, "admin": {"listen": 0}, "upstreams": {name: preset | it for name, it in upstreams.items()}}
    (home / "config.yaml").write_text(json.dumps(config))
    with started(home, [BINARY, "run", "--simulate", "4"], {"HOME": str(home)}) as gpulb:

        def ollama(*arguments):
            env = os.environ | {"HOME": str(home), "OLLAMA_HOST": gpulb.address}
            command = [COMPAT / "bin/ollama", *arguments]
            return subprocess.check_output(command, cwd=home, env=env, stdin=subprocess.DEVNULL, text=True, timeout=180)

        for name in "ab":
            ollama("create", name, "-f", f"{name}.modelfile")
        yield gpulb, ollama


def names(table):
    return sorted(line.split()[0] for line in table.splitlines()[1:])


def loaded_copies(gpulb):
    """Asks each Ollama itself."""
    urls = [f"http://127.0.0.1:{worker['ports']['port']}/api/ps" for worker in gpulb.workers()]
    return sorted(model["name"] for url in urls for model in json.load(urllib.request.urlopen(url))["models"])


def test_four_copies_act_as_one(home):
    with serving(home, {"all": {}}) as (gpulb, ollama):
        for model in ["a", "b", "A:latest", "b"] * 2:
            assert ollama("run", model, "Say hello.").strip()
        assert loaded_copies(gpulb) == names(ollama("ps")) == ["a:latest", "b:latest"]

        client = openai.OpenAI(base_url=f"http://{gpulb.address}/v1", api_key="none", max_retries=0)

        def chat(*turns):
            messages = [{"role": ("user", "assistant")[n % 2], "content": turn} for n, turn in enumerate(turns)]
            return client.chat.completions.with_raw_response.create(model="a", messages=messages, max_tokens=8).headers

        openings = [f"Here is a list of {thing}. " * 40 for thing in ("rivers", "planets")]
        with ThreadPoolExecutor() as pool:
            homes = [headers["x-gpu-device"] for headers in pool.map(chat, openings)]
        assert loaded_copies(gpulb) == ["a:latest", "a:latest", "b:latest"]
        for opening, gpu in [*zip(openings, homes, strict=True)] * 2:
            headers = chat(opening, "I see.", "Name one.")
            assert (headers["x-gpu-device"], headers["x-gpu-reason"]) == (gpu, "prefix")

        ollama("stop", "a")
        until("every copy has unloaded it", lambda: loaded_copies(gpulb) == ["b:latest"])
        ollama("cp", "b", "c")
        assert names(ollama("list")) == ["a:latest", "b:latest", "c:latest"]
        assert "llama" in ollama("show", "c")
        ollama("rm", "c")
        assert sorted(model.id for model in client.models.list()) == ["a:latest", "b:latest"]


def test_upstreams_that_are_split_by_model_act_as_one(home):
    upstreams = {name: {"gpus": gpus, "match": {"models": [name]}} for name, gpus in {"a": "0-1", "b": "2-3"}.items()}
    with serving(home, upstreams) as (gpulb, ollama):
        assert ollama("run", "a:latest", "Say hello.").strip()
        client = anthropic.Anthropic(base_url=f"http://{gpulb.address}", api_key="none", max_retries=0)
        messages = [{"role": "user", "content": "Say hello."}]
        reply = client.messages.with_raw_response.create(model="b", messages=messages, max_tokens=4)
        assert reply.headers["x-gpu-device"] in "23"
        assert names(ollama("ps")) == names(ollama("list")) == ["a:latest", "b:latest"]
        ollama("cp", "b", "c")
        assert "llama" in ollama("show", "c")
        ollama("rm", "c")
        ollama("stop", "b")
        until("it is unloaded", lambda: "b:latest" not in names(ollama("ps")))


def test_the_recipe(tmp_path):
    recipe = Recipe("ollama", tmp_path)
    recipe.env["HOME"] = str(tmp_path)
    with recipe.running(gpus=2):
        recipe.follow()
