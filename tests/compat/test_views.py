"""The dashboard in Chromium, `top` in a terminal, and the schema in a validator."""

import fcntl
import json
import os
import pty
import re
import select
import shutil
import struct
import subprocess
import termios
import urllib.request
from contextlib import contextmanager

import jsonschema
import pyte
import pytest
import yaml
from conftest import BINARY, HERE, started, until
from playwright.sync_api import expect, sync_playwright

ROOT = HERE.parents[1]
MARKUP = "<img src=x onerror=document.title=1><b>bold</b>"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--disable-sync"]
expect.set_options(timeout=60_000)


def write_config(folder, script="", **more):
    command = ["sh", "-c", rf"printf '{MARKUP} \033]0;x\007 from {{gpu}}\n'; {script} exec {{self}} echo-worker"]
    config = {"listen": 0, "admin": {"listen": 0}, "reload": "manual", "upstreams": {"m": {"command": command}}}
    (folder / "config.yaml").write_text(json.dumps(config | more))


@pytest.fixture
def gpulb(tmp_path):
    write_config(tmp_path)
    with started(tmp_path, [BINARY, "run", "--simulate", "3"], {}) as gpulb:
        yield gpulb


def send(gpulb, gpu):
    urllib.request.urlopen(urllib.request.Request(f"http://{gpulb.address}", headers={"x-gpu-affinity": gpu})).close()


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    assert program, "this needs chromium on PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET)


@pytest.fixture
def page(browser, gpulb):
    """Fails the test if the page throws, breaks its content policy, or asks another host for anything."""
    page, faults, origin = browser.new_page(), [], f"http://{gpulb.admin}/"
    page.on("pageerror", faults.append)
    page.on("console", lambda line: line.type != "error" or "Failed to load" in line.text or faults.append(line.text))
    page.on("request", lambda request: request.url.startswith(origin) or faults.append(request.url))
    page.goto(origin)
    yield page
    page.close()
    assert faults == []


def test_the_dashboard_shows_traffic_its_reason_and_its_history(page, gpulb):
    rows = page.locator("#gpus tbody tr")
    expect(rows).to_have_count(3)
    expect(page.locator("#summary")).to_contain_text("3 simulated GPUs")
    send(gpulb, "1")
    expect(rows.nth(1)).to_contain_text("affinity 100%")
    expect(rows.nth(1).locator("path.own")).to_have_attribute("d", re.compile("^M.*L"))
    expect(rows.nth(0)).not_to_contain_text("affinity")


def test_output_failures_and_config_errors_stay_text(page, gpulb, tmp_path):
    expect(page.locator("#lines")).to_contain_text(rf"{MARKUP} \u{{1b}}]0;x\u{{7}} from 0")
    page.select_option("#log-gpu", "2")
    expect(page.locator("#lines")).to_contain_text("from 2")
    expect(page.locator("#lines")).not_to_contain_text("from 0")
    gpulb.crash(2)
    expect(page.locator("#failures")).to_contain_text(MARKUP)

    write_config(tmp_path, **{MARKUP: 1})
    page.get_by_role("button", name="Reload config").click()
    expect(page.locator("#config-error")).to_contain_text(MARKUP)
    expect(page.locator("#outcome")).to_contain_text("unknown key")
    assert (page.locator("img, b").count(), page.title()) == (0, "gpulb")
    write_config(tmp_path)
    page.get_by_role("button", name="Reload config").click()
    expect(page.locator("#config-error")).to_be_hidden()


def test_the_buttons_ask_first_and_act_on_their_own_gpu(page, gpulb):
    def press(gpu, label, agree=None):
        if agree is not None:
            page.once("dialog", lambda dialog: dialog.accept() if agree else dialog.dismiss())
        page.locator(f"[data-gpu='{gpu}']").get_by_role("button", name=label, exact=True).click()

    press(0, "Drain", agree=False)
    press(1, "Drain", agree=True)
    expect(page.locator("#outcome")).to_have_text("drained GPU 1")
    assert [worker["state"] for worker in gpulb.workers()] == ["ready", "stopped", "ready"]
    press(1, "Undrain")
    expect(page.locator("#outcome")).to_have_text("undrained GPU 1")
    press(2, "Restart", agree=True)
    expect(page.locator("#outcome")).to_have_text("restarted 1 worker")
    assert [worker["restarts"] for worker in gpulb.workers()] == [0, 1, 1]


