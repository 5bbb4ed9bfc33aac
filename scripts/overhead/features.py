"""What a feature or a scale adds to gpulb's own CPU per request."""

import json
from collections.abc import Iterator
from statistics import median

import servers
from lab import GRPC, LOAD_CORE, PROXY_CORE, Figure, Lab, Load, Running, free_ports, grpc_message, ratio, until
from peers import TENSOR, WORKLOADS
from servers import behind

SMALL = WORKLOADS["http1"].load
QUEUED = 10_000


def versus(
    lab: Lab, what: str, changed: tuple[Running, Load], plain: tuple[Running, Load], goal: float | None
) -> Figure:
    costs = lab.costs({"changed": changed, "plain": plain})
    each = f"{median(costs['changed']):.1f} µs, against {median(costs['plain']):.1f}"
    return Figure(f"{what}: {each}", ratio(costs["changed"], costs["plain"]), goal, "×")


def reading(lab: Lab, api: str, what: str, server: int, load: Load) -> Figure:
    costs = lab.costs({name: (lab.gpulb(behind(server) | {"api": name}), load) for name in (api, "none")})
    plain = median(costs["none"])
    what = f"{what}: {median(costs[api]):.1f} µs, against {plain:.1f} with no `api`"
    return Figure(what, ratio(costs[api], costs["none"]), 1.25 + 20 / plain, "×")


def protobuf_field(number: int, value: bytes) -> bytes:
    key_and_length, left = bytearray([number << 3 | 2]), len(value)
    while left > 127:
        key_and_length.append(left & 127 | 128)
        left >>= 7
    return bytes([*key_and_length, left]) + value


def kserve(lab: Lab) -> Iterator[Figure]:
    path = "/inference.GRPCInferenceService/ModelInfer"
    server = servers.grpc(lab, path)
    for count, what in [(1, "One raw tensor of 4 MiB"), (2, "Two of 2 MiB")]:
        tensor = protobuf_field(5, protobuf_field(1, b"x") + protobuf_field(2, b"UINT8"))
        message = protobuf_field(1, b"m") + tensor * count + protobuf_field(7, bytes(TENSOR // count)) * count
        yield reading(lab, "kserve", what, server, Load(["-c2", "-m2", *GRPC], 48, grpc_message(message), path))


def openai(lab: Lab) -> Iterator[Figure]:
    prompt = ('She said "it is a fine day", and went on to the next line of the text.\n' * 500)[: 32 << 10]
    body = json.dumps({"messages": [{"role": "user", "content": prompt}], "model": "m"}).encode()
    load = Load(["--h1", "-c16", "-H", "content-type: application/json"], 1600, body, "/v1/chat/completions")
    yield reading(lab, "openai", "A prompt of 32 KiB", servers.model(lab), load)


def named_keys(lab: Lab) -> Iterator[Figure]:
    """An `api` both reads prompts and counts tokens. It counts none in a reply whose type it does not know."""
    keys = [{"name": f"team-{number}", "key": f"secret-{number:032}", "user_header": "x-user"} for number in range(100)]
    headers = ["-H", f"authorization: Bearer {keys[50]['key']}", "-H", "x-user: ann"]
    body = json.dumps({"model": "m", "messages": [{"role": "user", "content": "Hello"}]}).encode()
    counted, uncounted = (servers.chat(lab, kind) for kind in ("application/json", "text/plain"))
    keyed = lab.gpulb(behind(counted) | {"api": "openai"}, api_keys=keys)
    plain = lab.gpulb(behind(uncounted) | {"api": "openai"})
    load = Load([*SMALL.flags, *headers], SMALL.requests, body, "/v1/chat/completions")
    yield versus(lab, "100 named keys and token counts, one small reply", (keyed, load), (plain, load), 1.15)

    model, stream = behind(servers.model(lab)), WORKLOADS["tokens"].load
    keyed, plain = lab.gpulb(model | {"api": "openai"}, api_keys=keys), lab.gpulb(model)
    load = Load([*stream.flags, *headers], stream.requests, body, stream.path)
    yield versus(lab, "The same for a stream, against no keys and no `api`", (keyed, load), (plain, load), 1.15)


def many_workers(lab: Lab) -> Iterator[Figure]:
    ports = free_ports(64)
    servers.quick_at(lab, ports)
    many, one = lab.gpulb(behind(*ports), gpus=64), lab.gpulb(behind(ports[0]))
    yield versus(lab, "64 workers", (many, SMALL), (one, SMALL), 1.15)


def long_queue(lab: Lab) -> Iterator[Figure]:
    quick, stuck = servers.quick(lab), servers.model(lab)
    limits: dict[str, object] = {"concurrency": 64, "queue": {"size": 2 * QUEUED, "timeout": "10m"}}
    crowded, plain = (lab.gpulb(behind(quick) | limits) for _ in range(2))
    deep, shallow = (Load(["-c20", f"-m{outstanding // 20}"], 8 * QUEUED) for outstanding in (QUEUED + 80, 60))
    yield versus(lab, "Each waits behind 10,000", (crowded, deep), (plain, shallow), 1.15)

    crowded, plain = (lab.gpulb(behind(quick, stuck) | limits, gpus=2) for _ in range(2))
    blocked = Load(["-c20", "-m1000", "-H", "x-gpu-affinity: 1"], QUEUED + 64, path="/never")
    lab.spawn(lab.h2load(blocked, crowded.port), LOAD_CORE)
    until("the queue is long", lambda: crowded.status()["upstreams"][0]["queued"] == QUEUED)
    load = Load([*SMALL.flags, "-H", "x-gpu-affinity: 0"], SMALL.requests, SMALL.body)
    yield versus(lab, "10,000 wait for another GPU", (crowded, load), (plain, load), 1.15)


def two_threads(lab: Lab) -> Iterator[Figure]:
    for name in ("http1", "grpc"):
        upstream, load = behind(WORKLOADS[name].server(lab)), WORKLOADS[name].load
        two, one = (lab.gpulb(upstream, cores=LOAD_CORE + PROXY_CORE, threads=threads) for threads in (2, 1))
        yield versus(lab, f"Two threads, `{name}`", (two, load), (one, load), 1.15)


def unix_socket(lab: Lab) -> Iterator[Figure]:
    ports, url = free_ports(1), f"unix:{lab.folder}/socket"
    servers.quick_at(lab, ports, f"listen {url};")
    unix, tcp = lab.gpulb({"servers": [{"gpu": 0, "url": url}]}), lab.gpulb(behind(*ports))
    yield versus(lab, "A Unix socket to the worker", (unix, SMALL), (tcp, SMALL), None)


def request_log(lab: Lab) -> Iterator[Figure]:
    upstream = behind(servers.quick(lab))
    logging, plain = (lab.gpulb(upstream, log={"format": "json", "requests": on}) for on in (True, False))
    yield versus(lab, "A JSON line per request", (logging, SMALL), (plain, SMALL), None)


def load_reports(lab: Lab) -> Iterator[Figure]:
    for name in ("http1", "grpc"):
        upstream, load = behind(WORKLOADS[name].server(lab)), WORKLOADS[name].load
        reporting, plain = (lab.gpulb(upstream, load_reports=on) for on in (True, False))
        yield versus(lab, f"Load reports, `{name}`", (reporting, load), (plain, load), 1.05)
