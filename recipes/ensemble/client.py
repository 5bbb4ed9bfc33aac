"""Sends the ensemble 40 requests, eight at a time, and prints each distinct answer."""

import argparse
import json
import urllib.request
from concurrent.futures import ThreadPoolExecutor

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("address")
url = f"http://{parser.parse_args().address}/v2/models/pipeline/infer"


def infer(pixels: list[int]) -> str:
    request = {"inputs": [{"name": "pixels", "datatype": "UINT8", "shape": [len(pixels)], "data": pixels}]}
    with urllib.request.urlopen(url, json.dumps(request).encode(), timeout=60) as reply:
        outputs = {output["name"]: output["data"][0] for output in json.load(reply)["outputs"]}
        steps = f"normalized on {outputs['normalize_gpu']}, classified on {outputs['classify_gpu']}"
        return f"sent to GPU {reply.headers['x-gpu-device']}: {steps}, {outputs['label']}"


with ThreadPoolExecutor(8) as pool:
    print(*sorted(set(pool.map(infer, [[255, 255, 255, 0]] * 40))), sep="\n")
