"""What the pool costs: for a request to a running copy, for a request that starts one, and while it idles."""

import json
import statistics
import subprocess
import time
import urllib.request
from collections.abc import Iterator

from features import SMALL, versus
from footprint import ECHO, IDLE_SECONDS
from lab import GPULB, Figure, Lab

UPSTREAMS, COLD_STARTS, LOAD_SECONDS = 200, 9, 1.0


def warm(lab: Lab) -> Iterator[Figure]:
    pooled, fixed = lab.gpulb(ECHO | {"workers": 1}), lab.gpulb(ECHO)
    yield versus(lab, "A running copy, against a fixed worker", (pooled, SMALL), (fixed, SMALL), 1.05)


def cold(lab: Lab) -> Iterator[Figure]:
    """The worker's own start is its load time; the few milliseconds that it needs to run count against gpulb."""
    gpulb = lab.gpulb(ECHO | {"command": f"{ECHO['command']} --load-time {LOAD_SECONDS}s", "workers": "0-1"})
    added = []
    for _ in range(COLD_STARTS):
        began = time.monotonic()
        with urllib.request.urlopen(f"http://127.0.0.1:{gpulb.port}/", b"") as reply:
            json.load(reply)
        added.append(1000 * (time.monotonic() - began - LOAD_SECONDS))
        subprocess.run([GPULB, "unload", "--admin", str(gpulb.admin)], check=True, capture_output=True)
    yield Figure(
        f"A cold request, over the worker's own start: median {statistics.median(added):.0f} ms, most",
        max(added),
        150,
        " ms",
    )


def idle(lab: Lab) -> Iterator[Figure]:
    pooled = ECHO | {"api": "openai", "workers": "0-4"}
    upstreams = {f"m{number}": pooled | {"match": {"models": [f"m{number}"]}} for number in range(UPSTREAMS)}
    gpulb = lab.gpulb({}, gpus=8, threads=4, upstreams=upstreams)
    time.sleep(IDLE_SECONDS)
    before = gpulb.cpu_seconds()
    time.sleep(IDLE_SECONDS)
    yield Figure(
        f"CPU with {UPSTREAMS} idle upstreams on 8 GPUs", (gpulb.cpu_seconds() - before) / IDLE_SECONDS * 100, 1, "%"
    )
    yield Figure("Resident memory", gpulb.resident_kib() / 1024, 30, " MiB")
