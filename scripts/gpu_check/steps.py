"""One function for each claim. Each gives what it saw, or raises Failed or Skipped."""

import collections
import contextlib
import json
import os
import re
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from instance import PATIENCE, START_PATIENCE, Failed, Instance, Skipped, require, until

# In percent.
IDLE, BUSY, MOST_FALSE_FOREIGN = 10, 60, 15
LOAD_SECONDS = 8
HELD_BYTES = 1 << 30
MIB = 1 << 20
# The CUDA context, and the workspace of the libraries.
MOST_BESIDE_A_TENSOR = 2 << 30


def doctor(gpulb: Instance) -> str:
    print(gpulb.command("doctor").stdout, file=sys.stderr)
    checks = json.loads(gpulb.command("doctor", "--json").stdout)["checks"]
    gpulb.setting += [check["message"] for check in checks if check["check"] in ("gpulb", "driver")]
    failures = [check["message"] for check in checks if check["status"] == "fail"]
    warnings = sorted({check["check"] for check in checks if check["status"] == "warn"})
    # The other steps can still pass on the GPUs that work.
    gpulb.start()
    require(not failures, "; ".join(failures))
    return f"warnings: {', '.join(warnings) or 'none'}"


def pins(gpulb: Instance) -> str:
    gpus = gpulb.gpus()
    require(gpus, "every GPU is out")
    for gpu in gpus:
        seen, _ = gpulb.ask("/identity", gpu=gpu["id"])
        # PyTorch may give a MIG slice the UUID of its card.
        uuids = {seen["uuid"]} if ":" in gpu["id"] else {seen["uuid"], seen["torch_uuid"]}
        require(uuids == {gpu["uuid"][4:]} and seen["count"] == 1, f"GPU {gpu['id']} is {gpu['uuid']}, not {seen}")
    names = collections.Counter(gpu["name"] for gpu in gpus)
    gpulb.setting = [
        *(f"{count} × {name}" for name, count in names.items()),
        *gpulb.setting,
        f"PyTorch {seen['torch']}",
    ]
    return f"{len(gpus)} of {len(gpus)} workers"


def idle_gpu(gpulb: Instance) -> Any:
    for _ in range(PATIENCE):
        readable = [gpu for gpu in gpulb.gpus() if gpu["utilization"] is not None]
        if not readable:
            raise Skipped("NVML gives no utilization here, as for MIG slices")
        for gpu in readable:
            if max(gpu["utilization"], gpu["foreign_utilization"]) <= IDLE:
                return gpu
        time.sleep(1)
    raise Failed("no GPU is idle")


def readings_under_load(gpulb: Instance, gpu: str, name: str, pause: float) -> list[int]:
    """While requests of 0.2 s follow each other, `pause` apart. The first 2 s are left out."""
    end = time.monotonic() + LOAD_SECONDS

    def load() -> None:
        while time.monotonic() < end:
            gpulb.ask("/work", {"seconds": 0.2}, gpu)
            time.sleep(pause)

    with ThreadPoolExecutor(1) as pool:
        loading, readings = pool.submit(load), []
        time.sleep(2)
        while not loading.done():
            readings.append(gpulb.reading(gpu, name))
            time.sleep(0.05)
        loading.result()
    return readings


def utilization(gpulb: Instance) -> str:
    gpu = idle_gpu(gpulb)
    loaded = statistics.mean(readings_under_load(gpulb, gpu["id"], "utilization", pause=0))
    require(loaded >= BUSY, f"only {loaded:.0f}% under load")
    seconds = until("utilization falls", lambda: gpulb.reading(gpu["id"], "utilization") <= IDLE)
    return f"{gpu['utilization']}% idle, {loaded:.0f}% under load, idle again after {seconds:.1f} s"


def own_load(gpulb: Instance) -> str:
    gpu = idle_gpu(gpulb)["id"]
    full, half = (statistics.mean(readings_under_load(gpulb, gpu, "foreign_utilization", pause)) for pause in (0, 0.2))
    seen = f"mean foreign load {full:.0f}% at full load, {half:.0f}% at half load"
    require(max(full, half) <= MOST_FALSE_FOREIGN, seen)
    return seen


def foreign_job(gpulb: Instance) -> str:
    gpu, requests = idle_gpu(gpulb), 40
    with gpulb.outsider("compute", gpu["uuid"]):
        noticed = until("the job is seen", lambda: gpulb.reading(gpu["id"], "foreign_utilization") >= BUSY)
        chosen = [gpulb.ask("/work", {"seconds": 0.02})[1]["x-gpu-device"] for _ in range(requests)]
    forgotten = until("the job is forgotten", lambda: gpulb.reading(gpu["id"], "foreign_utilization") <= IDLE)
    seen = f"seen after {noticed:.1f} s, gone {forgotten:.1f} s after its end"
    if not any(other["id"] != gpu["id"] and other["foreign_utilization"] == 0 for other in gpulb.gpus()):
        return f"{seen}; no other idle GPU to prefer"
    seen += f"; its GPU got {chosen.count(gpu['id'])} of {requests} requests"
    require(chosen.count(gpu["id"]) <= requests / 4, seen)
    return seen


