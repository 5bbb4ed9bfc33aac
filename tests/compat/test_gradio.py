import re
import shutil

import pytest
from gradio_client import Client
from playwright.sync_api import expect, sync_playwright
from recipe import Recipe


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    recipe = Recipe("gradio", tmp_path_factory.mktemp("gradio"))
    # With one slot, a heartbeat that took it would block every call.
    recipe.config.write_text(recipe.config.read_text().replace("    preset:", "    concurrency: 1\n    preset:"))
    with recipe.running(gpus=2):
        yield recipe


def test_the_recipe(app):
    app.follow()


def test_clients_spread_and_each_keeps_its_state(app):
    clients = [Client(f"http://{app.address}", verbose=False, analytics_enabled=False) for _ in range(4)]
    for note in "ab":
        answers = [client.predict(f"{note}{number}", api_name="/add") for number, client in enumerate(clients)]
    assert [answer.split(": ")[1] for answer in answers] == [f"a{number}, b{number}" for number in range(4)]
    assert {answer.split(": ")[0] for answer in answers} == {"GPU 0", "GPU 1"}
    for client in clients:
        client.close()


def test_a_browser_keeps_its_state(app):
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.route(lambda url: app.address not in url, lambda route: route.abort())
        page.goto(f"http://{app.address}", wait_until="domcontentloaded")
        for note in "abc":
            page.get_by_label("Note", exact=True).fill(note)
            page.keyboard.press("Enter")
            expect(page.get_by_label("Notes")).to_have_value(re.compile(f"{note}$"), timeout=60_000)
        assert page.get_by_label("Notes").input_value().endswith(": a, b, c")
