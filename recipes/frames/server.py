"""Decodes frames, keeps the newest, and infers on one in a later request.

POST /frames            with a binary 8-bit PGM image; answers with the frame's id
POST /frames/ID/infer   answers with its mean brightness

It all runs on the CPU. A GPU decoder goes in `decode`, and a model in `infer`.
"""

import argparse
import json
import os
import re
import uuid
from collections import OrderedDict
from http.server import BaseHTTPRequestHandler, HTTPServer

GPU = os.environ.get("CUDA_VISIBLE_DEVICES", "none")
MAX_FRAMES, MAX_BYTES = 32, 4 << 20

Frame = bytes
frames: OrderedDict[str, Frame] = OrderedDict()


def decode(data: bytes) -> Frame:
    """A real one decodes on device 0, which is this worker's GPU, and returns a tensor that stays there."""
    header = re.match(rb"P5\s+([1-9]\d{0,5})\s+([1-9]\d{0,5})\s+255\s", data)
    if not header or len(data) - header.end() != int(header[1]) * int(header[2]):
        raise ValueError("the body is not a binary 8-bit PGM image without comments")
    return data[header.end() :]


def infer(frame: Frame) -> dict[str, float]:
    """A real one runs a model that was loaded on device 0 before the port opened."""
    return {"brightness": round(sum(frame) / len(frame) / 255, 3)}


class Handler(BaseHTTPRequestHandler):
    # There is one thread, which a stalled upload must not hold for ever.
    timeout = 10

    def reply(self, status: int, text: str, kind: str = "text/plain") -> None:
        body = f"{text}\n".encode()
        self.send_response(status)
        self.send_header("content-type", kind)
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def keep(self, data: bytes) -> None:
        # Random, so that a request at the wrong worker cannot find another client's frame.
        name = uuid.uuid4().hex
        try:
            frames[name] = decode(data)
        except ValueError as error:
            return self.reply(400, str(error))
        if len(frames) > MAX_FRAMES:
            frames.popitem(last=False)
        self.reply(201, name)

    def do_GET(self) -> None:
        self.reply(*((200, "ok") if self.path == "/health" else (404, "there is no such path")))

    def do_POST(self) -> None:
        length = self.headers.get("content-length", "0")
        if "transfer-encoding" in self.headers or not length.isdecimal():
            return self.reply(411, "send a content-length")
        if int(length) > MAX_BYTES:
            return self.reply(413, f"a frame may have {MAX_BYTES} bytes")
        data = self.rfile.read(int(length))
        match self.path.split("/")[1:]:
            case ["frames"]:
                self.keep(data)
            case ["frames", name, "infer"] if name in frames:
                self.reply(200, json.dumps({"gpu": GPU} | infer(frames[name])), "application/json")
            case ["frames", _, "infer"]:
                self.reply(404, "this GPU does not have that frame")
            case _:
                self.reply(404, "there is no such path")

    def log_request(self, code: int | str = "-", size: int | str = "-") -> None:
        """Silent, or gpulb's probes would fill its log."""


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--port", type=int, required=True)
    HTTPServer(("127.0.0.1", parser.parse_args().port), Handler).serve_forever()
