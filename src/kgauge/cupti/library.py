"""Finds libcupti, and turns its status codes into errors."""

import ctypes
import functools
import itertools
import re
from pathlib import Path

from kgauge.errors import CuptiError, SetupError
from kgauge.runtime.bounded import once
from kgauge.runtime.compile import native, toolkit
from kgauge.runtime.compile.cache import Artifact, cache_key, cached

_DRIVER_DOMAIN = 1
_CURES = {
    15: "CUPTI could not start. Check nvidia-smi, and that the driver is at least as new as the CUDA libraries.",
    35: "This user may not profile. Run as root, or load the nvidia module with NVreg_RestrictProfilingToAdminUsers=0.",
    39: "Another tool holds CUPTI, such as Nsight or torch.profiler. Stop it, or run kgauge in a process of its own.",
    41: "CUPTI does not work under confidential compute. Use the GPU in its developer-tools mode.",
}


@functools.cache
def _path() -> str:
    from cuda.pathfinder import load_nvidia_dynamic_lib

    try:
        # Two copies in one process fight over the driver, so this takes the one that torch or JAX has loaded.
        return str(load_nvidia_dynamic_lib("cupti").abs_path)
    except (RuntimeError, OSError) as error:
        raise SetupError(f"CUPTI was not found. {toolkit.INSTALL_HINT}") from error


@functools.cache
def load() -> ctypes.CDLL:
    """libcupti. Loading it needs no GPU."""
    return ctypes.CDLL(_path())


def status_name(status: int) -> str:
    text = ctypes.c_char_p()
    load().cuptiGetResultString(status, ctypes.byref(text))
    return (text.value or b"an unknown error").decode()


def check(status: int, doing: str) -> None:
    if status:
        raise CuptiError(f"Cannot {doing}: {status_name(status)} ({status}). {_CURES.get(status, '')}".rstrip())


@functools.cache
def version() -> int:
    """CUPTI_API_VERSION of the loaded copy: 24 is CUDA 12.6, 27 is 12.9, and 130001 is 13.0 update 1."""
    number = ctypes.c_uint32()
    status = load().cuptiGetVersion(ctypes.byref(number))
    if status:  # CUPTI 13.5 answers nothing without a driver
        header = Path(_path()).parent.parent / "include" / "cupti_version.h"
        if header.is_file() and (found := re.search(r"#define CUPTI_API_VERSION (\d+)", header.read_text())):
            return int(found[1])
    check(status, "read CUPTI's version")
    return number.value


@functools.cache
def include_dirs() -> tuple[str, ...]:
    """What C code needs to include <cupti.h>. The headers beside the loaded copy come first."""
    beside = Path(_path()).parent.parent / "include"
    own = str(beside) if (beside / "cupti_activity.h").is_file() else toolkit.header_dir("cupti")
    if own is None:
        raise SetupError(f"CUPTI's headers were not found. {toolkit.INSTALL_HINT}")
    return tuple(dict.fromkeys((own, *toolkit.header_dirs())))


def enable_hooks(subscriber: ctypes.c_void_p, callbacks: ctypes.CDLL) -> None:
    """Subscribe to the driver calls that a C file's `kg_hook(0)`, `kg_hook(1)` and so on name, up to a 0."""
    for hook in itertools.takewhile(bool, map(callbacks.kg_hook, itertools.count())):
        check(load().cuptiEnableCallback(1, subscriber, _DRIVER_DOMAIN, hook), "watch launches")


@once
def load_callbacks(source: Path, needed_for: str) -> ctypes.CDLL:
    """A C file that includes CUPTI's headers, built through the compile cache and loaded.

    Once, since each load is a private copy with state of its own.
    """
    compiler, text = native.host_compiler("c", needed_for), source.read_text()
    flags = ["-O2", "-pthread", "-w", *(f"-I{path}" for path in include_dirs())]
    key = cache_key(native.compiler_version(compiler), text, flags, version())  # an upgrade keeps the headers' path
    built = cached(key, lambda: Artifact(native.build_library(compiler, "c", text, flags), {}))
    return native.load_library(built.code)
