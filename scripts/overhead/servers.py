"""What stands behind the proxies. Each gives its port."""

import json
import sys
from pathlib import Path

from lab import LOAD_CORE, Lab, free_ports, grpc_message


def nginx_command(lab: Lab, http: str) -> list[object]:
    # Without these, nginx wants its system folders, which only root may write.
    folders = " ".join(f"{kind}_temp_path .;" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    config = f"""
        daemon off; master_process off; pid {lab.write("")}; error_log stderr;
        events {{ worker_connections 8192; }}
        http {{ access_log off; keepalive_requests 1000000000; client_max_body_size 0; {folders} {http} }}
    """
    return ["nginx", "-e", "stderr", "-p", lab.folder, "-c", lab.write(config)]


def quick_at(lab: Lab, ports: list[int], more: str = "") -> None:
    """Answers with 200 bytes at once."""
    listens = " ".join(f"listen 127.0.0.1:{port};" for port in ports)
    lab.serve(nginx_command(lab, f"server {{ {more} {listens} return 200 {'x' * 200}; }}"), ports[-1], LOAD_CORE)


def quick(lab: Lab) -> int:
    ports = free_ports(1)
    quick_at(lab, ports)
    return ports[0]


def chat(lab: Lab, content_type: str) -> int:
    """Answers at once with a short chat completion."""
    choice = {"index": 0, "message": {"role": "assistant", "content": "word " * 40}, "finish_reason": "stop"}
    usage = {"prompt_tokens": 12, "completion_tokens": 40, "total_tokens": 52}
    reply = json.dumps({"id": "chat-1", "object": "chat.completion", "model": "m", "choices": [choice], "usage": usage})
    [port] = free_ports(1)
    server = f"server {{ listen 127.0.0.1:{port}; default_type {content_type}; return 200 '{reply}'; }}"
    return lab.serve(nginx_command(lab, server), port, LOAD_CORE).port


def grpc(lab: Lab, path: str = "/reply") -> int:
    """Reads a call to its end, and answers with 1 KiB."""
    [port], reply = free_ports(1), lab.folder / path.lstrip("/")
    reply.parent.mkdir(exist_ok=True)
    reply.write_bytes(grpc_message(bytes(1019)))
    windows = ["--window-bits=22", "--connection-window-bits=26", "--max-concurrent-streams=1000"]
    command = ["nghttpd", "--no-tls", "--address=127.0.0.1", "--htdocs=.", "--trailer=grpc-status: 0", *windows, port]
    return lab.serve(command, port, LOAD_CORE).port


def model(lab: Lab) -> int:
    """Reads an upload to its end, streams tokens, or never answers."""
    [port] = free_ports(1)
    return lab.serve([sys.executable, Path(__file__).with_name("model.py"), port], port, LOAD_CORE).port


def behind(*ports: int) -> dict[str, object]:
    """An upstream with one of them on each GPU."""
    return {"servers": [{"gpu": gpu, "url": f"http://127.0.0.1:{port}"} for gpu, port in enumerate(ports)]}
