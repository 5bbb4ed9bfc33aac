"""A model server for HTTP/1.1 and gRPC that notes every request that it runs.

A request is `ID MILLISECONDS PADDING`, and its answer is the request's SHA-256.
"""

import contextlib
import hashlib
import os
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Event

import grpc

STREAM_PARTS = 5
SICK = "sick worker"
ERROR_EVENT = b'data: {"error": "sick worker"}\n\n'
OUT_OF_MEMORY = "CUDA out of memory"
# In the stand-in's small units.
GPU_MEMORY, SMALL_MODEL, LARGE_MODEL, ASLEEP = 7400, 500, 4000, 100
ERRORS = {
    "500": grpc.StatusCode.INTERNAL,
    "424": grpc.StatusCode.FAILED_PRECONDITION,
    "503": grpc.StatusCode.UNAVAILABLE,
    "429": grpc.StatusCode.RESOURCE_EXHAUSTED,
}


def run(request: bytes, parts: int) -> Iterator[bytes]:
    name, milliseconds, _ = request.split(b" ", 2)
    with open("ledger", "ab") as ledger:
        ledger.write(name + b"\n")
    for _part in range(parts):
        time.sleep(int(milliseconds) / 1000 / parts)
        yield hashlib.sha256(request).digest()


def hold(size: int) -> None:
    """Takes this much of the GPU's memory in the stand-in NVML, or exits if that is not free."""
    gpu, pid = os.environ["CUDA_VISIBLE_DEVICES"], os.getpid()
    used = 0
    for file in Path().glob("*.pid.*"):
        # In a long run, a later process gets the same pid, and would seem to hold this memory.
        if not Path(f"/proc/{file.suffix[1:]}").exists():
            file.unlink(missing_ok=True)
        elif file.name.startswith(f"{gpu}.") and file.suffix != f".{pid}":
            with contextlib.suppress(FileNotFoundError):
                used += int(file.read_text())
    if size + used > GPU_MEMORY:
        print(OUT_OF_MEMORY, flush=True)
        os._exit(1)
    Path(f"draft-{pid}").write_text(str(size))
    Path(f"draft-{pid}").replace(f"{gpu}.pid.{pid}")


def sickness() -> str | None:
    """One of `ERRORS`, `event`, `hang`, or `deep hang`, which the deep probe reports."""
    file = Path(f"sick-{os.getpid()}")
    return file.read_text() if file.exists() else None


def error_of_this_request() -> str | None:
    kind = sickness()
    if kind is not None and "hang" in kind:
        Event().wait()
    return kind


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    # One write for the head and the body, as most servers make.
    wbufsize = 1 << 16

    def answer(self, status: int, body: bytes, content_type: str = "application/octet-stream") -> None:
        self.send_response_only(status)
        self.send_header("content-type", content_type)
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self) -> None:
        self.answer(503 if (self.path, sickness()) == ("/deep", "deep hang") else 200, b"")

    def do_POST(self) -> None:
        request = self.rfile.read(int(self.headers["content-length"]))
        if self.path in ("/sleep", "/wake"):
            hold(ASLEEP if self.path == "/sleep" else LARGE_MODEL)
            self.answer(200, b"")
            return
        error = error_of_this_request()
        if error == "event":
            self.answer(200, ERROR_EVENT, "text/event-stream")
        elif error is not None:
            self.answer(int(error), SICK.encode())
        elif self.path == "/stream":
            self.send_response_only(200)
            self.send_header("transfer-encoding", "chunked")
            self.end_headers()
            for part in run(request, STREAM_PARTS):
                self.wfile.write(b"%x\r\n%s\r\n" % (len(part), part))
                self.wfile.flush()
            self.wfile.write(b"0\r\n\r\n")
        else:
            self.answer(200, b"".join(run(request, 1)))


class Server(ThreadingHTTPServer):
    request_queue_size = 128


def rpc(parts: int) -> "grpc.RpcMethodHandler[bytes, bytes]":
    def call(request: bytes, context: grpc.ServicerContext) -> Iterator[bytes]:
        error = error_of_this_request()
        if error is not None:
            context.abort(ERRORS.get(error, grpc.StatusCode.INTERNAL), SICK)
        return run(request, parts)

    return grpc.unary_stream_rpc_method_handler(call)


def main() -> None:
    port, grpc_port, version, upstream = sys.argv[1:]
    if version == "broken":
        sys.exit("no such model")
    hold(SMALL_MODEL if upstream in ("once", "resent") else LARGE_MODEL)
    handler = grpc.method_handlers_generic_handler("chaos.Model", {"unary": rpc(1), "stream": rpc(STREAM_PARTS)})
    server = grpc.server(ThreadPoolExecutor(32), [handler])
    server.add_insecure_port(f"127.0.0.1:{grpc_port}")
    server.start()
    Server(("127.0.0.1", int(port)), Handler).serve_forever()


if __name__ == "__main__":
    main()
