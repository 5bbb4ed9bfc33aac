"""Takes the README's picture of the dashboard, after five minutes of traffic on simulated GPUs.

Needs a C compiler, chromium on PATH, and `cargo build --release`.
"""

import asyncio
import json
import os
import random
import tempfile
from dataclasses import replace
from pathlib import Path

import host
import load
from proxies import ROOT, find, free_port
from scenarios import SCENARIOS

SECONDS, GIB = 300, 1 << 30
# Four GPUs have a server each, and another job that moves among them. The pool has the other two.
SCENARIO = replace(SCENARIOS["neighbour"], speeds=(1.0,) * 4, tenants=1, tenant_stay_seconds=85)
POOL_GPUS, MODEL_GIB = [4, 5], {"chat": 52, "coder": 44, "embed": 6, "vision": 60}
TEAMS = ["support", "research"]
# Its start must not take the simulated GPUs' time.
BROWSER = [
    "nice",
    "-n",
    "19",
    "chromium",
    "--headless",
    "--hide-scrollbars",
    "--window-size=1440,1180",
    "--virtual-time-budget=3000",
]
BROWSER += ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--no-first-run"]


def pooled(model: str) -> dict[str, object]:
    takes_memory = f"echo {MODEL_GIB[model] * GIB} > {{gpu}}.pid.$$"
    command = ["sh", "-c", f"{takes_memory}; exec {{self}} echo-worker --load-time 1s --work-time 80ms"]
    size = f"{MODEL_GIB[model]}GiB"
    matches = {"path_prefix": f"/{model}"}
    return {"command": command, "gpus": POOL_GPUS, "workers": "0-1", "gpu_memory": size, "match": matches}


async def use_the_pool(port: int) -> None:
    """`vision` is wanted in the middle third only, and evicts `coder`."""
    draw, clock = random.Random(1), asyncio.get_running_loop().time
    began = clock()
    while True:
        model = draw.choice(["chat", "chat", "embed", "vision" if 3 * (clock() - began) // SECONDS == 1 else "coder"])
        await load.succeeds(port, f"/{model}", f"content-length: 0\r\nx-api-key: {draw.choice(TEAMS)}-key", "POST")
        await asyncio.sleep(draw.expovariate(20))


async def main(folder: Path) -> None:
    port, admin, env = free_port(), free_port(), host.stand_in_nvml(folder) | {"XDG_STATE_HOME": str(folder)}
    (folder / "total").write_text(str(80 * GIB))
    (folder / "busy").write_text("0")
    async with host.running(SCENARIO, folder, seed=1) as workers:
        # The host first writes the count of its own GPUs.
        await asyncio.sleep(0)
        (folder / "count").write_text(str(len(workers) + len(POOL_GPUS)))
        for gpu in range(len(workers)):
            (folder / f"{gpu}.used").write_text(str(31 * GIB))
        (folder / f"{POOL_GPUS[-1]}.used").write_text(str(14 * GIB))
        servers = [{"gpu": gpu, "url": f"http://127.0.0.1:{port}"} for gpu, port in enumerate(workers)]
        upstreams = {model: pooled(model) for model in MODEL_GIB} | {"resnet": {"servers": servers, "public": True}}
        keys = [{"name": team, "key": f"{team}-key"} for team in TEAMS]
        config = {"listen": port, "admin": {"listen": admin}, "api_keys": keys, "upstreams": upstreams}
        (folder / "config.yaml").write_text(json.dumps(config))
        gpulb = await asyncio.create_subprocess_exec(find("gpulb") or "gpulb", "run", cwd=folder, env=env)
        try:
            await load.until_serving(port, path="/_gpulb/readyz")
            traffic = asyncio.create_task(load.latencies(port, SCENARIO.arrivals(SECONDS + 20, seed=1)))
            teams = asyncio.create_task(use_the_pool(port))
            await asyncio.sleep(SECONDS)
            flags = [f"--user-data-dir={folder}/browser", f"--screenshot={ROOT}/docs/dashboard.png"]
            flags += ["--no-sandbox"] * (os.geteuid() == 0)
            await (await asyncio.create_subprocess_exec(*BROWSER, *flags, f"http://127.0.0.1:{admin}/")).wait()
            teams.cancel()
            await traffic
        finally:
            gpulb.terminate()
            await gpulb.wait()


with tempfile.TemporaryDirectory() as scratch:
    asyncio.run(main(Path(scratch)))
