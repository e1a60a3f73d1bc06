"""Finds and starts the CUDA driver, and turns its status codes into errors."""

import ctypes
import functools
import os
from typing import Any

from kgauge.errors import DeviceError, KgaugeError, OutOfMemoryError, SetupError
from kgauge.runtime.bounded import once

_OUT_OF_MEMORY, _NOT_INITIALIZED = 2, 3
# After one of these, every later call in the context fails too.
_STICKY = {700, 702, 710, 714, 715, 716, 717, 718, 719}
_FORKED = (
    "CUDA cannot be used in a process that was forked after CUDA had started. "
    'Start child processes with multiprocessing\'s "spawn" method.'
)

_started_in: int | None = None


@functools.cache
def library() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        if str(error).startswith("libcuda.so.1: cannot open shared object file"):
            return None
        raise SetupError(f"The NVIDIA driver is installed but does not load: {error}. Reinstall it.") from error


def is_installed() -> bool:
    return library() is not None


@once
def api() -> Any:
    """`cuda.bindings.driver`, initialised."""
    global _started_in
    if not is_installed():
        raise SetupError(
            "The cuda platform needs an NVIDIA driver, and libcuda.so.1 was not found. "
            "Install the driver, or use the sim platform (--platform sim, or KGAUGE_PLATFORM=sim)."
        )
    from cuda.bindings import driver

    (status,) = driver.cuInit(0)
    if status:
        raise SetupError(
            f"The NVIDIA driver is installed but does not start ({status.name}). "
            + (_FORKED if status == _NOT_INITIALIZED else "Check nvidia-smi and CUDA_VISIBLE_DEVICES.")
            + " To work without a GPU, set KGAUGE_PLATFORM=sim."
        )
    _started_in = os.getpid()
    return driver


def refuse_forked_child() -> None:
    if _started_in not in (None, os.getpid()):
        raise SetupError(_FORKED)


def check(result: tuple[Any, ...], doing: str) -> Any:
    """Unwrap the `(status, *values)` that cuda-bindings returns."""
    if result[0]:
        raise error_for(int(result[0]), doing)
    return result[1] if len(result) == 2 else result[1:]


def error_for(status: int, doing: str) -> KgaugeError:
    if _started_in != os.getpid():
        return SetupError(_FORKED)
    code = api().CUresult(status)
    message = f"Cannot {doing}: {(api().cuGetErrorString(code)[1] or b'').decode()} ({code.name})."
    if status == _OUT_OF_MEMORY:
        return OutOfMemoryError(f"{message} Free some GPU memory.")
    if status in _STICKY:
        message += " A kernel has crashed, perhaps an earlier one. Restart the process, under compute-sanitizer."
    return DeviceError(message)


def device_count() -> int:
    return int(check(api().cuDeviceGetCount(), "count the GPUs"))


def devices_in_use() -> list[int]:
    """Those on which this process has a context."""
    state = api().cuDevicePrimaryCtxGetState
    return [device for device in range(device_count()) if check(state(device), "find the GPUs in use")[1]]


def current_device() -> int:
    """The device of this thread's context. Without one: a GPU that the process uses, and that of its rank first."""
    status, device = api().cuCtxGetDevice()
    if not status:
        return int(device)
    rank, in_use = os.environ.get("LOCAL_RANK", ""), devices_in_use()  # torchrun sets it
    own = int(rank) % device_count() if rank.isdecimal() else 0
    return own if own in in_use or not in_use else in_use[0]
