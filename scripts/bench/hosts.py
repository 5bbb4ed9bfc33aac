"""Two gpulb hosts of unequal size, behind balancers that read their load reports or do not."""

from __future__ import annotations

import asyncio
import contextlib
import json
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path

import grpc

import host
import load
from proxies import ROOT, find, free_port
from scenarios import TENANT_SLOWDOWN, Scenario

SIZES, LOAD = (2, 6), 0.75
WARM_UP_SECONDS, TENANT_SECONDS, WINDOW_SECONDS = 15, 40, 5
BALANCERS = ROOT / "deploy/balancers"
METHOD = "/bench.Model/Work"

Call = Callable[[bytes], Awaitable[bytes]]
# When a call was due, its milliseconds, and whether the larger host served it.
Sample = tuple[float, float, bool]


async def serve(gpu: host.Gpu, name: bytes, stack: contextlib.AsyncExitStack) -> int:
    async def work(seconds: bytes, _context: object) -> bytes:
        await gpu.compute(float(seconds))
        return name

    handlers: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {"Work": grpc.unary_unary_rpc_method_handler(work)}
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("bench.Model", handlers)])
    port: int = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    stack.push_async_callback(server.stop, None)
    return port


async def start(stack: contextlib.AsyncExitStack, *command: str | Path, env: dict[str, str]) -> None:
    process = await asyncio.create_subprocess_exec(*command, env=env)
    stack.push_async_callback(process.wait)
    stack.callback(process.kill)


async def start_a_host(gpus: list[host.Gpu], folder: Path, stack: contextlib.AsyncExitStack) -> int:
    folder.mkdir(exist_ok=True)
    port, env = free_port(), host.stand_in_nvml(folder)
    stack.callback(asyncio.create_task(host.publish_readings(gpus, folder)).cancel)
    ports = [await serve(gpu, str(len(gpus)).encode(), stack) for gpu in gpus]
    upstream = {"servers": [{"gpu": n, "url": f"127.0.0.1:{it}"} for n, it in enumerate(ports)], "ready": "tcp"}
    top = {"listen": port, "admin": {"listen": 0}, "log": {"level": "error"}, "load_reports": True}
    (folder / "config.json").write_text(json.dumps(top | {"upstreams": {"m": upstream}}))
    await start(stack, str(find("gpulb")), "run", "-c", folder / "config.json", env=env)
    await load.until_serving(port, path="/_gpulb/readyz")
    return port


async def start_envoy(ports: list[int], is_weighted: bool, folder: Path, stack: contextlib.AsyncExitStack) -> int:
    port, config = free_port(), (BALANCERS / "envoy.yaml").read_text()
    config = config.replace("port_value: 8080", f"port_value: {port}")
    for number, its_port in enumerate(ports, 1):
        config = config.replace(f"gpu{number}.example, port_value: 8000", f"127.0.0.1, port_value: {its_port}")
    if not is_weighted:
        config = config[: config.index("      load_balancing_policy:")] + config[config.index("      health_checks:") :]
    (folder / "envoy.yaml").write_text(config)
    flags = ["--concurrency", "1", "--log-level", "error", "--disable-hot-restart"]
    await start(stack, str(find("Envoy")), "-c", folder / "envoy.yaml", *flags, env={})
    await load.until_serving(port, path="/_gpulb/readyz")
    return port


@contextlib.asynccontextmanager
async def running(balancer: str, is_weighted: bool, folder: Path) -> AsyncIterator[tuple[Call, list[host.Gpu]]]:
    """Gives a way to call, and the larger host's GPUs."""
    async with contextlib.AsyncExitStack() as stack:
        hosts = [[host.Gpu(1.0, 1) for _ in range(size)] for size in SIZES]
        ports = [await start_a_host(gpus, folder / f"host-{len(gpus)}", stack) for gpus in hosts]
        config = json.loads((BALANCERS / "grpc-service-config.json").read_text())
        if balancer == "Envoy":
            ports, config = [await start_envoy(ports, is_weighted, folder, stack)], {}
        elif not is_weighted:
            config["loadBalancingConfig"] = [{"round_robin": {}}]
        target = "ipv4:" + ",".join(f"127.0.0.1:{port}" for port in ports)
        # By default the whole list would be the authority, which is not a valid one.
        options = [("grpc.service_config", json.dumps(config)), ("grpc.default_authority", "bench")]
        channel = grpc.aio.insecure_channel(target, options=options)
        call: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(METHOD)
        stack.push_async_callback(channel.close, None)
        yield call, hosts[-1]


async def offer(call: Call, capacity: float, seconds: float, seed: int) -> list[asyncio.Task[Sample]]:
    """Returns when the last call has been sent. A failure counts as infinitely slow."""

    async def timed(offset: float, work: float) -> Sample:
        try:
            size = int(await call(str(work).encode()))
        except grpc.RpcError:
            return offset, math.inf, False
        return offset, 1000 * (time.monotonic() - began - offset), size == max(SIZES)

    began, calls = time.monotonic(), []
    for offset, work in Scenario("", LOAD, (capacity,)).arrivals(seconds, seed):
        await asyncio.sleep(began + offset - time.monotonic())
        calls.append(asyncio.create_task(timed(offset, work)))
    return calls


def share(samples: list[Sample]) -> str:
    return f"{100 * sum(is_larger for _, _, is_larger in samples) / len(samples):.0f}%"


async def measure(balancer: str, is_weighted: bool, folder: Path, seconds: int, seed: int) -> list[str]:
    async with running(balancer, is_weighted, folder) as (call, larger):
        calls, later = await offer(call, sum(SIZES), WARM_UP_SECONDS + seconds, seed), []
        if is_weighted:
            # This tenant halves each GPU's speed. The load stays at the same share of what is left.
            for gpu in larger:
                gpu.count_busy_time()
                gpu.has_tenant, gpu.speed = True, TENANT_SLOWDOWN / 2
            later = await asyncio.gather(*await offer(call, sum(SIZES) - len(larger) / 2, TENANT_SECONDS, seed))
        samples = [sample for sample in await asyncio.gather(*calls) if sample[0] >= WARM_UP_SECONDS]
    ms = sorted(sample[1] for sample in samples)
    windows = [[it for it in later if it[0] // WINDOW_SECONDS == n] for n in range(TENANT_SECONDS // WINDOW_SECONDS)]
    return [share(samples), f"{ms[len(ms) * 95 // 100]:.0f}", ", ".join(share(it) for it in windows if it)]
