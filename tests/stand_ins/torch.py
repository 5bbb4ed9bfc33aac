"""A stand-in for the few calls of PyTorch that scripts/check-gpu makes. Its work shows in the stand-in NVML."""

import ctypes
import math
import os
import threading
import time
import uuid
from pathlib import Path
from types import SimpleNamespace

__version__, uint8 = "stand-in", 1
KERNEL_SECONDS, SAMPLE_SECONDS = 0.005, 1 / 6

driver = ctypes.CDLL("libcuda.so.1")
if error := driver.cuInit(0):
    raise RuntimeError(f"CUDA error {error}")
allocated, worked = 0, 0.0


def publish(fact, value):
    folder, draft = Path(os.environ["FAKE_GPUS"]), f"draft-{threading.get_native_id()}"
    (folder / draft).write_text(str(value))
    (folder / draft).replace(folder / f"{driver.stand_in_card()}.{fact}")


def sample():
    """Silent while this process is idle, since another may be using the GPU."""
    busy = 0
    while threading.main_thread().is_alive():
        began, before = time.monotonic(), worked
        time.sleep(SAMPLE_SECONDS)
        if busy or worked > before:
            busy = min(100, round(100 * (worked - before) / (time.monotonic() - began)))
            publish("busy", busy)
    publish("busy", 0)


def ones(*shape, device, dtype=4):
    global allocated
    allocated += math.prod(shape) * dtype
    publish(f"pid.{os.getpid()}", allocated)


def mm(_left, _right):
    global worked
    began = time.monotonic()
    time.sleep(KERNEL_SECONDS)
    worked += time.monotonic() - began


def device_count():
    count = ctypes.c_int()
    driver.cuDeviceGetCount(ctypes.byref(count))
    return count.value


def get_device_properties(ordinal):
    digits = (ctypes.c_ubyte * 16)()
    driver.cuDeviceGetUuid_v2(digits, ordinal)
    return SimpleNamespace(uuid=uuid.UUID(bytes=bytes(digits)))


cuda = SimpleNamespace(device_count=device_count, get_device_properties=get_device_properties, synchronize=lambda: None)
threading.Thread(target=sample).start()
