"""Whether arrays share memory."""

import functools
from typing import Any

import numpy as np

from kgauge.runtime.arrays.view import ArrayView

_MAX_WORK = 100_000  # the exact question is NP-hard; past this, the answer is "they may"
_SOME_ADDRESS = 1 << 46


def may_overlap(a: ArrayView, b: ArrayView) -> bool:
    (a_low, a_high), (b_low, b_high) = a.byte_range(), b.byte_range()
    if max(a_low, b_low) >= min(a_high, b_high):
        return False
    return _share_a_byte(a._replace(pointer=0, owner=None), b._replace(pointer=b.pointer - a.pointer, owner=None))


def same_elements(a: ArrayView, b: ArrayView) -> bool:
    """Whether both put every element in the same place, so that a thread overwrites only what it has read."""
    if (a.pointer, a.shape, a.dtype.itemsize) != (b.pointer, b.shape, b.dtype.itemsize):
        return False
    return all(s == t for n, s, t in zip(a.shape, a.strides, b.strides, strict=True) if n > 1)


def may_overlap_itself(view: ArrayView) -> bool:
    reach = 1
    for stride, n in sorted((abs(stride), n) for stride, n in zip(view.strides, view.shape, strict=True) if n > 1):
        if stride < reach:
            return view.size > 0
        reach += stride * (n - 1)
    return False


class _Footprint:
    """Lets NumPy reason about addresses that it never reads."""

    def __init__(self, view: ArrayView) -> None:
        size = view.dtype.itemsize
        self.__array_interface__: dict[str, Any] = {
            "version": 3,
            "data": (_SOME_ADDRESS + view.pointer, True),
            "typestr": f"<u{size}",
            "shape": view.shape,
            "strides": tuple(stride * size for stride in view.strides),
        }


@functools.lru_cache(maxsize=256)
def _share_a_byte(a: ArrayView, b: ArrayView) -> bool:
    try:
        return bool(np.shares_memory(np.asarray(_Footprint(a)), np.asarray(_Footprint(b)), max_work=_MAX_WORK))  # type: ignore[call-overload,unused-ignore,arg-type]
    except np.exceptions.TooHardError:
        return True
