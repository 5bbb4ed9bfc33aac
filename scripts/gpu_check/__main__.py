"""Runs the steps against one gpulb, and prints a table. scripts/check-gpu starts this."""

import argparse
import contextlib
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from instance import Failed, Instance, Skipped
from steps import STEPS

DESCRIPTION = """Checks gpulb's claims on this host's GPUs, and loads one of them fully for about a minute.
CUDA_VISIBLE_DEVICES chooses the GPUs, GPULB the binary, and PYTHON the Python that has PyTorch."""
STAND_INS = Path(__file__).resolve().parents[2] / "tests/stand_ins"
SIMULATED_GPUS = 2
# Leaves time to stop the workers within 8 minutes.
LONGEST_RUN = 450


class OutOfTime(BaseException):
    pass


def simulate(folder: Path) -> None:
    subprocess.run([STAND_INS / "build", folder], check=True)
    (folder / "count").write_text(str(SIMULATED_GPUS))
    (folder / "total").write_text(str(80 << 30))
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    os.environ.update(LD_LIBRARY_PATH=str(folder), FAKE_GPUS=str(folder), PYTHONPATH=str(STAND_INS))


def give_up(*_: object) -> None:
    raise OutOfTime


def run_steps(gpulb: Instance) -> list[tuple[str, str, str]]:
    rows, reason_to_stop = [], ""
    for claim, step in STEPS:
        print(f"checking: {claim}", file=sys.stderr)
        try:
            if reason_to_stop:
                raise Skipped(reason_to_stop)
            rows.append((claim, "pass", step(gpulb)))
        except Skipped as reason:
            rows.append((claim, "skip", str(reason)))
        except Exception as cause:
            # The table matters most on a host where something unforeseen happens.
            rows.append((claim, "FAIL", str(cause) if isinstance(cause, Failed) else repr(cause)))
            reason_to_stop = "" if gpulb.has_served else "no worker runs"
        except OutOfTime:
            reason_to_stop = "out of time"
            rows.append((claim, "FAIL", reason_to_stop))
    return rows


def main() -> int:
    parser = argparse.ArgumentParser("scripts/check-gpu", description=DESCRIPTION)
    parser.add_argument("--install", action="store_true", help="alone: build gpulb and install PyTorch, then exit")
    parser.add_argument("--simulate", action="store_true", help="use stand-ins for NVML, CUDA and PyTorch")
    arguments, binary = parser.parse_args(), shutil.which(os.environ["GPULB"])
    if arguments.install:
        parser.error("--install takes no other flag")
    if binary is None:
        parser.error(f"there is no {os.environ['GPULB']}; run scripts/check-gpu --install")
    if not arguments.simulate and importlib.util.find_spec("torch") is None:
        parser.error(f"{sys.executable} has no PyTorch; run scripts/check-gpu --install, or set PYTHON")

    began = time.monotonic()
    signal.signal(signal.SIGALRM, give_up)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    signal.alarm(LONGEST_RUN)
    with tempfile.TemporaryDirectory() as folder:
        if arguments.simulate:
            simulate(Path(folder))
        with contextlib.closing(Instance(Path(binary).resolve(), Path(folder), arguments.simulate)) as gpulb:
            rows = run_steps(gpulb)
            signal.alarm(0)
        has_failed = any(result == "FAIL" for _, result, _ in rows)
        if has_failed:
            print("\nThe end of gpulb's log:", *gpulb.log().splitlines()[-40:], sep="\n", file=sys.stderr)

    kind = "SIMULATED GPUs, which prove nothing about real ones: " if arguments.simulate else ""
    print(f"\n{kind}{'; '.join([*gpulb.setting, f'{time.monotonic() - began:.0f} s'])}\n")
    print("| Claim | Result | Seen |\n|---|---|---|")
    for claim, result, seen in rows:
        print(f"| {claim} | {result}{' (simulated)' if arguments.simulate else ''} | {' '.join(seen.split())} |")
    return int(has_failed)


try:
    sys.exit(main())
except KeyboardInterrupt:
    sys.exit(130)
