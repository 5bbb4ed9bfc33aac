"""What an open dashboard costs gpulb on a large host."""

import os
import time
from collections.abc import Iterator

from footprint import ECHO
from lab import LOAD_CORE, Figure, Lab, Load, Running

GPUS, FIXED, UPSTREAMS = 16, 4, 200
HISTORY_SECONDS, MEASURED_SECONDS = 300, 20
# With a debugging port, a headless browser keeps its page open.
BROWSER = ["chromium", "--headless", "--remote-debugging-port=0", "--no-first-run", "--disable-quic"]
BROWSER += ["--disable-background-networking", "--disable-component-update"] + ["--no-sandbox"] * (os.geteuid() == 0)


def percent_of_a_core(gpulb: Running) -> float:
    before = gpulb.cpu_seconds()
    time.sleep(MEASURED_SECONDS)
    return (gpulb.cpu_seconds() - before) / MEASURED_SECONDS * 100


def open_page(lab: Lab) -> Iterator[Figure]:
    """Waits until the history is full, because the page then fetches the most."""
    pooled = ECHO | {"workers": "0-1"}
    upstreams = {f"m{n}": (ECHO if n < FIXED else pooled) | {"match": {"host": f"h{n}"}} for n in range(UPSTREAMS)}
    gpulb = lab.gpulb({}, gpus=GPUS, upstreams=upstreams)
    lab.spawn(lab.h2load(Load(["--h1", "-c16", "-H", ":authority: h0"], 1600), gpulb.port), LOAD_CORE).wait()
    time.sleep(HISTORY_SECONDS - MEASURED_SECONDS)
    closed = percent_of_a_core(gpulb)
    page = [f"--user-data-dir={lab.folder}/browser", f"http://127.0.0.1:{gpulb.admin}/"]
    browser = lab.spawn([*BROWSER, *page], LOAD_CORE)
    time.sleep(MEASURED_SECONDS)
    opened = percent_of_a_core(gpulb)
    if browser.poll() is not None:
        raise SystemExit("chromium has ended early")
    browser.terminate()
    browser.wait()
    what = f"An open page, with {GPUS * FIXED} workers and {UPSTREAMS} upstreams: {opened:.2f}%, less {closed:.2f}%"
    yield Figure(what, opened - closed, 2, "%")
