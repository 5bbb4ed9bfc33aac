"""Stands in for tensorflow_model_server: the same flags and two ports, with x / 2 + 2 in place of any model.

It answers only REST's predict and gRPC's GetModelStatus. Unlike the real one, it listens on loopback.
"""

import argparse
import json
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc

parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("--port", type=int, required=True)
parser.add_argument("--rest_api_port", type=int, required=True)
parser.add_argument("--model_name", required=True)
parser.add_argument("--model_base_path", required=True)
flags = parser.parse_args()


def field(number, content):
    return bytes([number << 3 | 2, len(content)]) + content


def model_status(request, context):
    if request != field(1, field(1, flags.model_name.encode())):
        context.abort(grpc.StatusCode.NOT_FOUND, "there is no such model")
    # Version 1, in state 30: AVAILABLE.
    return field(1, bytes([1 << 3, 1, 2 << 3, 30]))


class Rest(BaseHTTPRequestHandler):
    def do_POST(self):
        request = self.rfile.read(int(self.headers.get("content-length", 0)))
        if self.path != f"/v1/models/{flags.model_name}:predict":
            return self.send_error(404)
        try:
            body = json.dumps({"predictions": [x / 2 + 2 for x in json.loads(request)["instances"]]}).encode()
        except (ValueError, KeyError, TypeError):
            return self.send_error(400)
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


print(f"This is a stand-in for TensorFlow Serving. It does not read {flags.model_base_path}.")
methods = {"GetModelStatus": grpc.unary_unary_rpc_method_handler(model_status)}
server = grpc.server(
    ThreadPoolExecutor(1), [grpc.method_handlers_generic_handler("tensorflow.serving.ModelService", methods)]
)
server.add_insecure_port(f"127.0.0.1:{flags.port}")
server.start()
ThreadingHTTPServer(("127.0.0.1", flags.rest_api_port), Rest).serve_forever()
