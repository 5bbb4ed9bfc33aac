"""Takes the README's picture of the dashboard, after five minutes of the `neighbour` scenario.

Needs a C compiler, chromium on PATH, and `cargo build --release`.
"""

import asyncio
import json
import os
import tempfile
from dataclasses import replace
from pathlib import Path

import host
import load
from proxies import ROOT, find, free_port
from scenarios import SCENARIOS

SECONDS, GIB = 300, 1 << 30
# Its start must not take the simulated GPUs' time.
BROWSER = [
    "nice",
    "-n",
    "19",
    "chromium",
    "--headless",
    "--hide-scrollbars",
    "--window-size=1440,830",
    "--virtual-time-budget=3000",
]
BROWSER += ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--no-first-run"]


async def main(folder: Path) -> None:
    scenario, port, admin = replace(SCENARIOS["neighbour"], tenant_stay_seconds=85), free_port(), free_port()
    env = host.stand_in_nvml(folder)
    (folder / "total").write_text(str(80 * GIB))
    for gpu in range(len(scenario.speeds)):
        (folder / f"{gpu}.used").write_text(str((31 if gpu < 6 else 38) * GIB))
    async with host.running(scenario, folder, seed=1) as workers:
        servers = [{"gpu": gpu, "url": f"http://127.0.0.1:{port}"} for gpu, port in enumerate(workers)]
        echo = {"command": "{self} echo-worker", "gpus": [6, 7], "match": {"path_prefix": "/echo"}}
        upstreams = {"resnet": {"servers": servers, "concurrency": 1}, "echo": echo}
        (folder / "config.yaml").write_text(
            json.dumps({"listen": port, "admin": {"listen": admin}, "upstreams": upstreams})
        )
        gpulb = await asyncio.create_subprocess_exec(find("gpulb") or "gpulb", "run", cwd=folder, env=env)
        try:
            await load.until_serving(port)
            traffic = asyncio.create_task(load.latencies(port, scenario.arrivals(SECONDS + 20, seed=1)))
            await asyncio.sleep(SECONDS)
            flags = [f"--user-data-dir={folder}/browser", f"--screenshot={ROOT}/docs/dashboard.png"]
            flags += ["--no-sandbox"] * (os.geteuid() == 0)
            await (await asyncio.create_subprocess_exec(*BROWSER, *flags, f"http://127.0.0.1:{admin}/")).wait()
            await traffic
        finally:
            gpulb.terminate()
            await gpulb.wait()


with tempfile.TemporaryDirectory() as scratch:
    asyncio.run(main(Path(scratch)))
