"""Tensor maps for TMA, and the hardware's rules for them. Both platforms apply the same rules."""

import math
from typing import NamedTuple

from kgauge.errors import InputError

TENSOR_MAP_BYTES = 128
MAX_RANK = 5
MAX_EXTENT = 1 << 32
MAX_STRIDE_BYTES = 1 << 40
MAX_BOX_EXTENT = 256
GLOBAL_ALIGNMENT = 16


class TensorMapSpec(NamedTuple):
    """Axes are listed from the fastest to the slowest, as the driver lists them."""

    pointer: int
    itemsize: int
    extents: tuple[int, ...]
    stride_bytes: tuple[int, ...]  # of every axis but the fastest
    box: tuple[int, ...]

    @property
    def box_bytes(self) -> int:
        return math.prod(self.box) * self.itemsize

    def broken_rule(self) -> str | None:
        """Why the hardware would refuse this map, if it would."""
        if not 1 <= len(self.extents) <= MAX_RANK:
            return f"its rank is {len(self.extents)}, and must be 1 to {MAX_RANK}"
        if len(self.box) != len(self.extents):
            return f"the box has {len(self.box)} axes and the array has {len(self.extents)}"
        if self.itemsize not in (1, 2, 4, 8):
            return f"its elements have {self.itemsize} bytes, and must have 1, 2, 4 or 8"
        if self.pointer % GLOBAL_ALIGNMENT:
            return f"it starts {self.pointer % GLOBAL_ALIGNMENT} bytes past a 16-byte boundary"
        if not all(1 <= extent <= MAX_EXTENT for extent in self.extents):
            return "each extent must be 1 to 2³²"
        for stride in self.stride_bytes:
            if stride % GLOBAL_ALIGNMENT or not 0 <= stride < MAX_STRIDE_BYTES:
                return f"a stride of {stride} bytes is not a multiple of 16 from 0 to 2⁴⁰"
        if not all(1 <= extent <= MAX_BOX_EXTENT for extent in self.box):
            return f"each box extent must be 1 to {MAX_BOX_EXTENT}"
        if self.box[0] * self.itemsize % GLOBAL_ALIGNMENT:
            return f"a row of the box has {self.box[0] * self.itemsize} bytes, which is no multiple of 16"
        return None

    def check(self) -> None:
        if reason := self.broken_rule():
            raise InputError(f"Cannot make a tensor map: {reason}. Pad or copy the array, or change the box.")
