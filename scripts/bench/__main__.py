"""Measures latency through gpulb, nginx and HAProxy in front of eight simulated GPUs, on loopback.

Needs Python 3.11, a C compiler and `cargo build --release`. A proxy that is not installed is left out.
"""

import argparse
import asyncio
import statistics
import sys
import tempfile
from pathlib import Path

import chart
import host
import load
from proxies import PROXIES, WEIGHTED, Setup, find, free_port
from scenarios import SCENARIOS, Scenario


async def measure(name: str, program: str, scenario: Scenario, folder: Path, seconds: int, seed: int) -> chart.Result:
    port, env = free_port(), host.stand_in_nvml(folder)
    async with host.running(scenario, folder, seed) as workers:
        arguments = PROXIES[name](Setup(folder, port, workers, scenario.slots, scenario.speeds))
        proxy = await asyncio.create_subprocess_exec(program, *arguments, env=env)
        try:
            await load.until_serving(port)
            ms = sorted(await load.latencies(port, scenario.arrivals(load.WARM_UP_SECONDS + seconds, seed)))
        finally:
            if proxy.returncode is None:
                proxy.terminate()
            await proxy.wait()
    return chart.Result(statistics.fmean(ms), ms[len(ms) * 95 // 100])


def read_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python3 scripts/bench", description=__doc__)
    parser.add_argument("scenario", nargs="*", help=f"any of {', '.join(SCENARIOS)} (default: all)")
    parser.add_argument("--seconds", type=int, default=20, help="measured per proxy and scenario (default: 20)")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--chart", type=Path, metavar="FILE.svg", help="also draw the results")
    args = parser.parse_args()
    if unknown := [name for name in args.scenario if name not in SCENARIOS]:
        parser.error(f"no scenario {unknown[0]}; there are: {', '.join(SCENARIOS)}")
    if not 1 <= args.seconds <= 600:
        parser.error("--seconds must be from 1 to 600")
    if not find("gpulb"):
        parser.error("no gpulb binary; run `cargo build --release`, or set GPULB to one")
    return args


def main() -> None:
    args = read_arguments()
    programs = {name: program for name in PROXIES if (program := find(name))}
    for name in PROXIES.keys() - programs.keys():
        print(f"{name} is not installed, so it is left out", file=sys.stderr)
    print("| Mean / p95 in ms, on simulated GPUs | " + " | ".join(programs) + " |")
    print("|---" * (len(programs) + 1) + "|")

    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for key in args.scenario or SCENARIOS:
            scenario = SCENARIOS[key]
            row = results[scenario.title] = {
                name: asyncio.run(measure(name, program, scenario, folder, args.seconds, args.seed))
                for name, program in programs.items()
                if name != WEIGHTED or len(set(scenario.speeds)) > 1
            }
            cells = " | ".join(
                f"{row[name].mean:.0f} / {row[name].p95:.0f}" if name in row else "" for name in programs
            )
            print(f"| `{key}`: {scenario.title} | {cells} |", flush=True)
    if args.chart:
        args.chart.write_text(chart.draw(results))


main()
