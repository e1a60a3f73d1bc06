"""Where CUDA's libraries and headers are: in NVIDIA's wheels, else in an installed toolkit.

Several major versions may be installed side by side. A process takes all from one, which `cuda_major` chooses.
"""

import contextlib
import ctypes
import functools
import importlib.util
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from kgauge.errors import SetupError

# By major version, each component's folder in the `nvidia` package.
_WHEELS = {
    12: {
        "cudart": "cuda_runtime",
        "cccl": "cuda_cccl",
        "nvcc": "cuda_nvcc",
        "cupti": "cuda_cupti",
        "nvrtc": "cuda_nvrtc",
    },
    13: dict.fromkeys(("cudart", "cccl", "nvcc", "cupti", "nvrtc"), "cu13"),
}
_HEADERS = {"cudart": "cuda_runtime.h", "cccl": "cuda/std/version", "nvcc": "crt/host_defines.h", "cupti": "cupti.h"}
_RTLD_DI_ORIGIN, _PATH_MAX = 6, 4096


class CudaMajor(NamedTuple):
    number: int
    reason: str


@functools.cache
def cuda_major() -> CudaMajor:
    """Two copies of CUPTI in a process fight over the driver. So torch decides, even if it is not imported yet."""
    if (built_for := _torch_cuda()) and built_for[0] in _WHEELS:
        return CudaMajor(built_for[0], "torch is built for CUDA {}.{}".format(*built_for))
    for number in _WHEELS:
        with contextlib.suppress(OSError):
            ctypes.CDLL(f"libcupti.so.{number}", os.RTLD_NOLOAD)
            return CudaMajor(number, f"another library has loaded CUDA {number}'s CUPTI")
    number = _bindings_major()
    if not _wheel_headers(number, "cudart") and (found := _major_of(_search_headers("cudart"))) in _WHEELS:
        return CudaMajor(found, f"the installed headers are CUDA {found}'s")
    return CudaMajor(number, f"cuda-bindings is CUDA {number}'s")


def _torch_cuda() -> tuple[int, int] | None:
    """`torch.version.cuda`, without the seconds that importing torch takes."""
    with contextlib.suppress(ValueError):  # a stand-in for torch has no spec
        if (spec := importlib.util.find_spec("torch")) and spec.origin:
            found = _find_in(Path(spec.origin).with_name("version.py"), r"""(?m)^cuda\b.*= *["'](\d+)\.(\d+)""")
            return (int(found[1]), int(found[2])) if found else None
    return None


def _bindings_major() -> int:
    from cuda.bindings import __version__

    return int(__version__.partition(".")[0])


def install_hint() -> str:
    number, reason = cuda_major()
    return f'Since {reason}, install kgauge with its [cu{number}] extra: pip install ".[cu{number}]" in its clone.'


def mismatch() -> str | None:
    """What does not fit together in this installation, and the cure."""
    if (built_for := _torch_cuda()) and built_for[0] not in _WHEELS:
        known = " or ".join(map(str, _WHEELS))
        return f"torch is built for CUDA {built_for[0]}, and kgauge works with {known}. Install a torch built for one."
    if (installed := _bindings_major()) != cuda_major().number:
        return f"cuda-bindings is CUDA {installed}'s, as the [cu{installed}] extra installs it. {install_hint()}"
    return None


def _find_in(file: Path, pattern: str) -> re.Match[str] | None:
    return re.search(pattern, file.read_text(errors="replace")) if file.is_file() else None


def defined_number(header: Path, macro: str) -> int | None:
    found = _find_in(header, rf"#define\s+{macro}\s+(\d+)")
    return int(found[1]) if found else None


def _wheel_folders(major: int, component: str) -> list[Path]:
    """Not by importing `nvidia`: older wheels make that a plain package, which hides its other folders."""
    return [Path(root, "nvidia", _WHEELS[major][component]).absolute() for root in sys.path]


