"""Saves the arrays in a call's arguments, and puts their values back. Only an array's own elements are touched."""

import ctypes
import hashlib
import mmap
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from kgauge.errors import KgaugeError
from kgauge.runtime.arrays.host_copy import to_numpy
from kgauge.runtime.arrays.libraries import current_stream, library_of, view_of
from kgauge.runtime.arrays.view import ArrayView, contiguous_strides, dense_strides
from kgauge.runtime.device import HOST
from kgauge.runtime.dtypes import UINT8
from kgauge.runtime.registry import platform_on
from kgauge.verify import elements

# An array with gaps travels to and from the host in pieces of this size, so that it is never cloned on the device.
_STAGING_BYTES = 16 << 20
_MANTISSA_BITS = {"float8_e4m3fn": 3, "float8_e5m2": 2, "float16": 10, "bfloat16": 7, "float32": 23, "float64": 52}
_BYTES_PER_THREAD, _MAX_THREADS = 4 << 20, 8


def settled_view(array: Any) -> tuple[ArrayView, int]:
    """A view of `array`, and a stream on which work follows whatever produces it."""
    library = library_of(array)
    if library is not None and not library.native:
        library.synchronize(array)
    view = view_of(array)
    return view, current_stream(view.device, [array])


def _distinct(view: ArrayView) -> ArrayView:
    """The same memory with no broadcast axis, in the order of addresses."""
    if not view.size:
        return view._replace(shape=(0,), strides=(1,))
    axes = sorted(((abs(s), n) for n, s in zip(view.shape, view.strides, strict=True) if s and n > 1), reverse=True)
    shape, strides = tuple(n for _, n in axes), tuple(s for s, _ in axes)
    return view._replace(pointer=view.byte_range()[0], shape=shape, strides=strides)


def _host_elements(view: ArrayView) -> np.ndarray[Any, Any]:
    """A host view's elements, as plain bits, with no copy."""
    (low, high), size = view.byte_range(), view.dtype.itemsize
    kind = np.dtype(f"u{size}" if size in (1, 2, 4, 8) else f"V{size}")
    if low == high:
        return np.empty(view.shape, kind)
    memory = np.ctypeslib.as_array(ctypes.cast(low, ctypes.POINTER(ctypes.c_uint8)), (high - low,))
    return np.ndarray(view.shape, kind, memory, view.pointer - low, [s * size for s in view.strides])


def fingerprint(array: Any) -> int:
    """A number that changes when any bit of `array` does. It waits for the current stream."""
    view, stream = settled_view(array)
    if view.device != HOST:
        return elements.fingerprint_elements(_distinct(view), stream)
    data = np.ascontiguousarray(_host_elements(_distinct(view)))
    return int.from_bytes(hashlib.sha1(data.reshape(-1).view(np.uint8).data, usedforsecurity=False).digest()[:8])


def fill(array: Any, byte: int) -> None:
    """Set every byte of every element."""
    view, stream = settled_view(array)
    if view.device != HOST:
        elements.fill_elements(_distinct(view), byte, stream)
    else:
        target = _host_elements(_distinct(view))
        target[...] = np.frombuffer(bytes([byte]) * target.itemsize, target.dtype)[0]


def shrink(array: Any) -> None:
    """Take a quarter to a third off each float. Signs, order, zeros and infinities stay, and so do most domains."""
    view, stream = settled_view(array)
    if view.dtype.kind != "f":
        return
    view, mantissa, sign = _distinct(view), _MANTISSA_BITS[view.dtype.name], 1 << view.dtype.bits - 1
    step, low, high = 1 << mantissa - 1, 1 << mantissa, sign - (1 << mantissa)
    if view.device != HOST:
        elements.shrink_elements(view, step, low, high, stream)
    else:
        bits = _host_elements(view)
        magnitude = bits & (sign - 1)
        np.subtract(bits, step, out=bits, where=(low <= magnitude) & (magnitude < high))