def test_the_dashboard_asks_for_a_token_and_says_when_it_is_stale(page, gpulb, tmp_path):
    write_config(tmp_path, admin={"listen": 0, "token": "sésame"})
    assert gpulb.command("reload").wait() == 0
    for token, shown in [("wrong", "#trouble"), ("sésame", "#ready.good")]:
        page.get_by_label("Admin token").fill(token)
        page.get_by_role("button", name="Open").click()
        expect(page.locator(shown)).to_be_visible()
    expect(page.locator("#login")).to_be_hidden()
    page.context.set_offline(True)
    expect(page.locator("#trouble")).to_contain_text("no longer current")


class Terminal:
    def __init__(self, keyboard, process, rows):
        self.keyboard, self.process, self.screen = keyboard, process, pyte.Screen(120, rows)
        self.stream = pyte.ByteStream(self.screen)

    def until_shown(self, pattern):
        def is_shown():
            while select.select([self.keyboard], [], [], 0)[0]:
                self.stream.feed(os.read(self.keyboard, 65536))
            return re.search(pattern, "\n".join(self.screen.display), re.MULTILINE)

        until(f"{pattern} is shown", is_shown)

    def colours(self):
        return {cell.fg for row in self.screen.buffer.values() for cell in row.values()} - {"default"}


@contextmanager
def in_a_terminal(gpulb, command, rows=24, **env):
    keyboard, tty = pty.openpty()
    fcntl.ioctl(tty, termios.TIOCSWINSZ, struct.pack("4H", rows, 120, 0, 0))
    settings, env = termios.tcgetattr(tty), {"TERM": "xterm", "GPULB_ADMIN": gpulb.admin} | env
    process = subprocess.Popen([BINARY, command], stdin=tty, stdout=tty, stderr=tty, env=env, start_new_session=True)
    try:
        yield Terminal(keyboard, process, rows)
        assert (process.wait(60), termios.tcgetattr(tty)) == (0, settings)
    finally:
        process.kill()
        os.close(tty)
        os.close(keyboard)


def test_top_is_live_scrolls_and_gives_the_terminal_back(gpulb):
    with in_a_terminal(gpulb, "top", rows=8) as top:
        top.until_shown(r"^2 +ready")
        send(gpulb, "1")
        top.until_shown(r"^1 +ready.*affinity 100%")
        assert gpulb.command("drain", "2").wait() == 0
        top.until_shown(r"^2 +GPU drained")
        os.write(top.keyboard, b"j" * 50)
        top.until_shown(r"^m +2 +2 +stopped")
        os.write(top.keyboard, b"q")


@pytest.mark.parametrize("command", ["top", "status"])
@pytest.mark.parametrize("no_color", ["", "1"])
def test_a_terminal_gets_colour_unless_no_color_is_set(gpulb, command, no_color):
    with in_a_terminal(gpulb, command, NO_COLOR=no_color) as terminal:
        terminal.until_shown(r"^m +2 +2 +ready")
        assert bool(terminal.colours()) != bool(no_color)
        if command == "top":
            terminal.process.terminate()


def test_the_schema_takes_every_config_that_the_project_shows_and_no_slip():
    schema = json.loads((ROOT / "config.schema.json").read_text())
    jsonschema.Draft7Validator.check_schema(schema)
    validator = jsonschema.Draft7Validator(schema)
    pages = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    shown = [text for text in re.findall(r"```yaml\n(.*?)```", pages, re.DOTALL) if re.search("(?m)^upstreams:", text)]
    assert len(shown) >= 6
    for text in [*shown, (ROOT / "config.yaml").read_text()]:
        validator.validate(yaml.safe_load(text))
    for upstream in ["{comand: a}", "{}", "{command: a, balance: best}", "{command: a, queue: {size: -1}}"]:
        assert not validator.is_valid(yaml.safe_load(f"upstreams: {{m: {upstream}}}")), upstream