def _wheel_headers(major: int, component: str) -> Path | None:
    folders = (wheel / name for wheel in _wheel_folders(major, component) for name in ("include/cccl", "include"))
    return next((folder for folder in folders if (folder / _HEADERS[component]).is_file()), None)


def _search_headers(component: str) -> Path | None:
    """The first that cuda-pathfinder meets, of whatever version."""
    from cuda.pathfinder import find_nvidia_header_directory

    with contextlib.suppress(RuntimeError):
        if found := find_nvidia_header_directory(component):
            return Path(found)
    return None


def _major_of(headers: Path | None) -> int | None:
    """By the wheel that they lie in, or by the runtime's header in their toolkit."""
    for folder in (headers, *headers.parents[:3]) if headers else ():
        if folder.parent.name == "nvidia":
            return next((number for number, wheels in _WHEELS.items() if folder.name in wheels.values()), None)
        for name in ("cuda_runtime_api.h", "include/cuda_runtime_api.h"):
            if version := defined_number(folder / name, "CUDART_VERSION"):
                return version // 1000
    return None


@functools.cache
def header_dir(component: str) -> str | None:
    """The include directory of "cudart", "cccl", "nvcc" or "cupti". Another major version's does not count."""
    number = cuda_major().number
    if in_wheel := _wheel_headers(number, component):
        return str(in_wheel)
    return str(found) if (found := _search_headers(component)) and _major_of(found) == number else None


def _not_found(component: str) -> str:
    return f"CUDA {cuda_major().number}'s <{_HEADERS[component]}> was not found. {install_hint()}"


def required_header_dir(component: str) -> str:
    if (found := header_dir(component)) is None:
        raise SetupError(_not_found(component))
    return found


@functools.cache
def header_dirs() -> tuple[str, ...]:
    """What a kernel needs to include <cuda_fp16.h> or <cuda/std/...>, as far as it is installed."""
    runtime = required_header_dir("cudart")
    found = [runtime, header_dir("cccl")]
    if not (Path(runtime) / "crt").is_dir():  # CUDA 12 ships crt/ in the nvcc wheel
        found.append(header_dir("nvcc"))
    return tuple(dict.fromkeys(path for path in found if path))


def missing_headers(components: Sequence[str] = ("cudart", "cccl", "nvcc")) -> str | None:
    """A message for the first of these parts of `header_dirs` that is not installed."""
    folders = header_dirs() if header_dir("cudart") else ()
    lacking = (part for part in components if not any(Path(folder, _HEADERS[part]).is_file() for folder in folders))
    return next(map(_not_found, lacking), None)


def load_library(name: str) -> ctypes.CDLL:
    """NVRTC or CUPTI: the copy that is loaded already, else the wheel's, else an installed toolkit's."""
    number = cuda_major().number
    soname = f"lib{name}.so.{number}"

    def from_wheel() -> None:
        for library in (wheel / "lib" / soname for wheel in _wheel_folders(number, name)):
            if library.is_file():
                # NVRTC opens its builtins by name, and not every release looks beside itself.
                for file in (*library.parent.glob(f"lib{name}-builtins.so.{number}.*"), library):
                    ctypes.CDLL(str(file), os.RTLD_GLOBAL)
                return

    def from_anywhere() -> None:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        load_nvidia_dynamic_lib(name)

    failures = []
    for load in (lambda: None, from_wheel, from_anywhere, lambda: ctypes.CDLL(soname)):
        try:
            load()
        except (OSError, RuntimeError) as error:
            failures.append(error)
        with contextlib.suppress(OSError):
            return ctypes.CDLL(soname, os.RTLD_NOLOAD)
    raise SetupError(f"CUDA {number}'s {name.upper()} was not found, or does not load. {install_hint()}") from failures[
        0
    ]


def folder_of(library: ctypes.CDLL) -> Path:
    found = ctypes.create_string_buffer(_PATH_MAX)
    ctypes.CDLL("libdl.so.2").dlinfo(ctypes.c_void_p(library._handle), _RTLD_DI_ORIGIN, found)
    return Path(os.fsdecode(found.value))