def scramble(array: Any) -> None:
    """Reverse floats. Give all other elements the value of the first, which is valid also as an index or a count."""
    view, stream = settled_view(array)
    view, saved = _distinct(view), SavedArray(array)
    source = saved.packed._replace(strides=(0,) * len(view.shape))
    if view.dtype.kind == "f":
        last = saved.packed.byte_range()[1] - view.dtype.itemsize
        source = source._replace(pointer=last, strides=tuple(-stride for stride in saved.packed.strides))
    if view.device == HOST:
        _host_elements(view)[...] = _host_elements(source)
    elif saved.on_device:
        elements.copy_words(view.device, elements.word_walk(view, source), stream)
        platform_on(view.device).synchronize(stream)


def clone(array: Any) -> Any:
    """A dense copy with the same order of axes: in the array's library if kgauge can allocate there, else in NumPy."""
    library, (view, stream) = library_of(array), settled_view(array)
    if library is None or not library.native:
        return to_numpy(array)
    order = sorted(range(len(view.shape)), key=lambda axis: -abs(view.strides[axis]))
    copy = library.allocate(view.shape, dense_strides(view.shape, order), view.dtype, view.device)
    if view.device == HOST:
        _host_elements(view_of(copy))[...] = _host_elements(view)
    else:
        elements.copy_words(view.device, elements.word_walk(view_of(copy), view), stream)
    return copy


def _host_memory(nbytes: int) -> np.ndarray[Any, Any]:
    """A first write to new pages takes up to four times as long as a copy from the GPU, so several cores share it."""
    memory = np.empty(nbytes, np.uint8)
    if (threads := min(nbytes // _BYTES_PER_THREAD, len(os.sched_getaffinity(0)), _MAX_THREADS)) > 1:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(lambda part: part[:: mmap.PAGESIZE].fill(0), np.array_split(memory, threads)))
    return memory


class SavedArray:
    """One array's values. With `on_device` they stay on its GPU if they fit, and `restore` only queues a copy."""

    def __init__(self, array: Any, *, on_device: bool = True) -> None:
        view, stream = settled_view(array)
        self.array, self._view = array, _distinct(view)
        self._platform = platform_on(view.device)
        self._memory: Any = self._device_memory() if on_device and view.device != HOST else None
        self.on_device = self._memory is not None
        if not self.on_device:
            self._memory = _host_memory(self._view.nbytes)
        pointer = self._memory.pointer if hasattr(self._memory, "pointer") else view_of(self._memory).pointer
        self.packed = self._packed_at(pointer)
        self._transfer(stream, saving=True)

    def restore(self) -> None:
        self._transfer(current_stream(self._view.device, [self.array]), saving=False)

    def _device_memory(self) -> Any:
        library, nbytes = library_of(self.array), self._view.nbytes
        try:
            if library is not None and library.native:  # its pool holds most of the free memory
                return library.allocate((nbytes,), (1,), UINT8, self._view.device)
            return self._platform.allocate(nbytes)
        except (KgaugeError, MemoryError, RuntimeError):  # each library has its own out-of-memory error
            return None

    def _packed_at(self, pointer: int) -> ArrayView:
        return self._view._replace(pointer=pointer, strides=contiguous_strides(self._view.shape))

    def _transfer(self, stream: int, *, saving: bool) -> None:
        def ordered(packed: ArrayView) -> tuple[ArrayView, ArrayView]:
            return (packed, self._view) if saving else (self._view, packed)

        target, source = ordered(self.packed)
        if target.device == HOST:
            _host_elements(target)[...] = _host_elements(source)
            return
        walk = elements.word_walk(target, source)
        if self.on_device or walk.is_dense:
            elements.copy_words(target.device, walk, stream)
            if not self.on_device:
                self._platform.synchronize(stream)
            return
        staging = self._platform.allocate(min(_STAGING_BYTES, target.nbytes))
        for start in range(0, target.nbytes, _STAGING_BYTES):
            nbytes, host = min(_STAGING_BYTES, target.nbytes - start), self.packed.pointer + start
            walk = elements.word_walk(*ordered(self._packed_at(staging.pointer - start)))
            if not saving:
                self._platform.copy(staging.pointer, host, nbytes, stream)
            elements.copy_words(target.device, walk, stream, start // walk.size, (start + nbytes) // walk.size)
            if saving:
                self._platform.copy(host, staging.pointer, nbytes, stream)
        self._platform.synchronize(stream)
