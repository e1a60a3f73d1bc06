"""`TensorMap`: an array as a kernel's TMA descriptor."""

from collections.abc import Sequence
from typing import Any

from kgauge.errors import InputError
from kgauge.runtime.arrays.libraries import view_of
from kgauge.runtime.tma import TensorMapSpec


class TensorMap:
    """Describes `array` to TMA, in boxes of shape `box`. A kernel takes it as `const __grid_constant__ kg::TensorMap`.

    `box` lists axes in the array's own order. The last axis must be contiguous.
    """

    def __init__(self, array: Any, box: Sequence[int]) -> None:
        self._view = view = view_of(array)
        if view.shape and view.shape[-1] > 1 and view.strides[-1] != 1:
            raise InputError("Cannot make a tensor map: the last axis is not contiguous. Pass a contiguous copy.")
        size = view.dtype.itemsize
        stride_bytes = tuple(stride * size for stride in reversed(view.strides[:-1]))
        self._spec = TensorMapSpec(view.pointer, size, view.shape[::-1], stride_bytes, tuple(map(int, box))[::-1])
        self._spec.check()
        self._array = array

    @property
    def box_bytes(self) -> int:
        """What one copy moves, and so what its mbarrier must expect."""
        return self._spec.box_bytes
