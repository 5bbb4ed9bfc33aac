"""The contenders, each with its best policy. HAProxy is told the batch size, and with weights the cards' speeds."""

import json
import os
import shutil
import socket
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
WEIGHTED = "HAProxy with weights"


@dataclass(frozen=True)
class Setup:
    folder: Path
    port: int
    workers: list[int]
    slots: int
    speeds: tuple[float, ...]
    keys: list[object]

    def write(self, config: str) -> str:
        (self.folder / "proxy.conf").write_text(config)
        return str(self.folder / "proxy.conf")


def find(name: str) -> str | None:
    if name == "gpulb":
        return shutil.which(os.environ.get("GPULB", str(ROOT / "target/release/gpulb")))
    return shutil.which(name.split()[0].lower(), path=f"{os.environ.get('PATH', '')}:/usr/sbin")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as spare:
        return int(spare.getsockname()[1])


def nginx(setup: Setup) -> list[str]:
    servers = " ".join(f"server 127.0.0.1:{port};" for port in setup.workers)
    # Without these, nginx wants its system folders, which only root may write.
    folders = " ".join(f"{kind}_temp_path .;" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    config = f"""
        daemon off; master_process off; pid nginx.pid; error_log stderr;
        events {{ worker_connections 4096; }}
        http {{
            access_log off; {folders}
            upstream gpus {{ least_conn; {servers} keepalive 128; }}
            server {{
                listen 127.0.0.1:{setup.port};
                location / {{ proxy_pass http://gpus; proxy_http_version 1.1; proxy_set_header Connection ""; }}
            }}
        }}
    """
    return ["-e", "stderr", "-p", str(setup.folder), "-c", setup.write(config)]


def haproxy(setup: Setup, weighted: bool = False) -> list[str]:
    lines = ["global", "nbthread 1", "maxconn 2000", "listen gpus", "mode http", f"bind 127.0.0.1:{setup.port}"]
    lines += [f"timeout {kind} 60s" for kind in ("connect", "client", "server", "queue")]
    lines += ["http-reuse always", "balance leastconn"]
    lines.append("http-request set-priority-class int(-1) if { req.hdr(x-priority) high }")
    for port, speed in zip(setup.workers, setup.speeds, strict=True):
        weight = round(100 * speed) if weighted else 100
        lines.append(f"server gpu{port} 127.0.0.1:{port} maxconn {setup.slots} weight {weight}")
    return ["-db", "-f", setup.write("\n".join(lines) + "\n")]


def gpulb(setup: Setup) -> list[str]:
    servers = [{"gpu": gpu, "url": f"http://127.0.0.1:{port}"} for gpu, port in enumerate(setup.workers)]
    config = {
        "listen": f"127.0.0.1:{setup.port}",
        "admin": {"listen": "127.0.0.1:0"},
        "log": {"level": "warn"},
        "upstreams": {"model": {"servers": servers}},
    } | ({"api_keys": setup.keys} if setup.keys else {})
    return ["run", "-c", setup.write(json.dumps(config))]


# Each writes its config and gives its arguments.
PROXIES: dict[str, Callable[[Setup], list[str]]] = {
    "nginx": nginx,
    "HAProxy": haproxy,
    WEIGHTED: lambda setup: haproxy(setup, weighted=True),
    "gpulb": gpulb,
}
