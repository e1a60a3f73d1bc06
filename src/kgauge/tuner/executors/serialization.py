"""Packs a task for another process: its code by value, and its arrays with their layouts and overlaps."""

import collections
import contextlib
import importlib
import io
import pickle
import sys
import threading
from collections.abc import Iterator
from types import FunctionType
from typing import Any

import cloudpickle
import numpy as np

from kgauge.errors import InputError
from kgauge.runtime.arrays.libraries import is_native, library_named, library_of, view_of
from kgauge.runtime.device import HOST
from kgauge.runtime.dtypes import UINT8
from kgauge.runtime.platform import Buffer
from kgauge.runtime.registry import platform_on
from kgauge.runtime.tensor_maps import TensorMap
from kgauge.tuner.candidates.sources import is_installed
from kgauge.tuner.race.evaluator import Task

_ALIGNMENT = 256  # a copy starts as far past such a boundary as its original
_by_value = threading.Lock()  # cloudpickle keeps one list of modules for the process
_unpacking = threading.local()


class _Region:
    """A stretch of memory that one or more arrays share."""

    def __init__(self, library: str, device: int, low: int, high: int) -> None:
        self.library, self.device, self.low, self.high = library, device, low, high

    def __reduce__(self) -> tuple[Any, ...]:
        data, platform = np.empty(self.high - self.low, np.uint8), platform_on(self.device)
        platform.synchronize()
        platform.copy(data.ctypes.data, self.low, data.size, 0)
        platform.synchronize(0)
        return _allocate, (self.library, self.device, self.low % _ALIGNMENT, data)


def _allocate(library: str, device: int, lead: int, data: Any) -> tuple[str, Any]:
    device = device if device == HOST or _unpacking.device is None else _unpacking.device
    memory = library_named(library).allocate((data.size + 2 * _ALIGNMENT,), (1,), UINT8, device)
    skip, platform = (lead - view_of(memory).pointer) % _ALIGNMENT, platform_on(device)
    platform.copy(view_of(memory).pointer + skip, data.ctypes.data, data.size, 0)
    platform.synchronize()
    return library, memory[skip : skip + data.size]


def _view_into(region: tuple[str, Any], span: tuple[int, int], first: int, dtype: Any, shape: Any, strides: Any) -> Any:
    library, memory = region
    flat = memory[span[0] : span[1]].view(dtype)
    if library == "torch":
        return flat.as_strided(shape, strides)
    as_strided = importlib.import_module(library).lib.stride_tricks.as_strided
    return as_strided(flat[first:], shape, [stride * dtype.itemsize for stride in strides])


def _regions(arrays: list[Any]) -> dict[int, _Region]:
    regions: dict[int, _Region] = {}
    last = None
    native = filter(is_native, arrays)
    places = [(getattr(library_of(a), "name", ""), view_of(a).device, *view_of(a).byte_range(), id(a)) for a in native]
    for library, device, low, high, identity in sorted(places):
        if low == high:
            continue
        if last is None or (last.library, last.device) != (library, device) or low >= last.high:
            last = _Region(library, device, low, high)
        last.high = max(last.high, high)
        regions[identity] = last
    return regions


class _Packer(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, task: Task) -> None:
        self.dispatch_table = collections.ChainMap(task.tunable.reducers(), cloudpickle.Pickler.dispatch_table)
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._regions = _regions(task.arrays)

    def reducer_override(self, value: Any) -> Any:
        if region := self._regions.get(id(value)):
            view = view_of(value)
            low, high = view.byte_range()
            span, first = (low - region.low, high - region.low), (view.pointer - low) // view.dtype.itemsize
            return _view_into, (region, span, first, value.dtype, view.shape, view.strides)
        if isinstance(value, TensorMap):
            return TensorMap, (value._array, value._spec.box[::-1])
        if isinstance(value, Buffer):
            raise TypeError("a buffer's address means nothing in another process")
        return super().reducer_override(value)


@contextlib.contextmanager
def _own_modules_by_value(task: Task) -> Iterator[None]:
    """A worker cannot import a script, a test or a notebook; nor, on another machine, a benchmark file."""
    parts = [part for item in task.tunable.code() for part in (item if isinstance(item, tuple) else [item])]
    functions = [getattr(part, "fn", getattr(part, "func", part)) for part in parts]
    names = {
        f.__module__ for f in functions if isinstance(f, FunctionType) and not is_installed(f.__code__.co_filename)
    }
    modules = [sys.modules[n] for n in names - cloudpickle.list_registry_pickle_by_value() if n in sys.modules]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


def pack(task: Task) -> bytes:
    def attempt() -> bytes:
        _Packer(file := io.BytesIO(), task).dump(task)
        return file.getvalue()

    with _by_value:
        with contextlib.suppress(Exception), _own_modules_by_value(task):
            return attempt()
        try:  # by name, for a module whose globals cannot travel
            return attempt()
        except Exception as error:
            raise InputError(
                f"Cannot send {task.tunable.name} to a worker: {error}. Define it at the top of a module that the "
                "worker can import, and pass what it needs in args."
            ) from error


def unpack(packed: bytes, device: int | None) -> Task:
    """GPU arrays go to `device`, or to the one that they came from."""
    _unpacking.device = device
    task: Task = pickle.loads(packed)
    return task
