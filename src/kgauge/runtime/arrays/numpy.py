"""NumPy arrays, which run on `sim`."""

import functools
from typing import Any

import numpy as np

from kgauge.errors import InputError
from kgauge.runtime.arrays.host_copy import to_numpy_dtype
from kgauge.runtime.arrays.libraries import ArrayLibrary
from kgauge.runtime.arrays.view import ArrayView, element_strides
from kgauge.runtime.device import HOST
from kgauge.runtime.dtypes import DType, dtype_named


@functools.cache
def from_numpy_dtype(dtype: np.dtype[Any]) -> DType:
    if not dtype.isnative or dtype.hasobject:
        raise InputError(f"A kernel cannot read arrays of dtype {dtype}. Convert them with astype.")
    return dtype_named(dtype.name, dtype.itemsize)


def elements_spanned(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    return 0 if 0 in shape else 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))


class NumpyLibrary(ArrayLibrary):
    name = "numpy"

    def owns(self, kind: type) -> bool:
        return issubclass(kind, np.ndarray)

    def view(self, array: Any, stream: int | None = None) -> ArrayView:
        dtype = from_numpy_dtype(array.dtype)
        if not array.flags.aligned:
            raise InputError(f"An array's {dtype} elements are not aligned in memory. Pass a copy.")
        strides = element_strides(array.shape, array.strides, dtype.itemsize or 1)
        pointer, readonly = array.__array_interface__["data"]
        return ArrayView(pointer, array.shape, strides, dtype, HOST, readonly, array)

    def allocate(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: DType, device: int) -> Any:
        memory = np.empty(elements_spanned(shape, strides), to_numpy_dtype(dtype))
        if not memory.size:
            return memory.reshape(shape)
        return np.ndarray(shape, memory.dtype, memory.view(np.uint8), 0, [s * dtype.itemsize for s in strides])


LIBRARY = NumpyLibrary()
