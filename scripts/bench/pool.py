"""Four models on eight GPUs, with a favourite that changes: the pool beside two fixed GPUs for each model."""

import asyncio
import json
import math
import random
import statistics
import time
from pathlib import Path

import host
import load
from proxies import free_port

NAME, TITLE = "shifting", "Four models on eight GPUs; every 25 s another gets 70% of the requests"
GPUS, MODELS, REQUESTS_PER_SECOND, FAVOURITE_SECONDS = 8, 4, 44, 25
COMMAND = "{self} echo-worker --load-time 2500ms --work-time 100ms"
SPLITS = ("gpulb, two GPUs each", "gpulb's pool")


def config(port: int, is_pooled: bool) -> str:
    def upstream(model: int) -> dict[str, object]:
        pooled = {"workers": {"min": 0, "max": GPUS}, "gpu_memory": "60GiB"}
        placement: dict[str, object] = {**pooled} if is_pooled else {"gpus": [2 * model, 2 * model + 1]}
        return {"command": COMMAND, "match": {"path_prefix": f"/m{model}"}} | placement

    upstreams = {f"m{model}": upstream(model) for model in range(MODELS)}
    return json.dumps({"listen": port, "admin": {"listen": 0}, "log": {"level": "warn"}, "upstreams": upstreams})


async def latencies(port: int, rounds: int, seed: int) -> list[float]:
    """In milliseconds, from when each request was due. The first favourite's time is the warm-up."""

    async def timed(due: float, model: int) -> float:
        has_succeeded = await load.succeeds(port, f"/m{model}", "content-length: 0", "POST")
        return 1000 * (time.monotonic() - due) if has_succeeded else math.inf

    draw, start, offset, sent = random.Random(seed), time.monotonic(), 0.0, []
    while (offset := offset + draw.expovariate(REQUESTS_PER_SECOND)) < (1 + rounds) * FAVOURITE_SECONDS:
        weights = [7 if model == offset // FAVOURITE_SECONDS % MODELS else 1 for model in range(MODELS)]
        await asyncio.sleep(start + offset - time.monotonic())
        sent.append((offset, asyncio.create_task(timed(start + offset, draw.choices(range(MODELS), weights)[0]))))
    await asyncio.wait([task for _, task in sent])
    return sorted(task.result() for offset, task in sent if offset >= FAVOURITE_SECONDS)


async def measure(program: str, is_pooled: bool, folder: Path, seconds: int, seed: int) -> str:
    port, env = free_port(), host.stand_in_nvml(folder) | {"XDG_STATE_HOME": str(folder)}
    for name, text in {"count": GPUS, "total": 80 << 30, "pool.json": config(port, is_pooled)}.items():
        (folder / name).write_text(str(text))
    gpulb = await asyncio.create_subprocess_exec(program, "run", "-c", folder / "pool.json", env=env)
    try:
        await load.until_serving(port, path="/_gpulb/readyz")
        ms = await latencies(port, max(3, seconds // FAVOURITE_SECONDS), seed)
    finally:
        gpulb.terminate()
        await gpulb.wait()
    return f"{statistics.fmean(ms):.0f} / {ms[len(ms) * 95 // 100]:.0f}"
