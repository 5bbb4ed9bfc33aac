"""gpulb on simulated GPUs, in a scratch folder."""

import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import httpx

ROOT = Path(__file__).resolve().parents[2]
GPUS = 3
# `resent` is idempotent, and `once` is not.
UPSTREAMS = ("once", "resent")
# These share the first two GPUs, each of which has room for one copy beside the fixed workers.
POOLED, POOLED_GPUS = ("stopped", "sleeper"), 2
PATIENCE_SECONDS = 150


def until(what: str, condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"never happened: {what}")
        time.sleep(0.05)


def free_address() -> str:
    """Not on 127.0.0.1, where a client's own port could take it while gpulb is down."""
    with socket.create_server(("127.0.0.2", 0)) as probe:
        return f"127.0.0.2:{probe.getsockname()[1]}"


class Instance:
    def __init__(self, binary: Path, folder: Path) -> None:
        self.binary, self.folder, self.version, self.concurrency = binary, folder, 0, 4
        self.timeout = "none"
        self.address, self.admin_address = free_address(), free_address()
        subprocess.run([ROOT / "tests/stand_ins/build", folder], check=True)
        self.write("count", str(GPUS))
        self.configure()
        self.env = {"PATH": os.environ["PATH"], "LD_LIBRARY_PATH": str(folder), "FAKE_GPUS": str(folder)}
        self.env["XDG_STATE_HOME"] = self.env["XDG_RUNTIME_DIR"] = str(folder)
        self.env["GPULB_ADMIN"] = self.admin_address
        # A new connection for each request, so that none is left open to a gpulb that was killed.
        limits = httpx.Limits(max_keepalive_connections=0)
        self.admin = httpx.Client(base_url=f"http://{self.admin_address}", limits=limits, trust_env=False)
        self.write("log", "")
        self.start()

    def start(self) -> None:
        before = self.log().count("try: curl")
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen([self.binary, "run"], cwd=self.folder, env=self.env, stderr=log)
        until("gpulb listens", lambda: self.log().count("try: curl") > before)
        self.server_pid: int = self.status()["pid"]

    def upgrade(self) -> None:
        self.command("upgrade")
        self.server_pid = self.status()["pid"]

    def fixed_pids(self) -> list[int | None]:
        return [w["pid"] for w in self.status()["workers"] if w["upstream"] in UPSTREAMS]

    def log(self) -> str:
        return (self.folder / "log").read_text()

    def write(self, name: str, text: str) -> None:
        (self.folder / "draft").write_text(text)
        (self.folder / "draft").replace(self.folder / name)

    def configure(self, version: str | None = None) -> None:
        worker = [sys.executable, str(Path(__file__).with_name("worker.py")), "{port}", "{grpc_port}"]
        upstreams: dict[str, dict[str, object]] = {
            name: {
                "command": [*worker, version or f"v{self.version}", name],
                "match": {"headers": {"x-upstream": name}},
                "idempotent": name == "resent",
                "concurrency": self.concurrency,
                "timeout": self.timeout,
                "deep_probe": "/deep",
                "queue": {"timeout": "2m"},
            }
            for name in (*UPSTREAMS, *POOLED)
        }
        for name in POOLED:
            upstreams[name] |= {"workers": "0-2", "gpus": [*range(POOLED_GPUS)], "timeout": "none"}
        upstreams["sleeper"] |= {"sleep_path": "/sleep", "wake_path": "/wake"}
        top = {"listen": self.address, "admin": {"listen": self.admin_address}, "shutdown": {"keep_workers": "30s"}}
        self.write("config.yaml", json.dumps({**top, "upstreams": upstreams}))

    def command(self, *arguments: str, exits: int = 0) -> None:
        done = subprocess.run([self.binary, *arguments], env=self.env, capture_output=True, timeout=PATIENCE_SECONDS)
        if done.returncode != exits:
            raise RuntimeError(f"gpulb {' '.join(arguments)} exited {done.returncode}: {done.stderr.decode()}")

    def status(self) -> Any:
        return self.admin.get("/api/status").json()

    def worker(self, upstream: str, gpu: int) -> Any:
        return next(w for w in self.status()["workers"] if (w["upstream"], w["gpus"]) == (upstream, [str(gpu)]))

    def are_all_ready(self) -> bool:
        """The pool's copies come and go, so they are left out."""
        return all(w["state"] == "ready" for w in self.status()["workers"] if w["upstream"] in UPSTREAMS)

    def until_all_ready(self) -> None:
        until("every worker is ready", self.are_all_ready)

    def resident_mib(self) -> float:
        pages = int(Path(f"/proc/{self.server_pid}/statm").read_text().split()[1])
        return pages * os.sysconf("SC_PAGE_SIZE") / (1 << 20)

    def descriptors(self) -> int:
        return len(os.listdir(f"/proc/{self.server_pid}/fd"))

    def processes_left(self) -> int:
        """Workers and their keepers are known by their working folder."""
        return sum(Path(os.path.realpath(link)) == self.folder for link in Path("/proc").glob("[0-9]*/cwd"))
