"""The seam between kgauge and the libraries that own arrays."""

import abc
import contextlib
import functools
import importlib
import sys
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any

from kgauge.errors import InputError, UnsupportedError
from kgauge.runtime.arrays.view import ArrayView
from kgauge.runtime.device import HOST
from kgauge.runtime.dtypes import DType
from kgauge.runtime.platform import CapturedGraph, Platform
from kgauge.runtime.registry import platform_on

NATIVE = ("torch", "cupy", "numpy")

graph_pools: ContextVar[dict[str, Any] | None] = ContextVar("kgauge_graph_pools", default=None)
"""While it is set, captures allocate from the pool that it holds for their library, and give a `GraphTemplate`.

Such graphs get the same addresses for their temporaries, and so must never run at the same time.
"""


class ArrayLibrary(abc.ABC):
    """What kgauge needs from torch, CuPy, NumPy, or an array that only speaks a protocol."""

    name: str
    native = True  # whether kgauge can allocate its arrays, and knows the stream that produces them

    @abc.abstractmethod
    def owns(self, kind: type) -> bool:
        """Whether values of this type are the library's arrays."""

    @abc.abstractmethod
    def view(self, array: Any, stream: int | None = None) -> ArrayView:
        """See `array` without a copy. A library that hides its own stream orders its work before `stream`."""

    def allocate(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: DType, device: int) -> Any:
        """A new array that is not initialised. No stride is negative."""
        raise UnsupportedError("kgauge cannot allocate arrays of this library. Use torch, CuPy or NumPy arrays.")

    def current_stream(self, device: int) -> int | None:
        """The stream that the library queues work on now; None if it has no such thing, or has not started CUDA."""
        return None

    def use_stream(self, stream: int, device: int) -> contextlib.AbstractContextManager[Any]:
        """Make `stream` the library's current one."""
        return contextlib.nullcontext()

    def capture(self, work: Callable[[], Any], platform: Platform) -> CapturedGraph:
        """Record `work` into a graph, on a side stream. The graph keeps what `work` allocates alive."""
        return platform.capture(lambda stream: work())

    def synchronize(self, value: Any) -> None:
        """Wait until the work that produces the array `value` has finished."""
        platform_on(self.view(value).device).synchronize()


def library_of(value: Any) -> ArrayLibrary | None:
    """The library that owns `value`, or None if it is no array."""
    return _library_of_type(type(value))  # type: ignore[arg-type]


@functools.lru_cache(maxsize=256)
def _library_of_type(kind: type) -> ArrayLibrary | None:
    packages = (str(base.__module__).partition(".")[0] for base in kind.__mro__)
    library = library_named(next((name for name in packages if name in NATIVE), "dlpack"))
    return library if library.owns(kind) else None


@functools.cache
def library_named(name: str) -> ArrayLibrary:
    """Each adapter imports its library, so it is loaded when the first of its arrays is seen."""
    library: ArrayLibrary = importlib.import_module(f"kgauge.runtime.arrays.{name}").LIBRARY
    return library


def is_native(array: Any) -> bool:
    library = library_of(array)
    return library is not None and library.native


def view_of(array: Any, stream: int | None = None) -> ArrayView:
    library = library_of(array)
    if library is None:
        raise InputError(
            f"A {type(array).__name__} is not an array. Pass a torch, CuPy or NumPy array, or one with DLPack."
        )
    return library.view(array, stream)


def gpu_libraries(arrays: Iterable[Any] = ()) -> list[ArrayLibrary]:
    """The libraries that may queue GPU work: those of `arrays` first, then the others that are imported."""
    found = [library_of(array) for array in arrays]
    found += [library_named(name) for name in ("torch", "cupy") if name in sys.modules]
    return [library for library in dict.fromkeys(found) if library is not None]


def current_stream(device: int, arrays: Iterable[Any] = ()) -> int:
    """The caller's current stream: that of the arrays' library, else one that any imported library has chosen."""
    if device == HOST:
        return 0
    for array in arrays:
        library = library_of(array)
        if library is not None and (stream := library.current_stream(device)) is not None:
            return stream
    return next((stream for library in gpu_libraries() if (stream := library.current_stream(device))), 0)


def stream_handle(stream: Any) -> int:
    """The driver's handle for a torch, CuPy or cuda.core stream, or for an integer."""
    if isinstance(stream, int) and not isinstance(stream, bool) and stream >= 0:
        return stream
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    for attribute in ("cuda_stream", "ptr"):
        if hasattr(stream, attribute):
            return int(getattr(stream, attribute))
    raise InputError(f"{stream!r} is not a stream. Pass a torch, CuPy or cuda.core stream, or its integer handle.")
