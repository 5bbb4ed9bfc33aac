"""An open-loop client: it sends each request when it is due, however slow the others are."""

import asyncio
import contextlib
import math
import time
from collections.abc import Iterable

WARM_UP_SECONDS = 4.0
GIVE_UP_SECONDS = 60.0


async def succeeds(port: int, path: str, header: str = "accept: */*", method: str = "GET") -> bool:
    with contextlib.suppress(OSError, asyncio.IncompleteReadError):
        async with asyncio.timeout(GIVE_UP_SECONDS):
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            with contextlib.closing(writer):
                writer.write(f"{method} {path} HTTP/1.1\r\nhost: bench\r\n{header}\r\n\r\n".encode())
                return (await reader.readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 200")
    return False


async def until_serving(port: int, header: str = "accept: */*", path: str = "/health") -> None:
    for _ in range(100):
        if await succeeds(port, path, header):
            return
        await asyncio.sleep(0.1)
    raise SystemExit(f"nothing serves on port {port}")


async def latencies(port: int, arrivals: Iterable[tuple[float, float]]) -> list[float]:
    """Milliseconds from when each request after the warm-up was due. A failure counts as infinite."""

    async def timed(due: float, work: float) -> float:
        return 1000 * (time.monotonic() - due) if await succeeds(port, f"/work/{work:.5f}") else math.inf

    start, sent = time.monotonic(), []
    for offset, work in arrivals:
        await asyncio.sleep(start + offset - time.monotonic())
        sent.append((offset, asyncio.create_task(timed(start + offset, work))))
    await asyncio.wait([task for _, task in sent])
    return [task.result() for offset, task in sent if offset >= WARM_UP_SECONDS]
