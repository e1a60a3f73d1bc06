"""Finds libcupti, and turns its status codes into errors."""

import ctypes
import functools
import itertools
from pathlib import Path

from kgauge.errors import CuptiError, SetupError
from kgauge.runtime.bounded import once
from kgauge.runtime.compile import native, toolkit
from kgauge.runtime.compile.cache import Artifact, cache_key, cached
from kgauge.runtime.cuda import driver

NEEDS_DRIVER = (
    "From release 13.2 on, CUPTI does not start without an NVIDIA driver. Install the driver, or in an environment "
    'of its own a release that needs none: pip install "nvidia-cuda-cupti==13.0.*".'
)
_NEEDS_DRIVER_FROM = 130200
_DRIVER_DOMAIN = 1
_CURES = {
    15: "CUPTI could not start. Check nvidia-smi, and that the driver is at least as new as the CUDA libraries.",
    35: "This user may not profile. Run as root, or load the nvidia module with NVreg_RestrictProfilingToAdminUsers=0.",
    39: "Another tool holds CUPTI, such as Nsight or torch.profiler. Stop it, or run kgauge in a process of its own.",
    41: "CUPTI does not work under confidential compute. Use the GPU in its developer-tools mode.",
}


@functools.cache
def _opened() -> ctypes.CDLL:
    return toolkit.load_library("cupti")


def _own_headers() -> Path | None:
    """Those that came with the loaded copy."""
    link = toolkit.folder_of(_opened()) / f"libcupti.so.{toolkit.cuda_major().number}"
    beside = (file.parent.parent / "include" for file in (link, link.resolve()))
    return next((folder for folder in beside if (folder / "cupti_version.h").is_file()), None)


def _version_in_headers() -> int | None:
    folder = _own_headers()
    return toolkit.defined_number(folder / "cupti_version.h", "CUPTI_API_VERSION") if folder else None


@functools.cache
def lacks_driver() -> bool:
    """Whether no function may be called. Without a driver, every one crashes in CUPTI 13.2, and fails in later ones."""
    if driver.is_installed() or toolkit.cuda_major().number < 13:
        return False
    return (_version_in_headers() or _NEEDS_DRIVER_FROM) >= _NEEDS_DRIVER_FROM


def load() -> ctypes.CDLL:
    """libcupti. Loading it needs no GPU."""
    if lacks_driver():
        raise SetupError(NEEDS_DRIVER)
    return _opened()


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
    if lacks_driver() and (declared := _version_in_headers()):
        return declared
    number = ctypes.c_uint32()
    check(load().cuptiGetVersion(ctypes.byref(number)), "read CUPTI's version")
    return number.value


@functools.cache
def include_dirs() -> tuple[str, ...]:
    """What C code needs to include <cupti.h>. The headers beside the loaded copy come first."""
    own = str(_own_headers() or toolkit.required_header_dir("cupti"))
    if missing := toolkit.missing_headers(("cudart", "nvcc")):
        raise SetupError(missing)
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
    load()
    compiler, text = native.host_compiler("c", needed_for), source.read_text()
    flags = ["-O2", "-pthread", "-w", *(f"-I{path}" for path in include_dirs())]
    key = cache_key(native.compiler_version(compiler), text, flags, version())  # an upgrade keeps the headers' path
    built = cached(key, lambda: Artifact(native.build_library(compiler, "c", text, flags), {}))
    return native.load_library(built.code)
