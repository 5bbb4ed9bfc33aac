"""CPU per request beside nginx, HAProxy and nghttpx, each with one thread and tuned for the workload."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from statistics import median

import servers
from lab import GRPC, PROXY_CORE, Figure, Lab, Load, free_ports, grpc_message, ratio

TENSOR = 4 << 20


@dataclass(frozen=True)
class Workload:
    server: Callable[[Lab], int]
    load: Load
    goal: float

    @property
    def is_grpc(self) -> bool:
        return self.server is servers.grpc

    @property
    def is_big(self) -> bool:
        return len(self.load.body) >= TENSOR


WORKLOADS = {
    "http1": Workload(servers.quick, Load(["--h1", "-c64"], 6400, bytes(200)), 1.15),
    "grpc": Workload(servers.grpc, Load(["-c8", "-m16", *GRPC], 9600, grpc_message(bytes(1019))), 1.35),
    "http2-to-http1": Workload(servers.quick, Load(["-c8", "-m16"], 6400, bytes(200)), 1.30),
    "upload-http1": Workload(servers.model, Load(["--h1", "-c4"], 48, bytes(TENSOR)), 1.10),
    "upload-grpc": Workload(servers.grpc, Load(["-c2", "-m2", *GRPC], 48, grpc_message(bytes(TENSOR))), 1.10),
    "tokens": Workload(servers.model, Load(["--h1", "-c64"], 64, path="/tokens"), 1.10),
}


def nginx(lab: Lab, port: int, server: int, workload: Workload) -> list[object]:
    rules = ["proxy_pass http://it", "proxy_http_version 1.1", 'proxy_set_header Connection ""']
    if workload.is_grpc:
        rules = ["grpc_pass grpc://it"]
    if workload.server is servers.model:
        rules += ["proxy_buffering off", "proxy_request_buffering off"]
    buffers = "client_body_buffer_size 512k; http2_body_preread_size 512k;" if workload.is_big else ""
    version = "" if "--h1" in workload.load.flags else "http2"
    return servers.nginx_command(
        lab,
        f"""{buffers}
        upstream it {{ server 127.0.0.1:{server}; keepalive 512; keepalive_requests 1000000000; }}
        server {{ listen 127.0.0.1:{port} {version}; location / {{ {"; ".join(rules)}; }} }}""",
    )


def haproxy(lab: Lab, port: int, server: int, workload: Workload) -> list[object]:
    lines = ["global", "nbthread 1", "maxconn 2000"]
    if workload.is_big:
        lines += ["tune.bufsize 262144", "tune.h2.initial-window-size 4194304"]
    lines += ["listen it", "mode http", "http-reuse always", f"bind 127.0.0.1:{port}"]
    lines += [f"timeout {kind} 60s" for kind in ("connect", "client", "server")]
    if workload.load.path == "/tokens":
        # Or it holds tokens back.
        lines.append("option http-no-delay")
    lines.append(f"server it 127.0.0.1:{server} {'proto h2' if workload.is_grpc else ''}\n")
    return ["haproxy", "-db", "-f", lab.write("\n".join(lines))]


def nghttpx(_: Lab, port: int, server: int, workload: Workload) -> list[object]:
    flags = ["--conf=/dev/null", "--single-process", "--no-ocsp", "--backend-connections-per-host=10000"]
    if workload.is_big:
        flags += ["--frontend-http2-window-size=4M", "--frontend-http2-connection-window-size=32M"]
        flags += ["--backend-request-buffer=256K"]
    backend = f"--backend=127.0.0.1,{server}{';;proto=h2' if workload.is_grpc else ''}"
    return ["nghttpx", *flags, f"--frontend=127.0.0.1,{port};no-tls", backend]


def compare(name: str, lab: Lab) -> Iterator[Figure]:
    workload, peers = WORKLOADS[name], {"nginx": nginx, "HAProxy": haproxy, "nghttpx": nghttpx}
    server = workload.server(lab)
    proxies = {"gpulb": lab.gpulb(servers.behind(server))}
    if lab.baseline:
        proxies["baseline"] = lab.gpulb(servers.behind(server), program=lab.baseline.resolve())
    for (peer, command), port in zip(peers.items(), free_ports(len(peers)), strict=True):
        proxies[peer] = lab.serve(command(lab, port, server, workload), port, PROXY_CORE)
    costs = lab.costs({peer: (proxy, workload.load) for peer, proxy in proxies.items()})
    best = min(peers, key=lambda peer: median(costs[peer]))
    each = ", ".join(f"{peer} {median(rounds):.1f}" for peer, rounds in costs.items())
    yield Figure(f"µs: {each}", ratio(costs["gpulb"], costs[best]), workload.goal, "×")
    if lab.baseline:
        yield Figure("Against the baseline", ratio(costs["gpulb"], costs["baseline"]), None, "×")
