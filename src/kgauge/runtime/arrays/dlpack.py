"""Arrays that kgauge knows only through DLPack or the CUDA array interface."""

from collections.abc import Callable
from typing import Any

from kgauge.errors import InputError, UnsupportedError
from kgauge.runtime.arrays.libraries import ArrayLibrary
from kgauge.runtime.arrays.view import ArrayView, contiguous_strides, is_jax
from kgauge.runtime.device import HOST
from kgauge.runtime.dtypes import dtype_named
from kgauge.runtime.platform import CapturedGraph, Platform

# How both protocols spell "do not order" and the default stream.
_UNORDERED, _LEGACY_STREAM = -1, 1


class _WithoutStream:
    """JAX takes "do not order" for a stream's handle, and fails. Given no stream, it waits for the array instead."""

    def __init__(self, array: Any) -> None:
        self._array = array
        self.__dlpack_device__ = array.__dlpack_device__

    def __dlpack__(self, stream: int | None = None, **options: Any) -> Any:
        return self._array.__dlpack__(**options)


class ForeignLibrary(ArrayLibrary):
    name, native = "dlpack", False

    def owns(self, kind: type) -> bool:
        return hasattr(kind, "__dlpack__") or hasattr(kind, "__cuda_array_interface__")

    def view(self, array: Any, stream: int | None = None) -> ArrayView:
        from cuda.core.utils import StridedMemoryView

        consumer = _UNORDERED if stream is None else stream or _LEGACY_STREAM
        exporter = _WithoutStream(array) if stream is None and is_jax(array) else array
        try:
            seen = StridedMemoryView.from_any_interface(exporter, stream_ptr=consumer)
            dtype = dtype_named(seen.dtype.name, seen.dtype.itemsize)
        except (BufferError, TypeError, ValueError, NotImplementedError) as error:
            raise InputError(f"Cannot see this {type(array).__name__} without a copy: {error}") from error
        shape = tuple(seen.shape)
        strides = contiguous_strides(shape) if seen.strides is None else tuple(seen.strides)
        device = seen.device_id if seen.is_device_accessible else HOST
        return ArrayView(seen.ptr, shape, strides, dtype, device, bool(seen.readonly), (seen, array))

    def capture(self, work: Callable[[], Any], platform: Platform) -> CapturedGraph:
        raise UnsupportedError("This library queues work on a stream of its own, which kgauge cannot capture.")

    def synchronize(self, value: Any) -> None:
        if is_jax(value):  # JAX may not even have queued the work yet
            value.block_until_ready()
        else:
            super().synchronize(value)


LIBRARY = ForeignLibrary()
