"""Measures gpulb's own CPU time and memory, on loopback. Exits 1 if a figure misses its goal.

Needs Python 3.11, a C compiler, nginx, HAProxy, nghttp2's tools, two idle cores, and `cargo build --release`.
"""

import argparse
import shutil
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import dashboard
import features
import footprint
import peers
import pool
from lab import Figure, Lab, missing_programs

CASES: dict[str, Callable[[Lab], Iterator[Figure]]] = {
    **{name: partial(peers.compare, name) for name in peers.WORKLOADS},
    "kserve": features.kserve,
    "openai": features.openai,
    "keys": features.named_keys,
    "workers": features.many_workers,
    "queue": features.long_queue,
    "threads": features.two_threads,
    "socket": features.unix_socket,
    "request-log": features.request_log,
    "load-reports": features.load_reports,
    "warm": pool.warm,
    "cold": pool.cold,
    "idle-pool": pool.idle,
    "idle": footprint.idle,
    "users": footprint.many_users,
    "streams": footprint.open_streams,
    "connections": footprint.idle_connections,
    "dashboard": dashboard.open_page,
}

parser = argparse.ArgumentParser(prog="python3 scripts/overhead", description=__doc__)
parser.add_argument("case", nargs="*", help=f"any of {', '.join(CASES)} (default: all but the last)")
parser.add_argument("--rounds", type=int, default=21, choices=range(1, 201), metavar="N", help="(default: 21)")
parser.add_argument("--baseline", type=Path, metavar="FILE", help="another gpulb binary, to measure beside the proxies")
args = parser.parse_args()
if args.baseline and not shutil.which(args.baseline.resolve()):
    parser.error(f"--baseline: {args.baseline} is not a program")
if "dashboard" in args.case and not shutil.which("chromium"):
    parser.error("`dashboard` needs chromium on PATH")
if unknown := [name for name in args.case if name not in CASES]:
    parser.error(f"no case {unknown[0]}; there are: {', '.join(CASES)}")
if missing := missing_programs():
    parser.error(f"cannot find {', '.join(missing)}; on Debian, install nginx, haproxy and nghttp2")

print("| Case | Measured | Result | Goal |\n|---|---|---|---|")
misses = 0
for name in args.case or [*CASES][:-1]:
    with Lab(args.rounds, args.baseline) as lab:
        for figure in CASES[name](lab):
            is_missed = figure.goal is not None and figure.value > figure.goal
            goal = "" if figure.goal is None else f"≤ {figure.goal:.3g}{figure.unit}{', **missed**' * is_missed}"
            print(f"| `{name}` | {figure.what} | {figure.value:.2f}{figure.unit} | {goal} |", flush=True)
            misses += is_missed
sys.exit(misses > 0)
