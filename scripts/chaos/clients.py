"""Sends requests of every kind, and records what became of each."""

import hashlib
import random
import threading
import time
from dataclasses import dataclass

import grpc
import httpx
from h2.exceptions import H2Error

from instance import GPUS, POOLED, POOLED_GPUS, UPSTREAMS
from worker import ERROR_EVENT, SICK, STREAM_PARTS

PROTOCOLS = ("http1", "http2", "grpc")
POOLED_CLIENTS = 6
MOST_REQUESTS_PER_CLIENT = 100_000
TIMEOUT_SECONDS = 150
GRPC_OPTIONS = [
    ("grpc.enable_retries", 0),
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_reconnect_backoff_ms", 200),
    ("grpc.initial_reconnect_backoff_ms", 200),
]


@dataclass
class Request:
    name: str
    protocol: str
    upstream: str
    pin: int | None
    began: float
    ended: float = 0
    gpu: int | None = None
    # `ok`, `wrong`, `cut` (after its response had begun), `sick`, or an error code.
    outcome: str = ""


def over_http(client: httpx.Client, request: Request, method: str, headers: dict[str, str], body: bytes) -> bytes:
    try:
        with client.stream("POST", f"/{method}", headers=headers, content=body) as response:
            request.gpu = int(response.headers["x-gpu-device"]) if "x-gpu-device" in response.headers else None
            answer = response.read()
    except (httpx.HTTPError, H2Error) as error:
        # The `h2` package takes no frame after a GOAWAY, although RFC 9113 lets running streams go on.
        is_a_goaway = "ConnectionTerminated" in str(error) or "ConnectionState.CLOSED" in str(error)
        request.outcome = "goaway" if is_a_goaway else repr(error) if request.gpu is None else "cut"
        return b""
    if answer == ERROR_EVENT:
        request.outcome = "sick"
    elif response.status_code != 200:
        code = response.headers.get("x-gpulb-error", f"status {response.status_code}")
        request.outcome = "sick" if answer == SICK.encode() else code
    return answer


def over_grpc(channel: grpc.Channel, request: Request, method: str, headers: dict[str, str], body: bytes) -> bytes:
    stub: grpc.UnaryStreamMultiCallable[bytes, bytes] = channel.unary_stream(f"/chaos.Model/{method}")
    call = stub(body, TIMEOUT_SECONDS, tuple(headers.items()))
    answer = b""
    try:
        answer = b"".join(call)
    except grpc.RpcError:
        code = str(dict(call.trailing_metadata()).get("x-gpulb-error", call.code().name))
        has_begun = code == "worker_failed" and "x-gpu-device" in dict(call.initial_metadata())
        request.outcome = "sick" if call.details() == SICK else "cut" if has_begun else code
    device = dict([*call.initial_metadata(), *call.trailing_metadata()]).get("x-gpu-device")
    request.gpu = None if device is None else int(device)
    return answer


def keep_sending(address: str, number: int, seed: int, stop: threading.Event, record: list[Request]) -> None:
    draw, protocol = random.Random(f"{seed} {number}"), PROTOCOLS[number % len(PROTOCOLS)]
    # These clients wait for starts, which must not pause the load on the fixed workers.
    upstreams, gpus = (POOLED, POOLED_GPUS) if number < POOLED_CLIENTS else (UPSTREAMS, GPUS)
    is_http2 = protocol == "http2"
    with (
        httpx.Client(
            base_url=f"http://{address}", http1=not is_http2, http2=is_http2, timeout=TIMEOUT_SECONDS, trust_env=False
        ) as client,
        grpc.insecure_channel(address, GRPC_OPTIONS) as channel,
    ):
        for count in range(MOST_REQUESTS_PER_CLIENT):
            if stop.is_set():
                return
            pin = draw.randrange(gpus) if draw.random() < 0.1 else None
            request = Request(f"{number}-{count}", protocol, draw.choice(upstreams), pin, time.monotonic())
            headers = {"x-upstream": request.upstream} | ({} if pin is None else {"x-gpu-affinity": str(pin)})
            method, parts = ("stream", STREAM_PARTS) if draw.random() < 0.2 else ("unary", 1)
            size = 1 << 20 if draw.random() < 0.02 else draw.randrange(4096)
            body = f"{request.name} {draw.randrange(30) * parts} ".encode() + bytes(size)
            if protocol == "grpc":
                answer = over_grpc(channel, request, method, headers, body)
            else:
                answer = over_http(client, request, method, headers, body)
            is_right = answer == hashlib.sha256(body).digest() * parts and pin in (None, request.gpu)
            request.outcome, request.ended = request.outcome or ("ok" if is_right else "wrong"), time.monotonic()
            record.append(request)
            # Otherwise a client would use up its requests while gpulb is down.
            stop.wait(0 if request.gpu is not None else 0.02)
