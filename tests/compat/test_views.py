"""`top` in a terminal, and the schema in a validator."""

import fcntl
import json
import os
import pty
import re
import select
import struct
import subprocess
import termios
from contextlib import contextmanager

import jsonschema
import pyte
import pytest
import yaml
from conftest import BINARY, HERE, started, until
from echo import send, write_config

ROOT = HERE.parents[1]


@pytest.fixture
def gpulb(tmp_path):
    write_config(tmp_path)
    with started(tmp_path, [BINARY, "run", "--simulate", "3"], {}) as gpulb:
        yield gpulb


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
