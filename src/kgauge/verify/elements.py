"""Copies, fills, fingerprints and compares arrays of any layout with kernels, so that no data crosses to the host."""

import contextlib
import functools
import math
import struct
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kgauge.errors import UnsupportedError
from kgauge.runtime.arrays.view import ArrayView
from kgauge.runtime.bounded import once
from kgauge.runtime.compile.program import Program
from kgauge.runtime.dtypes import FLOATS, DType
from kgauge.runtime.platform import Buffer, Function, LaunchConfig, Platform
from kgauge.runtime.registry import platform_on

# A bool counts as its byte, so that a poisoned one is neither true nor false.
FORMATS = {"i": 0, "u": 1, "b": 1} | {dtype.name: 2 + index for index, dtype in enumerate(FLOATS)}
_MAX_RANK, _BLOCK, _BLOCKS_PER_SM, _TOTALS_BYTES = 32, 256, 8, 24
_MAGNITUDE, _WITHIN_TOLERANCE, _EQUAL_INTEGERS = range(3)

Axis = tuple[int, int, int]  # an extent, and each array's stride in bytes


class Walk(NamedTuple):
    """An order in which to visit two arrays together, `size` bytes at a time."""

    a: int
    b: int
    axes: tuple[Axis, ...]  # from the fastest
    size: int

    @property
    def words(self) -> int:
        return math.prod(extent for extent, _, _ in self.axes)

    @property
    def is_dense(self) -> bool:
        return len(self.axes) == 1 and self.axes[0][1:] == (self.size, self.size)

    def pack(self, first: int = 0, end: int | None = None) -> bytes:
        if len(self.axes) > _MAX_RANK:
            raise UnsupportedError(f"An array has over {_MAX_RANK} axes that cannot be merged. Pass a contiguous copy.")
        head = struct.pack(
            "<5Q", self.a % 2**64, self.b % 2**64, first, self.words if end is None else end, len(self.axes)
        )
        return head + b"".join(struct.pack("<3q", *axis) for axis in self.axes).ljust(24 * _MAX_RANK, b"\0")


def _merged(axes: list[Axis]) -> list[Axis]:
    merged: list[Axis] = []
    for extent, a, b in axes:
        if merged and (a, b) == (merged[-1][0] * merged[-1][1], merged[-1][0] * merged[-1][2]):
            merged[-1] = (merged[-1][0] * extent, *merged[-1][1:])
        else:
            merged.append((extent, a, b))
    return merged


def _axes(a: ArrayView, b: ArrayView) -> list[Axis]:
    pairs = zip(a.shape, a.strides, b.strides, strict=True)
    axes = [(n, s * a.dtype.itemsize, t * b.dtype.itemsize) for n, s, t in pairs if n != 1]
    return sorted(axes, key=lambda axis: abs(axis[1]))


