"""A process on a GPU that gpulb did not start. It prints one line once it is under way, and ends with its input."""

import base64
import json
import secrets
import select
import sys

import device

if sys.argv[1] == "share":
    content = secrets.token_hex(32)
    print(json.dumps({"content": content, "handle": base64.b64encode(device.share(content.encode())).decode()}))
    sys.stdout.flush()
    sys.stdin.read()
else:
    device.compute(0.01)
    print("{}", flush=True)
    while not select.select([sys.stdin], [], [], 0)[0]:
        device.compute(0.1)
