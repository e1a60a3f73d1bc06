"""What the GPU did and which calls asked for it, as columns."""

import ctypes
import dataclasses
import functools
import re
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

KERNEL, COPY, MEMSET, CALL = range(4)
_WORDS = ("kind", "device", "stream", "correlation", "graph", "thread", "registers", "shared_bytes")
ROW = np.dtype(
    [(name, "<i8") for name in ("start_ns", "end_ns", "label", "nbytes")]
    + [(name, "<u4") for name in _WORDS]
    + [("grid", "<u4", 3), ("block", "<u4", 3)]
)
_PAGEABLE = 1 << 8
_DIRECTIONS = ("", "HtoD", "DtoH", "HtoA", "AtoH", "AtoA", "AtoD", "DtoA", "DtoD", "HtoH", "PtoP")


@dataclasses.dataclass(frozen=True)
class Activity:
    """`rows` has dtype ROW and is sorted by start. Times are CUPTI's estimate of `time.monotonic_ns()`."""

    rows: NDArray[Any] = dataclasses.field(default_factory=lambda: np.empty(0, ROW))
    labels: tuple[str, ...] = ()  # a row's "label" is an index into these
    dropped: int = 0  # records that CUPTI or the buffers had no room for
    untimed: int = 0  # records that came without a time, and are not among the rows
    pageable: frozenset[int] = frozenset()  # the correlations of copies from or to host memory that is not pinned

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, column: str) -> NDArray[Any]:
        return self.rows[column]

    @property
    def names(self) -> list[str]:
        """Each row's name: a demangled kernel, "Memcpy HtoD", "Memset", or a call such as "cudaLaunchKernel"."""
        return [self.labels[label] for label in self.rows["label"].tolist()]

    def where(self, mask: NDArray[np.bool_]) -> "Activity":
        return dataclasses.replace(self, rows=self.rows[mask])

    def kernels(self) -> "Activity":
        return self.where(self.rows["kind"] == KERNEL)


def from_raw(raw: NDArray[Any], dropped: int, name_of: Callable[[int, int], str]) -> Activity:
    """Clean the rows that the callbacks kept. `name_of(kind, label)` reads a raw label."""
    timed = (raw["start_ns"] > 0) & (raw["end_ns"] >= raw["start_ns"])
    rows = raw[timed]
    rows = rows[np.argsort(rows["start_ns"], kind="stable")]
    is_pageable = (rows["kind"] == COPY) & (rows["label"] & _PAGEABLE > 0)
    rows["label"][is_pageable] -= _PAGEABLE
    labels: dict[str, int] = {}
    for kind in np.unique(rows["kind"]).tolist():
        mask = rows["kind"] == kind
        distinct, which = np.unique(rows["label"][mask], return_inverse=True)
        indices = [labels.setdefault(name_of(kind, label), len(labels)) for label in distinct.tolist()]
        rows["label"][mask] = np.array(indices)[which]
    pageable = frozenset(rows["correlation"][is_pageable].tolist())
    return Activity(rows, tuple(labels), dropped, len(raw) - len(rows), pageable)


def copy_name(direction: int) -> str:
    return f"Memcpy {_DIRECTIONS[direction] if direction < len(_DIRECTIONS) else ''}".rstrip()


def call_name(symbol: str) -> str:
    """An API function as users write it: "cudaLaunchKernel" for "cudaLaunchKernel_ptsz_v7000"."""
    return re.sub(r"^_+|(_v\d+|_ptsz|_ptds)+$", "", symbol)


@functools.cache
def _cxx_runtime() -> ctypes.CDLL:
    return ctypes.CDLL("libstdc++.so.6")


@functools.lru_cache(maxsize=4096)
def demangle(symbol: str) -> str:
    # Without the prefix, a kernel called "f" would come back as the type "float".
    if not symbol.startswith("_Z"):
        return symbol
    try:
        runtime = _cxx_runtime()
    except OSError:
        return symbol
    runtime.__cxa_demangle.restype = ctypes.c_void_p
    if not (address := runtime.__cxa_demangle(symbol.encode(), None, None, None)):
        return symbol
    text = ctypes.string_at(address).decode(errors="replace")
    runtime.free(ctypes.c_void_p(address))
    return text
