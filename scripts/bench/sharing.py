"""One light client beside a flood that keeps 40 requests waiting for two serial workers."""

import asyncio
import random
import statistics
import time
from dataclasses import dataclass

import load
from scenarios import Scenario

HOST = Scenario("Two equal cards", 1.0, speeds=(1.0, 1.0))
FLOOD_CLIENTS = 42
PROBES_PER_SECOND = 2
KEYS: list[object] = [{"name": "batch", "key": "batch-key"}, {"name": "chat", "key": "chat-key"}]


@dataclass(frozen=True)
class Contest:
    title: str
    flood_header: str
    light_header: str
    keys: list[object]


CONTESTS = {
    "priority": Contest("High priority beside a low-priority flood", "x-priority: low", "x-priority: high", []),
    "light-key": Contest("A light key beside a heavy one", "x-api-key: batch-key", "x-api-key: chat-key", KEYS),
}


async def measure(port: int, contest: Contest, seconds: int, seed: int) -> str:
    """The light client's median as a ratio to an idle host, and the flood's throughput as a ratio to it alone."""
    sizes, draw, served = (work for _, work in HOST.arrivals(1e9, seed)), random.Random(seed), 0

    async def send(header: str) -> float:
        began = time.monotonic()
        if not await load.succeeds(port, f"/work/{next(sizes):.5f}", header):
            raise SystemExit(f"a request with {header} failed")
        return time.monotonic() - began

    async def flood() -> None:
        nonlocal served
        while True:
            await send(contest.flood_header)
            served += 1

    async def probe() -> float:
        await asyncio.sleep(draw.uniform(0, seconds))
        return await send(contest.light_header)

    async def served_in_the_time() -> int:
        before = served
        await asyncio.sleep(seconds)
        return served - before

    idle = statistics.median([await send(contest.light_header) for _ in range(40)])
    async with asyncio.TaskGroup() as group:
        clients = [group.create_task(flood()) for _ in range(FLOOD_CLIENTS)]
        await asyncio.sleep(load.WARM_UP_SECONDS)
        probes = [group.create_task(probe()) for _ in range(PROBES_PER_SECOND * seconds)]
        shared = await served_in_the_time()
        median = statistics.median(await asyncio.gather(*probes))
        alone = await served_in_the_time()
        for client in clients:
            client.cancel()
    return f"{median * 1000:.0f} ms, {median / idle:.1f}× / {shared / alone:.0%}"
