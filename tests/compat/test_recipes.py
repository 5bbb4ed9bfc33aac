"""The recipes that need only Python and Triton. The others are with their servers' tests."""

import http.client
import os
import subprocess
import sys

import pytest
from conftest import BINARY, HERE
from recipe import Recipe


@pytest.mark.parametrize(("name", "gpus"), [("tfserving", 10), ("ensemble", 2), ("frames", 2)])
def test_the_commands_print_what_the_page_says(name, gpus, tmp_path):
    recipe = Recipe(name, tmp_path)
    with recipe.running(gpus):
        recipe.follow()


def test_the_frame_server_keeps_its_newest_frames_and_refuses_bad_ones(tmp_path):
    with Recipe("frames", tmp_path).running(gpus=1) as gpulb:
        connection = http.client.HTTPConnection(gpulb.address, timeout=60)

        def post(path, body=b""):
            connection.request("POST", path, body)
            reply = connection.getresponse()
            return reply.status, reply.read().decode().strip()

        frames = [post("/frames", b"P5 1 1 255\n\n")[1] for _ in range(33)]
        for bad in (b"", b"P5 0 0 255\n", b"P5 2 2 255\nabc", b"P6 1 1 255\nabc"):
            assert post("/frames", bad)[0] == 400
        assert [post(f"/frames/{frame}/infer")[0] for frame in frames] == [404] + [200] * 32


def test_a_server_in_docker_leaves_no_container_behind(tmp_path):
    recipe, stand_in = Recipe("docker", tmp_path), [sys.executable, HERE / "docker_stand_in.py"]
    # gpulb recognizes Docker by its process name, which for a script is the script's.
    (tmp_path / "bin/docker").write_text(f"#!{sys.executable}\n{stand_in[1].read_text()}")
    (tmp_path / "bin/docker").chmod(0o755)
    folder = recipe.config.parent
    with subprocess.Popen(stand_in, cwd=folder, env=os.environ | {"GPULB": BINARY}):
        try:
            with recipe.running(gpus=2) as gpulb:
                gpulb.crash(0)
                names = {f"llm-{worker['ports']['port']}" for worker in gpulb.workers()}
                assert {file.stem for file in folder.glob("*.running")} == names
            assert not list(folder.glob("*.running"))
            assert "WARN" not in (tmp_path / "log").read_text().partition("try: curl")[2]
        finally:
            (folder / "shutdown").touch()
