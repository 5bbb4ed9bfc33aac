"""Starts programs on fixed cores, loads them, and reads what they use."""

import contextlib
import json
import os
import random
import re
import resource
import shutil
import socket
import statistics
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[2]
GPULB = os.environ.get("GPULB", str(ROOT / "target/release/gpulb"))
PATH = f"{os.environ.get('PATH', '')}:/usr/sbin"
CORES = sorted(os.sched_getaffinity(0))
# The client and the server share one, and the proxy has the other to itself.
LOAD_CORE, PROXY_CORE = CORES[:1], CORES[-1:]
PATIENCE = 60
GRPC = ("-H", "content-type: application/grpc", "-H", "te: trailers")


class Figure(NamedTuple):
    what: str
    value: float
    goal: float | None
    unit: str = ""


@dataclass(frozen=True)
class Load:
    """One round, as h2load sends it."""

    flags: Sequence[str]
    requests: int
    body: bytes = b""
    path: str = "/reply"


@dataclass(frozen=True)
class Running:
    pid: int
    port: int
    admin: int = 0

    def cpu_seconds(self) -> float:
        """Of all its threads, in the kernel too. The id is the one that clock_getcpuclockid(3) gives."""
        return time.clock_gettime(~self.pid << 3 | 2)

    def resident_kib(self) -> int:
        return int(Path(f"/proc/{self.pid}/statm").read_text().split()[1]) * resource.getpagesize() // 1024

    def monitors(self) -> list["Running"]:
        """The processes that read NVML for it."""
        found = subprocess.run(["pgrep", "--parent", str(self.pid), "gpu-helper"], capture_output=True, text=True)
        return [Running(int(pid), 0) for pid in found.stdout.split()]

    def private_kib(self) -> int:
        """What it does not share, as the monitors share gpulb's code."""
        rollup = Path(f"/proc/{self.pid}/smaps_rollup").read_text()
        return sum(map(int, re.findall(r"^Private_\w+: +(\d+)", rollup, re.MULTILINE)))

    def is_ready(self) -> bool:
        status = self.status()
        return bool(status["ready"]) and all(worker["state"] == "ready" for worker in status["workers"])

    def status(self) -> Any:
        with urllib.request.urlopen(f"http://127.0.0.1:{self.admin}/api/status", timeout=PATIENCE) as reply:
            return json.load(reply)


def missing_programs() -> list[str]:
    programs = [GPULB, "cc", "nginx", "haproxy", "nghttpx", "nghttpd", "h2load"]
    return [name for name in programs if not shutil.which(name, path=PATH)]


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as held:
        return [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def until(what: str, condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            if condition():
                return
        time.sleep(0.05)
    raise SystemExit(f"never happened: {what}")


def listens(port: int) -> bool:
    with socket.create_connection(("127.0.0.1", port)):
        return True


def grpc_message(payload: bytes) -> bytes:
    return b"\0" + len(payload).to_bytes(4, "big") + payload


def ratio(ours: list[float], theirs: list[float]) -> float:
    """Round by round, since a machine's speed drifts."""
    return statistics.median(a / b for a, b in zip(ours, theirs, strict=True))


class Lab(contextlib.ExitStack[None]):
    """One case's folder and processes."""

    def __init__(self, rounds: int, baseline: Path | None) -> None:
        super().__init__()
        self.baseline = baseline
        self.rounds, self.folder = rounds, Path(self.enter_context(tempfile.TemporaryDirectory()))
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        subprocess.run([ROOT / "tests/stand_ins/build", self.folder], check=True)

    def write(self, content: str | bytes) -> str:
        with tempfile.NamedTemporaryFile(dir=self.folder, delete=False) as file:
            file.write(content.encode() if isinstance(content, str) else content)
        return file.name

    def spawn(
        self, command: Sequence[object], cores: list[int], output: int = subprocess.DEVNULL
    ) -> "subprocess.Popen[bytes]":
        words = ["taskset", "-c", ",".join(map(str, cores)), *map(str, command)]
        env = {"PATH": PATH, "LD_LIBRARY_PATH": str(self.folder), "FAKE_GPUS": str(self.folder)}
        env["XDG_STATE_HOME"] = str(self.folder)
        process = self.enter_context(subprocess.Popen(words, cwd=self.folder, env=env, stdout=output, stderr=output))
        self.callback(process.kill)
        return process

    def serve(self, command: Sequence[object], port: int, cores: list[int]) -> Running:
        process = self.spawn(command, cores)
        until(f"{command[0]} listens", lambda: listens(port))
        return Running(process.pid, port)

    def gpulb(
        self,
        upstream: dict[str, object],
        gpus: int = 1,
        cores: list[int] = PROXY_CORE,
        program: Path | str = GPULB,
        **top: object,
    ) -> Running:
        (self.folder / "count").write_text(str(gpus))
        port, admin = free_ports(2)
        upstreams = {"m": {"ready": "tcp"} | upstream}
        config = {"listen": port, "admin": {"listen": admin}, "threads": 1, "upstreams": upstreams} | top
        gpulb = Running(self.spawn([program, "run", "-c", self.write(json.dumps(config))], cores).pid, port, admin)
        until("gpulb is ready", gpulb.is_ready)
        return gpulb

    def h2load(self, load: Load, port: int) -> list[object]:
        body = ["-d", self.write(load.body)] if load.body else []
        return ["h2load", "-n", load.requests, *load.flags, *body, f"http://127.0.0.1:{port}{load.path}"]

    def costs(self, trials: dict[str, tuple[Running, Load]]) -> dict[str, list[float]]:
        """Each one's CPU microseconds per request, in short rounds of shuffled order after one to warm up."""
        commands = {name: self.h2load(load, proxy.port) for name, (proxy, load) in trials.items()}
        costs: dict[str, list[float]] = {name: [] for name in trials}
        for _ in range(self.rounds + 1):
            for name in random.sample(list(trials), len(trials)):
                proxy, load = trials[name]
                before = proxy.cpu_seconds()
                report = (
                    self.spawn(commands[name], LOAD_CORE, subprocess.PIPE).communicate(timeout=PATIENCE)[0].decode()
                )
                costs[name].append((proxy.cpu_seconds() - before) * 1e6 / load.requests)
                if not re.search(rf" {load.requests} succeeded.* {load.requests} 2xx", report, re.DOTALL):
                    raise SystemExit(f"requests through {name} failed:\n{report}")
        return {name: rounds[1:] for name, rounds in costs.items()}
