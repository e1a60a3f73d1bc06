"""The space that one kernel runs over, and where each operand keeps it."""

import enum
import math
from collections.abc import Sequence
from typing import NamedTuple

from kgauge.errors import FuseError
from kgauge.runtime.arrays.view import contiguous_strides
from kgauge.runtime.dtypes import DType

MAX_RANK = 8
PACK_BYTES = 16
_INDEX_LIMIT = 2**31 - 2**20  # the last block may count this far past the end


class Access(enum.Enum):
    """How a run of elements along the fastest axis is reached. It is compiled in; sizes and strides are not."""

    FLAT = enum.auto()  # contiguous as a whole, and aligned
    SHIFTED = enum.auto()  # contiguous as a whole, and not aligned
    ROWS = enum.auto()  # contiguous within a row
    REPEATED = enum.auto()  # one value for a whole row
    SCATTERED = enum.auto()


class Operand(NamedTuple):
    name: str  # for messages: "input 1"
    dtype: DType
    strides: tuple[int, ...]
    misalignment: int  # its address modulo 16

    def misaligned(self) -> str | None:
        return f"{self.name} starts {self.misalignment} bytes past a 16-byte boundary" if self.misalignment else None


class Layout(NamedTuple):
    shape: tuple[int, ...]  # from the slowest axis to the fastest
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]

    @property
    def operands(self) -> tuple[Operand, ...]:
        return self.inputs + self.outputs

    @property
    def count(self) -> int:  # type: ignore[override]
        return math.prod(self.shape)

    @property
    def narrowest_bytes(self) -> int:
        return min(operand.dtype.itemsize for operand in self.operands)

    @property
    def vector_width(self) -> int:
        return PACK_BYTES // max(operand.dtype.itemsize for operand in self.operands)

    @property
    def index_bytes(self) -> int:
        reaches = (sum(abs(s) * (n - 1) for n, s in zip(self.shape, x.strides, strict=True)) for x in self.operands)
        return 4 if max(self.count, *reaches) < _INDEX_LIMIT else 8

    def is_flat(self, operand: Operand) -> bool:
        return operand.strides == contiguous_strides(self.shape)

    def access(self, index: int) -> Access:
        operand = self.operands[index]
        if self.is_flat(operand):
            return Access.SHIFTED if operand.misalignment else Access.FLAT
        return {1: Access.ROWS, 0: Access.REPEATED}.get(operand.strides[-1], Access.SCATTERED)

    def permuted(self, axes: Sequence[int]) -> "Layout":
        """Only these axes, in this order."""
        inputs, outputs = (
            tuple(x._replace(strides=tuple(x.strides[axis] for axis in axes)) for x in group)
            for group in (self.inputs, self.outputs)
        )
        return Layout(tuple(self.shape[axis] for axis in axes), inputs, outputs)


def simplify(layout: Layout) -> Layout:
    """Order the axes as the first output stores them, and merge those that every operand keeps together."""
    if layout.count <= 1:
        inputs, outputs = (tuple(x._replace(strides=(1,)) for x in group) for group in layout[1:])
        return Layout((layout.count,), inputs, outputs)
    leading, operands = layout.outputs[0].strides, layout.operands
    kept: list[int] = []
    extents: list[int] = []
    for axis in sorted((a for a, n in enumerate(layout.shape) if n > 1), key=lambda a: -abs(leading[a])):
        n = layout.shape[axis]
        if kept and all(x.strides[kept[-1]] == x.strides[axis] * n for x in operands):
            kept[-1], extents[-1] = axis, extents[-1] * n
        else:
            kept.append(axis)
            extents.append(n)
    if len(kept) > MAX_RANK:
        raise FuseError(
            f"Cannot fuse arrays that still have {len(kept)} dimensions after merging; the limit is {MAX_RANK}. "
            "Pass contiguous copies."
        )
    return layout.permuted(kept)._replace(shape=tuple(extents))