def shared_memory(gpulb: Instance) -> str:
    cards = [gpu for gpu in gpulb.gpus() if ":" not in gpu["id"]]
    if not cards:
        raise Skipped("a registration cannot name a MIG slice by its device_id")
    tried = {gpu["id"]: gpu for gpu in (cards[0], cards[-1])}
    for number, gpu in tried.items():
        with gpulb.outsider("share", gpu["uuid"]) as shared:
            name, size = f"region{number}", len(shared["content"])
            region = {"raw_handle": {"b64": shared["handle"]}, "device_id": int(number), "byte_size": size}
            gpulb.ask(f"/v2/cudasharedmemory/region/{name}/register", region)
            place = {"shared_memory_region": name, "shared_memory_byte_size": size}
            tensor = {"name": "in", "datatype": "UINT8", "shape": [size], "parameters": place}
            read, headers = gpulb.ask("/v2/models/check/infer", {"inputs": [tensor]})
            route = headers["x-gpu-device"], headers["x-gpu-reason"]
            require(route == (number, "region"), f"a region on GPU {number} was read at {route}")
            require(read == {"content": shared["content"], "uuid": gpu["uuid"][4:]}, f"GPU {number} read {read}")
            gpulb.ask(f"/v2/cudasharedmemory/region/{name}/unregister", {})
    return f"the client's bytes were read on GPU {' and '.join(tried)}, with no affinity header"


def memory_after_kill(gpulb: Instance) -> str:
    gpu = gpulb.gpus()[0]["id"]

    def used() -> int:
        return gpulb.reading(gpu, "memory_used_bytes")

    # Memory is read once a second, and the last step's client has just freed its own.
    time.sleep(3)
    before, pid = used(), gpulb.worker(gpu)["pid"]
    gpulb.ask("/hold", {"bytes": HELD_BYTES}, gpu)
    until("the worker's memory shows", lambda: used() >= before + HELD_BYTES * 0.9)
    held = used()
    os.kill(pid, signal.SIGKILL)
    freed = until("the memory is back", lambda: used() <= before + HELD_BYTES * 0.1)

    def is_replaced() -> bool:
        worker = gpulb.worker(gpu)
        return bool(worker["state"] == "ready" and worker["pid"] != pid)

    replaced = freed + until("a new worker is ready", is_replaced, START_PATIENCE)
    return f"{(held - before) // MIB} MiB back after {freed:.1f} s; a new worker ready after {replaced:.1f} s"


def open_cards(gpulb: Instance) -> set[str]:
    """The device files that gpulb and its helpers have open. Workers are not its children, but its keepers'."""
    pid = gpulb.process.pid if gpulb.process else 0
    children = subprocess.run(["pgrep", "--parent", str(pid)], capture_output=True, text=True).stdout.split()
    pattern, files = r".*/\d+\.open" if gpulb.is_simulated else r"/dev/nvidia\d+", set()
    for link in (link for pid in [pid, *children] for link in Path(f"/proc/{pid}/fd").glob("*")):
        with contextlib.suppress(FileNotFoundError):
            files.add(os.readlink(link))
    return {file for file in files if re.fullmatch(pattern, file)}


def release(gpulb: Instance) -> str:
    card, before = gpulb.gpus()[0]["id"].split(":")[0], open_cards(gpulb)
    if not before:
        raise Skipped("NVML keeps no /dev/nvidiaN open here")
    drained = gpulb.command("drain", card)
    released = before - open_cards(gpulb)
    undrained = gpulb.command("undrain", card)
    require(drained.returncode == undrained.returncode == 0, drained.stderr + undrained.stderr)
    require(
        len(released) == 1, f"of {len(before)} cards, gpulb closed {len(released)}; a reset needs `gpulb drain all`"
    )
    return f"gpulb closed 1 of {len(before)} cards; it served again after `undrain`"


def pool(gpulb: Instance) -> str:
    """Two models that each take over half of a GPU, and a small one. None has a `gpu_memory`."""
    gpu = gpulb.gpus()[0]["id"]
    free = gpulb.reading(gpu, "memory_free_bytes")
    sizes = {"one": free * 55 // 100, "two": free * 56 // 100, "small": free // 20}
    pooled = {"gpus": f"gpu:{gpu}", "workers": "0-1", "stop_timeout": "5s"}
    gpulb.replace_upstreams(
        {
            name: pooled
            | {"command": ["${CHECK_PYTHON}", "${CHECK_WORKER}", str(size)], "match": {"path_prefix": f"/{name}"}}
            for name, size in sizes.items()
        }
    )

    def running() -> dict[str, int]:
        return {worker["upstream"]: worker["gpu_memory"] or 0 for worker in gpulb.workers()}

    def measure(name: str) -> int:
        """Gives what the worker holds besides its tensor."""
        gpulb.ask(f"/{name}")
        until(f"{name} is measured", lambda: running().get(name, 0) >= sizes[name])
        return running()[name] - sizes[name]

    extra = max(measure(name) for name in ("small", "one", "two"))
    require(extra <= MOST_BESIDE_A_TENSOR, f"a worker was measured {extra // MIB} MiB above its tensor")
    began = time.monotonic()
    gpulb.ask("/one")
    swap = time.monotonic() - began
    gpulb.ask("/small")
    require(running().keys() == {"one", "small"}, f"one and small should run, not {', '.join(running())}")
    require("stops because it exited" not in gpulb.log(), "a start failed")
    return (
        f"measured within {extra // MIB} MiB of their tensors; a swap took {swap:.1f} s; the small one shares the GPU"
    )


STEPS: list[tuple[str, Callable[[Instance], str]]] = [
    ("`gpulb doctor` passes, and the workers start", doctor),
    ("Each worker is on its own UUID", pins),
    ("Utilization follows our load", utilization),
    ("Our own load is not taken for a foreign job", own_load),
    ("A foreign job is seen", foreign_job),
    ("A CUDA IPC region opens in the right worker", shared_memory),
    ("Memory is back after a kill", memory_after_kill),
    ("A drained card is released", release),
    ("The pool measures and evicts workers", pool),
]
