"""Runs gpulb and the tools that scripts/check-deploy puts on PATH."""

import os
import re
import subprocess
import time
import urllib.error
import urllib.request
from contextlib import contextmanager
from pathlib import Path

BINARY = os.path.abspath(os.environ["GPULB"])
HERE = Path(__file__).parent
DEPLOY = HERE.parents[1] / "deploy"
# gpulb's own shutdown.delay + shutdown.grace + stop_timeout.
DEFAULT_DRAIN = 0 + 30 + 10


def run(*command, stdin="", env=None, fails=False):
    """Returns standard output, or standard error if the command is meant to fail."""
    done = subprocess.run(command, input=stdin, env=os.environ | (env or {}), capture_output=True, text=True)
    assert bool(done.returncode) == fails, done.stdout + done.stderr
    return done.stderr if fails else done.stdout


def until(what, condition):
    deadline = time.monotonic() + 180
    while not (result := condition()):
        assert time.monotonic() < deadline, f"never happened: {what}"
        time.sleep(0.1)
    return result


def get(url, headers=None, tls=None, body=None):
    try:
        with urllib.request.urlopen(urllib.request.Request(url, body, headers or {}), context=tls) as reply:
            return reply.status, reply.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()
    except OSError as error:
        return None, str(error)


@contextmanager
def background(log, *command, env=None):
    with log.open("w") as output:
        process = subprocess.Popen(command, cwd=log.parent, env=os.environ | (env or {}), stdout=output, stderr=output)
    try:
        yield process
    finally:
        process.terminate()
        process.wait()
        print(log.read_text()[-4000:])


def addresses(log):
    """The URLs of the traffic port and the admin port."""
    pattern = re.compile(r"listening on (http://[\d.:]+).*admin on (http://[\d.:]+)", re.DOTALL)
    until("gpulb listens or fails", lambda: re.search("try: curl|error:", log.read_text()))
    found = pattern.search(log.read_text())
    assert found, log.read_text()
    return found.groups()


def check(config, env):
    return run(BINARY, "check", "--simulate", "8", "--config", config, env=env)
