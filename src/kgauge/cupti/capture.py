"""The cubins and the launches of a call, whoever loaded its kernels and whenever. capture.c has the callbacks."""

import contextlib
import ctypes
import functools
from collections import defaultdict
from collections.abc import Collection, Iterator
from ctypes import POINTER, c_char_p, c_size_t, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

from kgauge.cupti import holder, library
from kgauge.runtime.cuda import driver
from kgauge.runtime.platform import Dim3

_RESOURCE_DOMAIN, _MODULE_PROFILED = 3, 8
_DRIVER_CALLS = (
    *("cuFuncGetAttribute", "cuKernelGetFunction", "cuFuncGetParamInfo", "cuMemGetAddressRange_v2"),
    *("cuPointerGetAttribute", "cuMemAlloc_v2", "cuMemcpyDtoD_v2", "cuMemFree_v2", "cuCtxSynchronize"),
)
_COPIED = 1
_REFUSALS = {
    2: "a cooperative launch cannot be repeated elsewhere",
    3: "the GPU has no room for a copy of the allocations that it points into",
    4: "its parameters could not be read",
}


class MemoryCopy(NamedTuple):
    """An allocation as a kernel found it."""

    source: int
    size: int
    address: int


class SeenLaunch(NamedTuple):
    symbol: str
    correlation: int
    dynamic_shared_bytes: int
    cluster: Dim3 | None
    local_bytes: int  # for each thread
    arguments: tuple[bytes, ...] | None = None  # None unless it was copied
    copies: tuple[MemoryCopy, ...] = ()
    refusal: str | None = None  # why it was not, though asked for


class _Launch(ctypes.Structure):
    _fields_ = (
        *(("correlation", c_uint32), ("cluster", c_uint32 * 3)),
        *((name, c_uint32) for name in ("dynamic_shared_bytes", "local_bytes", "outcome", "spans_used", "copies_used")),
        *(("symbol", c_char_p), ("parameters", c_void_p)),
        *(("spans", POINTER(c_uint32 * 2)), ("copies", POINTER(c_uint64 * 3))),
    )


class _Cubin(ctypes.Structure):
    _fields_ = (("next", c_void_p), ("module", c_size_t), ("size", c_size_t), ("bytes", c_void_p))


class GetCubinCrcParams(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("cubinSize", c_size_t), ("cubin", c_void_p), ("cubinCrc", c_uint64))


@functools.cache
def callbacks() -> ctypes.CDLL:
    loaded = library.load_callbacks(Path(__file__).with_suffix(".c"), "Profiling a kernel")
    loaded.kg_cubins.restype, loaded.kg_end.restype = c_void_p, c_size_t
    return loaded


@contextlib.contextmanager
def subscription() -> Iterator[c_void_p]:
    try:
        with holder.subscription(callbacks().kg_on_event) as (status, subscriber):
            library.check(status, "subscribe to CUPTI")
            yield subscriber
    finally:
        callbacks().kg_forget()


@contextlib.contextmanager
def afresh() -> Iterator[None]:
    """Start CUPTI afresh, and hold its subscription. The GPU must be idle. Copies last until the end.

    CUPTI takes stock of the loaded modules only when it starts. Later it may give no samples for one that was loaded
    since, or that the Range Profiler has counted. Starting afresh also frees the subscription from torch.profiler.
    """
    cupti = library.load()
    library.check(cupti.cuptiFinalize(), "start CUPTI afresh")
    with subscription() as subscriber:
        library.check(cupti.cuptiEnableCallback(1, subscriber, _RESOURCE_DOMAIN, _MODULE_PROFILED), "watch modules")
        library.enable_hooks(subscriber, callbacks())
        yield


@contextlib.contextmanager
def launches(context: int, copied: Collection[int] = (), room_bytes: int = 0) -> Iterator[list[SeenLaunch]]:
    """Afterwards the list holds the block's kernel launches. Those numbered in `copied` come with their arguments."""
    cuda: Any = driver.library()
    calls = (c_void_p * len(_DRIVER_CALLS))(*(ctypes.cast(getattr(cuda, name), c_void_p) for name in _DRIVER_CALLS))
    flags = bytes(number in copied for number in range(max(copied, default=-1) + 1))
    found: list[SeenLaunch] = []
    rows = POINTER(_Launch)()
    callbacks().kg_begin(calls, c_void_p(context), flags, c_size_t(len(flags)), c_size_t(room_bytes))
    try:
        yield found
    finally:
        count = callbacks().kg_end(ctypes.byref(rows))
    found += map(_launch, rows[:count])


def _launch(row: _Launch) -> SeenLaunch:
    cluster = tuple(row.cluster) if any(row.cluster) else None
    launch = SeenLaunch(row.symbol.decode(), row.correlation, row.dynamic_shared_bytes, cluster, row.local_bytes)
    if row.outcome != _COPIED:
        return launch._replace(refusal=_REFUSALS.get(row.outcome))
    return launch._replace(
        arguments=tuple(ctypes.string_at(row.parameters + at, size) for at, size in row.spans[: row.spans_used]),
        copies=tuple(MemoryCopy(*copy) for copy in row.copies[: row.copies_used]),
    )


def cubins() -> dict[int, list[bytes]]:
    """Those that have been sampled, by checksum. Cubins that differ only in their kernels' names share one."""
    found, address = defaultdict(list), callbacks().kg_cubins()
    while address:
        cubin = _Cubin.from_address(address)
        query = GetCubinCrcParams(ctypes.sizeof(GetCubinCrcParams), cubin.size, cubin.bytes)
        library.check(library.load().cuptiGetCubinCrc(ctypes.byref(query)), "read a cubin's checksum")
        found[query.cubinCrc].append(ctypes.string_at(cubin.bytes, cubin.size))
        address = cubin.next
    return found
