"""Reads any array's values on the host."""

import functools
from typing import Any

import numpy as np

from kgauge.runtime.arrays.libraries import library_of, view_of
from kgauge.runtime.dtypes import DType
from kgauge.runtime.registry import platform_on


@functools.cache
def to_numpy_dtype(dtype: DType) -> np.dtype[Any]:
    if dtype.name.startswith(("bfloat", "float8")):
        import ml_dtypes

        return np.dtype(getattr(ml_dtypes, dtype.name))  # type: ignore[no-any-return]
    return np.dtype(dtype.name)


def to_numpy(array: Any) -> np.ndarray[Any, Any]:
    """A copy of `array` once the work that produces it has finished."""
    if library := library_of(array):
        library.synchronize(array)
    view = view_of(array)
    dtype = to_numpy_dtype(view.dtype)
    low, high = view.byte_range()
    if low == high:
        return np.empty(view.shape, dtype)
    memory, platform = np.empty(high - low, np.uint8), platform_on(view.device)
    platform.copy(memory.ctypes.data, low, high - low, 0)
    platform.synchronize(0)
    return np.ndarray(view.shape, dtype, memory, view.pointer - low, [s * dtype.itemsize for s in view.strides])
