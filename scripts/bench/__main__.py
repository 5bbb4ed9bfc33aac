"""Measures latency through gpulb, nginx and HAProxy in front of simulated GPUs, on loopback.

Needs Python 3.11, a C compiler and `cargo build --release`. A proxy that is not installed is left out.
"""

import argparse
import asyncio
import contextlib
import importlib.util
import statistics
import sys
import tempfile
from collections.abc import AsyncIterator, Collection
from pathlib import Path

import chart
import host
import load
import pool
import sharing
import upgrade
from proxies import PROXIES, WEIGHTED, Setup, find, free_port
from scenarios import SCENARIOS, Scenario
from sharing import CONTESTS

NAMES = [*SCENARIOS, *CONTESTS, pool.NAME, upgrade.NAME, "hosts"]


@contextlib.asynccontextmanager
async def serving(
    name: str, program: str, scenario: Scenario, folder: Path, seed: int, keys: list[object]
) -> AsyncIterator[int]:
    port, env = free_port(), host.stand_in_nvml(folder)
    async with host.running(scenario, folder, seed) as workers:
        arguments = PROXIES[name](Setup(folder, port, workers, scenario.slots, scenario.speeds, keys))
        proxy = await asyncio.create_subprocess_exec(program, *arguments, env=env)
        try:
            yield port
        finally:
            if proxy.returncode is None:
                proxy.terminate()
            await proxy.wait()


async def measure(name: str, program: str, scenario: Scenario, folder: Path, seconds: int, seed: int) -> chart.Result:
    async with serving(name, program, scenario, folder, seed, []) as port:
        await load.until_serving(port)
        ms = sorted(await load.latencies(port, scenario.arrivals(load.WARM_UP_SECONDS + seconds, seed)))
    return chart.Result(statistics.fmean(ms), ms[len(ms) * 95 // 100])


async def compete(name: str, program: str, contest: sharing.Contest, folder: Path, seconds: int, seed: int) -> str:
    async with serving(name, program, sharing.HOST, folder, seed, contest.keys) as port:
        await load.until_serving(port, contest.light_header)
        return await sharing.measure(port, contest, seconds, seed)


def read_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python3 scripts/bench", description=__doc__)
    parser.add_argument("scenario", nargs="*", help=f"any of {', '.join(NAMES)} (default: all)")
    parser.add_argument("--seconds", type=int, default=20, help="measured per proxy and scenario (default: 20)")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--chart", type=Path, metavar="FILE.svg", help="also draw the results")
    args = parser.parse_args()
    if unknown := [name for name in args.scenario if name not in NAMES]:
        parser.error(f"no scenario {unknown[0]}; there are: {', '.join(NAMES)}")
    if not 1 <= args.seconds <= 600:
        parser.error("--seconds must be from 1 to 600")
    if not find("gpulb"):
        parser.error("no gpulb binary; run `cargo build --release`, or set GPULB to one")
    return args


def print_heading(what: str, names: Collection[str]) -> None:
    print(f"\n| {what}, on simulated GPUs | " + " | ".join(names) + " |\n" + "|---" * (len(names) + 1) + "|")


def compare_latency(keys: list[str], programs: dict[str, str], folder: Path, args: argparse.Namespace) -> None:
    print_heading("Mean / p95 in ms", programs)
    results = {}
    for key in keys:
        scenario = SCENARIOS[key]
        row = results[scenario.title] = {
            name: asyncio.run(measure(name, program, scenario, folder, args.seconds, args.seed))
            for name, program in programs.items()
            if name != WEIGHTED or len(set(scenario.speeds)) > 1
        }
        cells = " | ".join(f"{row[name].mean:.0f} / {row[name].p95:.0f}" if name in row else "" for name in programs)
        print(f"| `{key}`: {scenario.title} | {cells} |", flush=True)
    if args.chart:
        args.chart.write_text(chart.draw(results))


def compare_sharing(keys: list[str], programs: dict[str, str], folder: Path, args: argparse.Namespace) -> None:
    """nginx has no queue, so it is left out."""
    programs = {name: program for name, program in programs.items() if name in ("HAProxy", "gpulb")}
    print_heading("The light client's median, and its ratio to an idle host / the flood's throughput", programs)
    for key in keys:
        contest = CONTESTS[key]
        runs = (compete(name, program, contest, folder, args.seconds, args.seed) for name, program in programs.items())
        print(f"| `{key}`: {contest.title} | {' | '.join(map(asyncio.run, runs))} |", flush=True)


def compare_splits(_keys: list[str], programs: dict[str, str], folder: Path, args: argparse.Namespace) -> None:
    print_heading("Mean / p95 in ms", pool.SPLITS)
    runs = (pool.measure(programs["gpulb"], is_pooled, folder, args.seconds, args.seed) for is_pooled in (False, True))
    print(f"| `{pool.NAME}`: {pool.TITLE} | {' | '.join(map(asyncio.run, runs))} |", flush=True)


def time_upgrades(_keys: list[str], programs: dict[str, str], folder: Path, _args: argparse.Namespace) -> None:
    print_heading("The slowest request in ms", upgrade.COLUMNS)
    print(f"| `{upgrade.NAME}`: {upgrade.TITLE} | {asyncio.run(upgrade.measure(programs['gpulb'], folder))} |")


def compare_balancers(_keys: list[str], _programs: dict[str, str], folder: Path, args: argparse.Namespace) -> None:
    if not importlib.util.find_spec("grpc"):
        sys.exit("`hosts` needs gRPC; run `pip install grpcio`")
    import hosts  # noqa: PLC0415 - The other scenarios need no package.

    if not find("Envoy"):
        print("Envoy is not installed, so it is left out", file=sys.stderr)
    print_heading("`hosts`: 2 and 6 GPUs", ["The larger one's share", "p95 in ms", "With a tenant, in each 5 s"])
    for balancer in ["grpcio", "Envoy"] if find("Envoy") else ["grpcio"]:
        for policy, is_weighted in [("round robin", False), ("weighted by load reports", True)]:
            cells = asyncio.run(hosts.measure(balancer, is_weighted, folder, args.seconds, args.seed))
            print(f"| {balancer}, {policy} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    args = read_arguments()
    programs = {name: program for name in PROXIES if (program := find(name))}
    for name in PROXIES.keys() - programs.keys():
        print(f"{name} is not installed, so it is left out", file=sys.stderr)
    with tempfile.TemporaryDirectory() as folder:
        groups = [([*SCENARIOS], compare_latency), ([*CONTESTS], compare_sharing), ([pool.NAME], compare_splits)]
        for known, compare in [*groups, ([upgrade.NAME], time_upgrades), (["hosts"], compare_balancers)]:
            if keys := [key for key in args.scenario or NAMES if key in known]:
                compare(keys, programs, Path(folder), args)


main()
