"""Builds the collectors' C and C++ files, and reads their arrays."""

import ctypes
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kgauge.runtime.compile import native
from kgauge.runtime.compile.cache import Artifact, cache_key, cached


def build(file: str, flags: Sequence[str] = (), *depends_on: object) -> ctypes.CDLL:
    language = "c" if file.endswith(".c") else "c++"
    compiler, text = native.host_compiler(language, "Tracing with ops=True"), Path(__file__).with_name(file).read_text()
    flags = ["-O2", "-pthread", "-w", *flags]
    key = cache_key(native.compiler_version(compiler), text, flags, depends_on)
    return native.load_library(
        cached(key, lambda: Artifact(native.build_library(compiler, language, text, flags), {})).code
    )


def copy_of(address: int, nbytes: int, dtype: Any) -> NDArray[Any]:
    copy = np.empty(nbytes // np.dtype(dtype).itemsize, dtype)
    ctypes.memmove(copy.ctypes.data, address, copy.nbytes)
    return copy
