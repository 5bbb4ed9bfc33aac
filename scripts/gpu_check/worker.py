"""The PyTorch server that gpulb runs on each GPU. It speaks just enough KServe to open a CUDA region."""

import base64
import ctypes
import json
import os
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import device

regions: dict[str, ctypes.c_uint64] = {}
held: list[object] = []


def answer(path: str, body: Any) -> object:
    match path.strip("/").split("/"):
        case ["identity"]:
            return device.identity()
        case ["work"]:
            device.compute(body["seconds"])
        case ["hold"]:
            held.append(device.allocate(body["bytes"]))
        case ["v2", "cudasharedmemory", "region", name, "register"]:
            # This fails unless gpulb has changed the client's device_id to the worker's.
            regions[name] = device.open_shared(base64.b64decode(body["raw_handle"]["b64"]), body["device_id"])
        case ["v2", "cudasharedmemory", "region", name, "unregister"] if name in regions:
            device.close_shared(regions.pop(name))
        case ["v2", "models", _, "infer"]:
            place = body["inputs"][0]["parameters"]
            content = device.read_shared(regions[place["shared_memory_region"]], place["shared_memory_byte_size"])
            return {"content": content.decode(errors="replace"), "uuid": device.identity()["uuid"]}
    return {}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers.get("content-length", 0))) or "null")
        try:
            status, reply = 200, answer(self.path, body)
        except (RuntimeError, KeyError) as error:
            status, reply = 400, {"error": repr(error)}
        text = json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("content-length", str(len(text)))
        self.end_headers()
        self.wfile.write(text)

    do_GET = do_POST

    def log_message(self, *_: object, **__: object) -> None:
        pass


# A real server has loaded its model before it listens.
held += [device.allocate(int(size)) for size in sys.argv[1:]]
device.compute(0.01)
ThreadingHTTPServer(("127.0.0.1", int(os.environ["PORT"])), Handler).serve_forever()