def word_walk(a: ArrayView, b: ArrayView) -> Walk:
    """For moving bits between arrays of one dtype: the widest words that the layouts allow."""
    (run, _, _), *outer = _merged([(a.dtype.itemsize, 1, 1), *_axes(a, b)])
    size = math.gcd(8, run, a.pointer, b.pointer, *(stride for axis in outer for stride in axis[1:]))
    inner = [(run // size, size, size)] if run != size or not outer else []
    return Walk(a.pointer, b.pointer, (*inner, *outer), size)


def program(name: str) -> Program:
    return Program(Path(__file__).with_suffix(".cu").read_text(), f"{name}<>", options=("--minimal",), describe=False)


@once
def _kernel(device: int, name: str) -> Function:
    return platform_on(device).load(program(name))


@once
def load_kernels(device: int) -> None:
    """Those that most checks need, side by side."""
    with ThreadPoolExecutor() as pool:
        list(pool.map(functools.partial(_kernel, device), ("kg_compare", "kg_fingerprint", "kg_copy_elements")))


def _launch(device: int, name: str, words: int, stream: int, *arguments: bytes) -> None:
    blocks = min(-(-words // _BLOCK), _BLOCKS_PER_SM * platform_on(device).info.sm_count)
    if blocks:
        _kernel(device, name).launch(LaunchConfig((blocks, 1, 1), (_BLOCK, 1, 1)), arguments, stream)


def _int(value: int) -> bytes:
    return struct.pack("<i", value)


def copy_words(device: int, walk: Walk, stream: int, first: int = 0, end: int | None = None) -> None:
    """Queue a copy from the walk's second array to its first."""
    words = (walk.words if end is None else end) - first
    if not walk.is_dense:
        _launch(device, "kg_copy_elements", words, stream, walk.pack(first, end), _int(walk.size), _int(0), bytes(8))
    elif words:
        platform_on(device).copy(walk.a + first * walk.size, walk.b + first * walk.size, words * walk.size, stream)


def fill_elements(view: ArrayView, byte: int, stream: int) -> None:
    walk = word_walk(view, view)
    if not walk.is_dense:
        pattern = bytes([byte]) * 8
        _launch(view.device, "kg_copy_elements", walk.words, stream, walk.pack(), _int(walk.size), _int(1), pattern)
    elif walk.words:
        platform_on(view.device).fill(walk.a, byte, walk.words * walk.size, stream)


def shrink_elements(view: ArrayView, step: int, low: int, high: int, stream: int) -> None:
    walk = Walk(view.pointer, view.pointer, tuple(_merged(_axes(view, view))), view.dtype.itemsize)
    bounds = (struct.pack("<Q", bits) for bits in (step, low, high))
    _launch(view.device, "kg_shrink", walk.words, stream, walk.pack(), _int(walk.size), *bounds)


class _Totals:
    """A few bytes of device memory that kernels add to. They are shared, since freeing memory stalls the device."""

    def __init__(self, platform: Platform) -> None:
        self._platform, self._lock = platform, threading.Lock()
        self._buffer: Buffer = platform.allocate(_TOTALS_BYTES)

    @contextlib.contextmanager
    def zeroed(self, stream: int) -> Iterator[bytes]:
        with self._lock:
            self._platform.fill(self._buffer.pointer, 0, _TOTALS_BYTES, stream)
            yield struct.pack("<Q", self._buffer.pointer)

    def first(self, stream: int) -> int:
        value = np.zeros(1, np.uint64)
        self._platform.copy(value.ctypes.data, self._buffer.pointer, 8, stream)
        self._platform.synchronize(stream)
        return int(value[0])


@once
def _totals(device: int) -> _Totals:
    return _Totals(platform_on(device))


def fingerprint_elements(view: ArrayView, stream: int) -> int:
    walk, totals = word_walk(view, view), _totals(view.device)
    with totals.zeroed(stream) as address:
        _launch(view.device, "kg_fingerprint", walk.words, stream, walk.pack(), _int(walk.size), address)
        return totals.first(stream)


def _type(dtype: DType) -> bytes:
    return struct.pack("<2i", FORMATS[dtype.name if dtype.kind == "f" else dtype.kind], dtype.itemsize)


def count_differing(got: ArrayView, want: ArrayView, rtol: float | None, atol: float | None, stream: int) -> int:
    """How many elements are out of tolerance. `rtol` is None for exact integers, and `atol` for rtol × mean |want|."""
    walk = Walk(got.pointer, want.pointer, tuple(_merged(_axes(got, want))), 0)
    arrays, totals = (walk.pack(), _type(got.dtype), _type(want.dtype)), _totals(got.device)
    tolerances = struct.pack("<d", rtol or 0.0), struct.pack("<d", -1.0 if atol is None else atol)
    passes = [_EQUAL_INTEGERS] if rtol is None else [_MAGNITUDE] * (atol is None) + [_WITHIN_TOLERANCE]
    with totals.zeroed(stream) as address:
        for kind in passes:
            _launch(got.device, "kg_compare", walk.words, stream, *arrays, _int(kind), *tolerances, address)
        return totals.first(stream)
