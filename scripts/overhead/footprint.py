"""What gpulb holds and burns while little happens."""

import socket
import time
from collections.abc import Iterator

import servers
from lab import GRPC, LOAD_CORE, Figure, Lab, Load, grpc_message, until

COUNT, IDLE_SECONDS = 10_000, 10
STREAMS_PER_CONNECTION = 100
HEADERS, DATA, SETTINGS, END_HEADERS = 1, 0, 4, 4
ECHO: dict[str, object] = {"command": "{self} echo-worker --port {port}", "ready": "auto"}


def idle(lab: Lab) -> Iterator[Figure]:
    gpulb = lab.gpulb(ECHO, gpus=8, threads=4)
    lab.spawn(lab.h2load(Load(["-c4", *GRPC], 80, grpc_message(b"")), gpulb.port), LOAD_CORE).wait()
    lab.spawn(lab.h2load(Load(["--h1", "-c4"], 80), gpulb.port), LOAD_CORE).wait()
    monitors = gpulb.monitors()
    before = sum(each.cpu_seconds() for each in [gpulb, *monitors])
    time.sleep(IDLE_SECONDS)
    used = sum(each.cpu_seconds() for each in [gpulb, *monitors]) - before
    yield Figure("CPU with 8 GPUs and workers, monitors included", used / IDLE_SECONDS * 100, 0.5, "%")
    yield Figure("Resident memory", gpulb.resident_kib() / 1024, 15, " MiB")
    yield Figure("Private memory of the 8 monitors", sum(each.private_kib() for each in monitors) / 1024, None, " MiB")


def frame(kind: int, flags: int, stream: int, payload: bytes) -> bytes:
    return len(payload).to_bytes(3, "big") + bytes([kind, flags]) + stream.to_bytes(4, "big") + payload


def open_streams(lab: Lab) -> Iterator[Figure]:
    """Each has had a message echoed, and stays open both ways. No load tool does that, so the frames are made here."""
    gpulb, message = lab.gpulb(ECHO), grpc_message(b"an open stream")
    fields = {":method": "POST", ":scheme": "http", ":authority": "gpulb", ":path": "/a.Service/Stream"}
    fields |= {"content-type": "application/grpc", "te": "trailers", "user-agent": "grpc-python/1.70.0 grpc-c/45.0.0"}
    head = b"".join(
        b"\0%c%s%c%s" % (len(name), name.encode(), len(text), text.encode()) for name, text in fields.items()
    )
    streams = range(1, 2 * STREAMS_PER_CONNECTION, 2)
    calls = b"".join(frame(HEADERS, END_HEADERS, stream, head) + frame(DATA, 0, stream, message) for stream in streams)
    before = gpulb.resident_kib()
    for _ in range(COUNT // STREAMS_PER_CONNECTION):
        client, received = lab.enter_context(socket.create_connection(("127.0.0.1", gpulb.port), timeout=60)), b""
        client.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(SETTINGS, 0, 0, b"") + calls)
        while received.count(message) < STREAMS_PER_CONNECTION:
            received += receive(client)
    until("every stream is open", lambda: gpulb.status()["workers"][0]["in_flight"] == COUNT)
    yield Figure("Memory for each of 10,000 open gRPC streams", (gpulb.resident_kib() - before) / COUNT, 8, " KiB")


def idle_connections(lab: Lab) -> Iterator[Figure]:
    gpulb = lab.gpulb(servers.behind(servers.quick(lab)))
    before = gpulb.resident_kib()
    for _ in range(COUNT):
        client = lab.enter_context(socket.create_connection(("127.0.0.1", gpulb.port), timeout=60))
        client.sendall(b"POST / HTTP/1.1\r\nhost: gpulb\r\ncontent-length: 200\r\n\r\n" + bytes(200))
        if not (reply := receive(client)).startswith(b"HTTP/1.1 200"):
            raise SystemExit(f"{reply.decode()}\nThis case needs a `ulimit -Hn` of {COUNT * 2}.")
    what = "Memory for each of 10,000 HTTP/1 connections, idle after a request"
    yield Figure(what, (gpulb.resident_kib() - before) / COUNT, 16, " KiB")


def many_users(lab: Lab) -> Iterator[Figure]:
    """Each request has a user of its own, and waits in the queue, where gpulb keeps each user's account."""
    key = {"name": "portal", "key": "portal-key", "user_header": "x-user"}
    gpulb = lab.gpulb(servers.behind(servers.quick(lab)) | {"concurrency": 1}, api_keys=[key])
    clients = [lab.enter_context(socket.create_connection(("127.0.0.1", gpulb.port), timeout=60)) for _ in range(50)]
    before, users = gpulb.resident_kib(), 0
    for total in (COUNT, 10 * COUNT, 30 * COUNT):
        while users < total:
            for client in clients:
                users += 1
                client.sendall(b"GET / HTTP/1.1\r\nhost: gpulb\r\nx-api-key: portal-key\r\nx-user: %d\r\n\r\n" % users)
            if not all(receive(client).startswith(b"HTTP/1.1 200") for client in clients):
                raise SystemExit("a request failed")
        yield Figure(f"Memory added by {total:,} users", (gpulb.resident_kib() - before) / 1024, 8, " MiB")


def receive(client: socket.socket) -> bytes:
    if received := client.recv(1 << 16):
        return received
    raise SystemExit("gpulb closed a connection")
