"""Work on the one GPU that this process sees: through PyTorch, and through the driver where PyTorch has no call."""

import ctypes
import functools
import time
import uuid
from typing import Any

import torch  # type: ignore[import-not-found]

LAZY_PEER_ACCESS = 1
cuda = ctypes.CDLL("libcuda.so.1")


class IpcHandle(ctypes.Structure):
    _fields_ = [("bytes", ctypes.c_ubyte * 64)]


def call(name: str, *arguments: object) -> None:
    if code := getattr(cuda, name)(*arguments):
        raise RuntimeError(f"{name} gave CUDA error {code}")


def enter(ordinal: int) -> ctypes.c_int:
    """Makes the device's context, which PyTorch shares, current in this thread."""
    device, context = ctypes.c_int(), ctypes.c_void_p()
    call("cuInit", 0)
    call("cuDeviceGet", ctypes.byref(device), ordinal)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    call("cuCtxSetCurrent", context)
    return device


def identity() -> dict[str, object]:
    digits = (ctypes.c_ubyte * 16)()
    call("cuDeviceGetUuid_v2", digits, enter(0))
    return {
        "uuid": str(uuid.UUID(bytes=bytes(digits))),
        "torch_uuid": str(torch.cuda.get_device_properties(0).uuid).removeprefix("GPU-"),
        "count": torch.cuda.device_count(),
        "torch": torch.__version__,
    }


@functools.cache
def matrix() -> Any:
    return torch.ones(4096, 4096, device="cuda")


def compute(seconds: float) -> None:
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        torch.mm(matrix(), matrix())
        torch.cuda.synchronize()


def allocate(size: int) -> object:
    return torch.ones(size, dtype=torch.uint8, device="cuda")


def share(content: bytes) -> bytes:
    """Puts the bytes on the GPU, and gives their IPC handle."""
    address, handle, size = ctypes.c_uint64(), IpcHandle(), ctypes.c_size_t(len(content))
    enter(0)
    call("cuMemAlloc_v2", ctypes.byref(address), size)
    call("cuMemcpyHtoD_v2", address, content, size)
    call("cuCtxSynchronize")
    call("cuIpcGetMemHandle", ctypes.byref(handle), address)
    return bytes(handle)


def open_shared(handle: bytes, ordinal: int) -> ctypes.c_uint64:
    address = ctypes.c_uint64()
    enter(ordinal)
    call("cuIpcOpenMemHandle_v2", ctypes.byref(address), IpcHandle.from_buffer_copy(handle), LAZY_PEER_ACCESS)
    return address


def read_shared(address: ctypes.c_uint64, size: int) -> bytes:
    content = ctypes.create_string_buffer(size)
    enter(0)
    call("cuMemcpyDtoH_v2", content, address, ctypes.c_size_t(size))
    return content.raw


def close_shared(address: ctypes.c_uint64) -> None:
    enter(0)
    call("cuIpcCloseMemHandle", address)
