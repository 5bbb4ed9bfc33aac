"""The longest delay of a request while gpulb, with full tables, hands over to itself."""

import asyncio
import contextlib
import json
import time
from pathlib import Path

import host
import load
from proxies import free_port

WORKERS, SESSIONS, UPGRADES, FILLERS = 8, 100_000, 5, 8
NAME, TITLE = "upgrade", f"{WORKERS} workers and {SESSIONS:,} sessions"
COLUMNS = ("No upgrade", f"Each of {UPGRADES} upgrades")
BETWEEN_REQUESTS, WINDOW_SECONDS = 0.004, 3.0


class Connection:
    """Kept alive until a response says otherwise."""

    def __init__(self, port: int) -> None:
        self.port = port
        self.streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None

    async def gpu_of(self, session: int) -> bytes:
        reader, writer = self.streams = self.streams or await asyncio.open_connection("127.0.0.1", self.port)
        writer.write(f"HEAD / HTTP/1.1\r\nhost: bench\r\nx-session-id: {session}\r\n\r\n".encode())
        head = await reader.readuntil(b"\r\n\r\n")
        if not head.startswith(b"HTTP/1.1 200"):
            raise SystemExit(f"a request failed: {head.decode()}")
        if b"connection: close" in head:
            self.close()
        return head.split(b"x-gpu-device: ")[1].split()[0]

    def close(self) -> None:
        if self.streams:
            self.streams[1].close()
        self.streams = None


async def fill(port: int, sessions: range) -> dict[int, bytes]:
    with contextlib.closing(Connection(port)) as connection:
        return {session: await connection.gpu_of(session) for session in sessions}


async def longest_ms(port: int, homes: dict[int, bytes], keeps_its_connection: bool) -> float:
    """Asks for known sessions, one after another. Each must be on the GPU that it had."""
    longest, end = 0.0, time.monotonic() + WINDOW_SECONDS
    with contextlib.closing(Connection(port)) as connection:
        while (began := time.monotonic()) < end:
            session = int(began * 1e6) % SESSIONS
            if await connection.gpu_of(session) != homes[session]:
                raise SystemExit(f"session {session} has moved")
            longest = max(longest, time.monotonic() - began)
            if not keeps_its_connection:
                connection.close()
            await asyncio.sleep(BETWEEN_REQUESTS)
    return 1000 * longest


async def measure(program: str, folder: Path) -> str:
    port, admin, env = free_port(), free_port(), host.stand_in_nvml(folder)
    top = {"listen": port, "admin": {"listen": admin}, "log": {"level": "error"}}
    (folder / "upgrade.json").write_text(json.dumps(top | {"upstreams": {"m": {"command": "{self} echo-worker"}}}))
    (folder / "count").write_text(str(WORKERS))

    async def upgrade() -> None:
        await asyncio.sleep(WINDOW_SECONDS / 6)
        command = await asyncio.create_subprocess_exec(
            program, "upgrade", "--admin", str(admin), stdout=asyncio.subprocess.DEVNULL
        )
        if await command.wait() != 0:
            raise SystemExit("an upgrade failed")

    gpulb = await asyncio.create_subprocess_exec(program, "run", "-c", folder / "upgrade.json", env=env)
    try:
        for gpu in range(WORKERS):
            await load.until_serving(port, f"x-gpu-affinity: {gpu}")
        parts = await asyncio.gather(*(fill(port, range(first, SESSIONS, FILLERS)) for first in range(FILLERS)))
        homes, results = {session: gpu for part in parts for session, gpu in part.items()}, []
        for action in [asyncio.sleep(0), *(upgrade() for _ in range(UPGRADES))]:
            kept, new, _ = await asyncio.gather(longest_ms(port, homes, True), longest_ms(port, homes, False), action)
            results.append(f"{max(kept, new):.0f}")
    finally:
        gpulb.terminate()
        await gpulb.wait()
    return f"{results[0]} | {', '.join(results[1:])}"
