"""CuPy arrays."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import cupy

from kgauge.runtime.arrays.host_copy import to_numpy_dtype
from kgauge.runtime.arrays.libraries import ArrayLibrary, graph_pools
from kgauge.runtime.arrays.numpy import elements_spanned, from_numpy_dtype
from kgauge.runtime.arrays.view import ArrayView, element_strides
from kgauge.runtime.device import HOST
from kgauge.runtime.dtypes import DType
from kgauge.runtime.platform import CapturedGraph, Platform


class CupyLibrary(ArrayLibrary):
    name = "cupy"

    def owns(self, kind: type) -> bool:
        return issubclass(kind, cupy.ndarray)

    def view(self, array: Any, stream: int | None = None) -> ArrayView:
        dtype = from_numpy_dtype(array.dtype)
        strides = element_strides(array.shape, array.strides, dtype.itemsize)
        return ArrayView(array.data.ptr, array.shape, strides, dtype, array.data.device_id, False, array)

    def allocate(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: DType, device: int) -> Any:
        with cupy.cuda.Device(device):
            memory = cupy.cuda.alloc(elements_spanned(shape, strides) * dtype.itemsize)
            return cupy.ndarray(shape, to_numpy_dtype(dtype), memory, tuple(s * dtype.itemsize for s in strides))

    def current_stream(self, device: int) -> int | None:
        return None if device == HOST else int(cupy.cuda.get_current_stream(device).ptr)

    @contextlib.contextmanager
    def use_stream(self, stream: int, device: int) -> Iterator[None]:
        with warnings.catch_warnings():  # its replacement, Stream.from_external, needs CuPy 14
            warnings.simplefilter("ignore", DeprecationWarning)
            external = cupy.cuda.ExternalStream(stream, device)
        with cupy.cuda.Device(device), external:
            yield

    def capture(self, work: Callable[[], Any], platform: Platform) -> CapturedGraph:
        def on(stream: int) -> Any:
            # A pool apart, which the graph keeps, so that its temporaries are never handed to the program.
            pools, pool = graph_pools.get(), cupy.cuda.MemoryPool()
            if pools is not None:  # a pool hands a block out again only on the stream that it was allocated on
                shared = pools.setdefault(self.name, pool)

                def allocate(nbytes: int) -> Any:
                    with cupy.cuda.Stream.null:
                        return shared.malloc(nbytes)

                pool = SimpleNamespace(malloc=allocate)
            with self.use_stream(stream, platform.device), cupy.cuda.using_allocator(pool.malloc):
                return pool, work()

        return platform.capture(on)


LIBRARY = CupyLibrary()
