"""The gpulb under test, and the other programs that the steps run beside it."""

import contextlib
import http.client
import json
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
PATIENCE = 45
# Importing PyTorch from a cold disk, once for each GPU.
START_PATIENCE = 180
TOP = """
listen: 127.0.0.1:0
admin: {listen: "127.0.0.1:0"}
shutdown: {grace: 2s}
upstreams:"""
FIXED = """
  check:
    command: ["${CHECK_PYTHON}", "${CHECK_WORKER}"]
    api: kserve
    stop_timeout: 5s
"""


class Failed(Exception):
    pass


class Skipped(Exception):
    pass


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise Failed(otherwise)


def until(what: str, condition: Callable[[], object], patience: float = PATIENCE) -> float:
    """Gives the seconds that it took."""
    began = time.monotonic()
    while not condition():
        require(time.monotonic() < began + patience, f"not within {patience} s: {what}")
        time.sleep(0.05)
    return time.monotonic() - began


def exchange(address: str, path: str, body: object, headers: dict[str, str]) -> tuple[Any, http.client.HTTPMessage]:
    with contextlib.closing(http.client.HTTPConnection(address, timeout=PATIENCE)) as connection:
        connection.request("GET" if body is None else "POST", path, None if body is None else json.dumps(body), headers)
        reply = connection.getresponse()
        text = reply.read().decode()
    require(reply.status == 200, f"{path} answered {reply.status}: {text}")
    return json.loads(text or "null"), reply.headers


class Instance:
    def __init__(self, binary: Path, folder: Path, is_simulated: bool) -> None:
        self.binary, self.folder, self.is_simulated = binary, folder, is_simulated
        self.process: subprocess.Popen[bytes] | None = None
        self.address = self.admin = ""
        self.has_served = False
        # What the table's heading says of the host.
        self.setting: list[str] = []
        own = {name: value for name, value in os.environ.items() if not name.startswith("GPULB_")}
        self.env = own | {"CHECK_PYTHON": sys.executable, "CHECK_WORKER": str(HERE / "worker.py")}
        self.env["XDG_STATE_HOME"] = str(folder)
        (folder / "config.yaml").write_text(TOP + FIXED)
        (folder / "log").touch()

    def start(self) -> None:
        with (self.folder / "log").open("w") as log:
            self.process = process = subprocess.Popen([self.binary, "run"], cwd=self.folder, env=self.env, stderr=log)
        until("gpulb listens", lambda: "try: curl" in self.log() or process.poll() is not None, START_PATIENCE)
        require(process.poll() is None, f"gpulb has exited with status {process.returncode}")
        self.address, self.admin = re.findall(r"(?:listening|admin) on http://([\d.:]+)", self.log())
        self.env["GPULB_ADMIN"] = self.admin

        def has_settled() -> bool:
            return all(worker["state"] == "ready" or worker["failures"] for worker in self.workers())

        until("every worker is ready", has_settled, START_PATIENCE)
        for worker in self.workers():
            require(not worker["failures"], f"the worker on GPU {worker['gpus'][0]} {worker['last_failure']}")
        require(self.workers(), "every GPU is lost or faulted")
        self.has_served = True

    def close(self) -> None:
        if self.process:
            self.process.send_signal(signal.SIGTERM)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(15)
            self.process.kill()

    def log(self) -> str:
        return (self.folder / "log").read_text(errors="replace")

    def command(self, *arguments: str) -> "subprocess.CompletedProcess[str]":
        return subprocess.run([self.binary, *arguments], cwd=self.folder, env=self.env, capture_output=True, text=True)

    def replace_upstreams(self, upstreams: object) -> None:
        (self.folder / "config.yaml").write_text(f"{TOP} {json.dumps(upstreams)}")
        reloaded = self.command("reload")
        require(reloaded.returncode == 0, reloaded.stderr)

    def ask(self, path: str, body: object = None, gpu: str | None = None) -> tuple[Any, http.client.HTTPMessage]:
        return exchange(self.address, path, body, {"x-gpu-affinity": gpu} if gpu else {})

    def gpus(self) -> list[Any]:
        """Those that have a worker running or starting."""
        return [gpu for gpu in exchange(self.admin, "/api/status", None, {})[0]["gpus"] if gpu["state"] == "ok"]

    def reading(self, gpu: str, name: str) -> int:
        value = next((each[name] for each in self.gpus() if each["id"] == gpu), None)
        if value is None:
            raise Failed(f"GPU {gpu} has no {name}")
        return int(value)

    def workers(self) -> list[Any]:
        gpus = {gpu["id"] for gpu in self.gpus()}
        return [each for each in exchange(self.admin, "/api/status", None, {})[0]["workers"] if each["gpus"][0] in gpus]

    def worker(self, gpu: str) -> Any:
        worker = next((worker for worker in self.workers() if worker["gpus"] == [gpu]), None)
        require(worker, f"GPU {gpu} is out")
        return worker

    @contextlib.contextmanager
    def outsider(self, job: str, uuid: str) -> Iterator[Any]:
        """Runs a job of outsider.py on one GPU, and gives its first line."""
        command, env = [sys.executable, str(HERE / "outsider.py"), job], self.env | {"CUDA_VISIBLE_DEVICES": uuid}
        with subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            try:
                line = process.stdout.readline() if process.stdout else b""
                require(line, f"the {job} job did not start; a GPU in exclusive mode takes only one process")
                yield json.loads(line)
                process.communicate(timeout=PATIENCE)
            finally:
                process.kill()
