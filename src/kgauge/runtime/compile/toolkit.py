"""Where the CUDA headers are: in NVIDIA's wheels, else in an installed toolkit."""

import functools
from pathlib import Path

from kgauge.errors import SetupError

INSTALL_HINT = "Install kgauge with its [cu13] extra, or [cu12] for a CUDA 12 driver."


@functools.cache
def header_dir(component: str) -> str | None:
    """The include directory of "cudart", "cccl", "cupti" and so on."""
    from cuda.pathfinder import find_nvidia_header_directory

    try:
        found: str | None = find_nvidia_header_directory(component)
    except RuntimeError:
        return None
    return found


@functools.cache
def header_dirs() -> tuple[str, ...]:
    """What a kernel needs to include <cuda_fp16.h> or <cuda/std/...>."""
    runtime = header_dir("cudart")
    if runtime is None:
        raise SetupError(f"The CUDA headers were not found. {INSTALL_HINT}")
    found = [runtime, header_dir("cccl")]
    if not (Path(runtime) / "crt").is_dir():  # CUDA 12 ships crt/ in the nvcc wheel
        found.append(header_dir("nvcc"))
    return tuple(dict.fromkeys(path for path in found if path))
