"""Edits, upgrades, kills and GPU faults under mixed traffic on loopback. Exits 1 if gpulb breaks a promise or leaks."""

import argparse
import re
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from account import BROKEN, heading, most_failures_of_one_sickness
from clients import Request, keep_sending
from events import Events
from instance import POOLED, ROOT, Instance
from worker import OUT_OF_MEMORY

CLIENTS = 18
SPANS = 5
MOST_GROWTH_MIB = 8
# Longer than gpulb keeps an idle connection to a worker.
COOL_DOWN_SECONDS = 3
EJECTION = re.compile("fails its requests while|is hung|is frozen")
SICKNESSES = ("sicken", "hang", "hang_with_a_timeout", "freeze")


def idle_descriptors(gpulb: Instance) -> int:
    """The least of several counts, since a probe holds one for a moment."""
    gpulb.until_all_ready()
    gpulb.command("unload")
    counts = []
    for _ in range(10):
        time.sleep(COOL_DOWN_SECONDS / 10)
        counts.append(gpulb.descriptors())
    return min(counts)


def storm(gpulb: Instance, seconds: float, seed: int) -> list[str]:
    """Prints the account, and gives what went wrong."""
    # An edit that fails can go back only to a command that has been ready.
    for name in POOLED:
        gpulb.command("load", name)
    # A process that has taken over also has a link to the first one, so both counts are of such a process.
    gpulb.upgrade()
    descriptors_before, events, stop = idle_descriptors(gpulb), Events(gpulb, seed), threading.Event()
    requests: list[Request] = []
    samples: list[tuple[float, int]] = []
    done: Counter[str] = Counter()

    def sample() -> None:
        while not stop.wait(seconds / 500):
            # The process may have just handed over, or been killed.
            with suppress(OSError):
                samples.append((gpulb.resident_mib(), gpulb.descriptors()))

    def run(schedule: Iterator[Callable[[], None]], end: float) -> None:
        while time.monotonic() < end:
            event = next(schedule)
            event()
            done[event.__name__] += 1
            gpulb.until_all_ready()
            time.sleep(1)

    with ThreadPoolExecutor(CLIENTS + 1) as pool:
        tasks = [pool.submit(keep_sending, gpulb.address, n, seed, stop, requests) for n in range(CLIENTS)]
        tasks.append(pool.submit(sample))
        try:
            # A new process would hide a leak, so one process serves the last three spans.
            began, schedule = time.monotonic(), events.endless()
            run(schedule, began + seconds * 2 / SPANS)
            events.upgrade()
            run((event for event in schedule if not events.replaces_gpulb(event)), began + seconds)
        finally:
            stop.set()
    for task in tasks:
        task.result()

    runs = Counter((gpulb.folder / "ledger").read_text().split())
    headed = [(heading(request, runs[request.name], events.troubles), request) for request in requests]
    print("events:", ", ".join(f"{count} {name}" for name, count in sorted(done.items())))
    print(f"{len(requests)} requests:", dict(Counter(request.protocol for request in requests)))
    for name, count in Counter(name for name, _ in headed).most_common():
        print(f"{count:9}  {name}")
    actions = Counter(re.findall(r" on GPU \d (starts|wakes|sleeps|stops) ", gpulb.log()))
    print("the pool's copies:", ", ".join(f"{count} {action}" for action, count in sorted(actions.items())))
    print("most unpinned requests failed by one sick worker:", most_failures_of_one_sickness(requests, events.troubles))

    spans = [samples[len(samples) * n // SPANS : len(samples) * (n + 1) // SPANS] for n in range(SPANS)]
    memory = [statistics.median(mib for mib, _ in span) for span in spans]
    descriptors_after = idle_descriptors(gpulb)
    print("median resident MiB in each fifth:", " ".join(f"{mib:.1f}" for mib in memory))
    print("median descriptors in each fifth:", *(statistics.median_low(n for _, n in span) for span in spans))
    print(f"descriptors when idle: {descriptors_before} before, {descriptors_after} after")

    wrongs = [f"{name}: {request}" for name, request in headed if name.startswith(BROKEN)]
    checks = {
        "memory grew": memory[-1] > memory[2] + MOST_GROWTH_MIB,
        "a healthy worker was ejected": len(EJECTION.findall(gpulb.log())) != sum(done[name] for name in SICKNESSES),
        "a worker ran out of GPU memory": OUT_OF_MEMORY in gpulb.log(),
        "descriptors leaked": descriptors_after > descriptors_before,
        "a request still counts as running": any(worker["in_flight"] for worker in gpulb.status()["workers"]),
    }
    return wrongs + [what for what, holds in checks.items() if holds]


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/chaos/run", description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--binary", type=Path, default=ROOT / "target/release/gpulb")
    arguments = parser.parse_args()
    if not 0 < arguments.minutes <= 60:
        parser.error("--minutes must be above 0, and 60 at the most")
    if not arguments.binary.is_file():
        parser.error(f"there is no {arguments.binary}; run `cargo build --release`")
    with tempfile.TemporaryDirectory() as scratch:
        gpulb = Instance(arguments.binary.resolve(), Path(scratch).resolve())
        try:
            wrongs = storm(gpulb, arguments.minutes * 60, arguments.seed)
        finally:
            gpulb.process.terminate()
            code = gpulb.process.wait()
            (ROOT / "target/chaos.log").write_text(gpulb.log())
        if code != 0 or gpulb.processes_left():
            wrongs.append(f"gpulb exited {code}, and left {gpulb.processes_left()} processes")
    print(*wrongs[:20], "FAILED; gpulb's log is in target/chaos.log" if wrongs else "passed", sep="\n")
    return 1 if wrongs else 0


sys.exit(main())
