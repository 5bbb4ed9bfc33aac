"""The recipes that need only Python and Triton. test_llama.py has the other."""

import http.client

import pytest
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
