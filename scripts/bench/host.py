"""Simulated GPUs, each behind a small HTTP server, with the readings that NVML would give of them."""

import asyncio
import contextlib
import random
import subprocess
import time
from collections.abc import AsyncIterator
from pathlib import Path

from proxies import ROOT
from scenarios import TENANT_SLOWDOWN, Scenario, batch_factor

SAMPLE_PERIOD = 1 / 6
# A request's pace is worked out again this often, as batches and tenants change.
LONGEST_STEP = 0.05
RESPONSE = b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n"


class Gpu:
    def __init__(self, speed: float, slots: int) -> None:
        self.speed, self.slots = speed, asyncio.Semaphore(slots)
        self.running, self.has_tenant = 0, False
        self.busy_seconds, self.counted_until = 0.0, time.monotonic()

    def count_busy_time(self) -> None:
        now = time.monotonic()
        if self.running or self.has_tenant:
            self.busy_seconds += now - self.counted_until
        self.counted_until = now

    async def compute(self, work: float) -> None:
        async with self.slots:
            self.count_busy_time()
            self.running += 1
            while work > 0.0005:
                pace = batch_factor(self.running) * (TENANT_SLOWDOWN if self.has_tenant else 1) / self.speed
                began = time.monotonic()
                await asyncio.sleep(min(work * pace, LONGEST_STEP))
                work -= (time.monotonic() - began) / pace
            self.count_busy_time()
            self.running -= 1

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """`GET /work/SECONDS` takes that much GPU time."""
        ends = (asyncio.IncompleteReadError, ConnectionError, asyncio.CancelledError)
        with contextlib.closing(writer), contextlib.suppress(*ends):
            while True:
                path = (await reader.readuntil(b"\r\n\r\n")).split()[1]
                if path.startswith(b"/work/"):
                    await self.compute(float(path.removeprefix(b"/work/")))
                writer.write(RESPONSE)


def stand_in_nvml(folder: Path) -> dict[str, str]:
    """Builds the library, and gives the variables under which gpulb loads it."""
    subprocess.run([ROOT / "tests/stand_ins/build", folder], check=True)
    return {"LD_LIBRARY_PATH": str(folder), "FAKE_GPUS": str(folder)}


async def publish_readings(gpus: list[Gpu], folder: Path) -> None:
    """Writes the files that the stand-in NVML library reads."""
    (folder / "count").write_text(str(len(gpus)))
    while True:
        began = time.monotonic()
        await asyncio.sleep(SAMPLE_PERIOD)
        period = time.monotonic() - began
        for gpu in gpus:
            gpu.count_busy_time()
        for number, gpu in enumerate(gpus):
            (folder / "draft").write_text(str(min(100, round(100 * gpu.busy_seconds / period))))
            (folder / "draft").replace(folder / f"{number}.busy")
            gpu.busy_seconds = 0.0


async def move_tenants(gpus: list[Gpu], scenario: Scenario, seed: int) -> None:
    draw = random.Random(seed)
    while True:
        chosen = draw.sample(gpus, scenario.tenants)
        for gpu in gpus:
            gpu.count_busy_time()
            gpu.has_tenant = gpu in chosen
        await asyncio.sleep(scenario.tenant_stay_seconds)


@contextlib.asynccontextmanager
async def running(scenario: Scenario, folder: Path, seed: int) -> AsyncIterator[list[int]]:
    """Gives each GPU's port."""
    gpus = [Gpu(speed, scenario.slots) for speed in scenario.speeds]
    tasks = [
        asyncio.create_task(publish_readings(gpus, folder)),
        asyncio.create_task(move_tenants(gpus, scenario, seed)),
    ]
    servers = [await asyncio.start_server(gpu.serve, "127.0.0.1", 0) for gpu in gpus]
    try:
        yield [server.sockets[0].getsockname()[1] for server in servers]
    finally:
        for task in tasks:
            task.cancel()
        for server in servers:
            server.close()
