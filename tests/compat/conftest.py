"""gpulb on two simulated GPUs, in front of a real server."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import pytest

COMPAT, BINARY = Path(os.environ["COMPAT"]), os.path.abspath(os.environ["GPULB"])
HERE = Path(__file__).parent


def until(what, condition):
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline, f"never happened: {what}"
        time.sleep(0.1)


class Gpulb:
    def __init__(self, log):
        until("gpulb listens", lambda: "try: curl" in log.read_text() or "error:" in log.read_text())
        self.address, self.admin = re.findall(r"(?:listening|admin) on http://([\d.:]+)", log.read_text())

    def workers(self):
        with urllib.request.urlopen(f"http://{self.admin}/api/status") as reply:
            return json.load(reply)["workers"]

    def until_ready(self):
        until("every worker is ready", lambda: all(worker["state"] == "ready" for worker in self.workers()))

    def crash(self, gpu):
        before = self.workers()[gpu]
        os.kill(before["pid"], signal.SIGKILL)
        until("it is replaced", lambda: self.workers()[gpu]["restarts"] > before["restarts"])
        self.until_ready()

    def command(self, *arguments):
        return subprocess.Popen([BINARY, *arguments, "--admin", self.admin])


@contextmanager
def started(folder, command, env):
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(command, cwd=folder, env=os.environ | env, stderr=log)
    try:
        gpulb = Gpulb(folder / "log")
        gpulb.until_ready()
        yield gpulb
    finally:
        process.terminate()
        process.wait()
        print((folder / "log").read_text()[-8000:])


def running(folder, preset, command, env):
    flags = ["--simulate", "2", "--gpus", "0,1", "--listen", "0", "--admin", "0", "--preset", preset]
    return started(folder, [BINARY, "run", *flags, "--", *command], env)


@pytest.fixture(scope="session")
def triton(tmp_path_factory):
    folder, server = (
        tmp_path_factory.mktemp("triton"),
        COMPAT / "triton/lib/python3.11/site-packages/pytriton/tritonserver",
    )
    sequences = "sequence_batching { oldest { max_candidate_sequences: 64 } max_sequence_idle_microseconds: 60000000 }"
    for name, batching in {"add": "", "extra": "", "total": sequences}.items():
        (folder / "models" / name / "1").mkdir(parents=True)
        shutil.copy(HERE / "triton_model.py", folder / "models" / name / "1/model.py")
        (folder / "models" / name / "config.pbtxt").write_text(
            f'backend: "python" max_batch_size: 1 instance_group [{{ kind: KIND_CPU }}] {batching}\n'
            + 'input [{ name: "x" data_type: TYPE_INT32 dims: [-1] }]\n'
            + 'output [{ name: "y" data_type: TYPE_INT32 dims: [2] }]\n'
        )
    shutil.copytree(folder / "models/add", folder / "models/broken")
    (folder / "models/broken/1/model.py").write_text("raise RuntimeError('this model is broken')")
    command = [server / "bin/tritonserver", "--model-repository", "models", "--backend-directory", server / "backends"]
    command += ["--model-control-mode", "explicit", "--load-model", "add", "--load-model", "total"]
    env = {"PATH": f"{COMPAT}/triton/bin:{os.environ['PATH']}", "LD_LIBRARY_PATH": f"{sys.base_prefix}/lib"}
    with running(folder, "triton", command, env) as gpulb:
        yield gpulb


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    command = [COMPAT / "conda/bin/llama-server", "-m", COMPAT / "smol.gguf", "--alias", "smol"]
    with running(
        tmp_path_factory.mktemp("llama"),
        "llama-server",
        [*command, "-t", "1", "-c", "4096", "-np", "2", "--offline"],
        {},
    ) as gpulb:
        yield gpulb


@pytest.fixture(scope="session")
def mlserver(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mlserver")
    for name in ("add", "extra"):
        (folder / name).mkdir()
        shutil.copy(HERE / "mlserver_model.py", folder / name)
        (folder / name / "model-settings.json").write_text(
            json.dumps({"name": name, "implementation": "mlserver_model.Add"})
        )
    with running(folder, "mlserver", [COMPAT / "mlserver/bin/mlserver", "start", "."], {}) as gpulb:
        yield gpulb
