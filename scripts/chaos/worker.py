"""A model server for HTTP/1.1 and gRPC that notes every request that it runs.

A request is `ID MILLISECONDS PADDING`, and its answer is the request's SHA-256.
"""

import hashlib
import os
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import grpc

STREAM_PARTS = 5
SICK = "sick worker"


def run(request: bytes, parts: int) -> Iterator[bytes]:
    name, milliseconds, _ = request.split(b" ", 2)
    with open("ledger", "ab") as ledger:
        ledger.write(name + b"\n")
    for _part in range(parts):
        time.sleep(int(milliseconds) / 1000 / parts)
        yield hashlib.sha256(request).digest()


def is_sick() -> bool:
    return Path(f"sick-{os.getpid()}").exists()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    # One write for the head and the body, as most servers make.
    wbufsize = 1 << 16

    def answer(self, status: int, body: bytes) -> None:
        self.send_response_only(status)
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self) -> None:
        self.answer(200, b"")

    def do_POST(self) -> None:
        request = self.rfile.read(int(self.headers["content-length"]))
        if is_sick():
            self.answer(500, SICK.encode())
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
        if is_sick():
            context.abort(grpc.StatusCode.INTERNAL, SICK)
        return run(request, parts)

    return grpc.unary_stream_rpc_method_handler(call)


def main() -> None:
    port, grpc_port, version = sys.argv[1:]
    if version == "broken":
        sys.exit("no such model")
    handler = grpc.method_handlers_generic_handler("chaos.Model", {"unary": rpc(1), "stream": rpc(STREAM_PARTS)})
    server = grpc.server(ThreadPoolExecutor(32), [handler])
    server.add_insecure_port(f"127.0.0.1:{grpc_port}")
    server.start()
    Server(("127.0.0.1", int(port)), Handler).serve_forever()


if __name__ == "__main__":
    main()
