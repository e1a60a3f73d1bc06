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
    UNIFORM = enum.auto()  # one value for a whole pack, which it therefore need not fit into
    SCATTERED = enum.auto()


class Operand(NamedTuple):
    name: str  # for messages: "input 1"
    dtype: DType
    strides: tuple[int, ...]
    misalignment: int  # its address modulo 16
    source: str = "memory"  # or "iota" or "random", whose elements are computed from their addresses
    gathers: tuple[tuple[int, int], ...] = ()  # one of the layout's indexes, and the stride that its value moves by
    limit: int = 0  # for an index: the extent that it must lie within
    wraps: bool = False  # for an index: whether a negative one counts from the end

    def unlike_memory(self) -> str | None:
        """Why a copy engine cannot read it."""
        if self.gathers or self.source != "memory":
            return f"{self.name} is {'gathered' if self.gathers else 'not in memory'}"
        return None

    def misaligned(self) -> str | None:
        return f"{self.name} starts {self.misalignment} bytes past a 16-byte boundary" if self.misalignment else None


class Layout(NamedTuple):
    shape: tuple[int, ...]  # from the slowest axis to the fastest
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    indexes: tuple[Operand, ...] = ()  # what gathers read to find their inputs; and last the seed, if any is random

    @property
    def operands(self) -> tuple[Operand, ...]:
        return self.inputs + self.outputs

    @property
    def addressed(self) -> tuple[Operand, ...]:
        return self.inputs + self.outputs + self.indexes

    @property
    def count(self) -> int:  # type: ignore[override]
        return math.prod(self.shape)

    @property
    def narrowest_bytes(self) -> int:
        return min(operand.dtype.itemsize for operand in self.operands)

    @property
    def vector_width(self) -> int:
        widest = self._widest_streamed()
        return PACK_BYTES // max(x.dtype.itemsize for x in self.operands if not self._is_uniform(x, widest))

    @property
    def index_bytes(self) -> int:
        reaches = (
            sum(abs(s) * (n - 1) for n, s in zip(self.shape, x.strides, strict=True))
            + sum(abs(stride) * self.indexes[j].limit for j, stride in x.gathers)
            for x in self.addressed
        )
        limits = (x.limit for x in self.indexes)
        return 4 if max(self.count, *reaches, *limits) < _INDEX_LIMIT else 8

    def is_flat(self, operand: Operand) -> bool:
        return operand.strides == contiguous_strides(self.shape) and not operand.gathers

    def access(self, index: int) -> Access:
        operand = self.addressed[index]
        if self.is_flat(operand):
            return Access.SHIFTED if operand.misalignment else Access.FLAT
        if any(self.indexes[j].strides[-1] for j, _ in operand.gathers):
            return Access.SCATTERED
        if operand.strides[-1] == 0 and self._is_uniform(operand, self._widest_streamed()):
            return Access.UNIFORM
        return {1: Access.ROWS, 0: Access.REPEATED}.get(operand.strides[-1], Access.SCATTERED)

    def _widest_streamed(self) -> int:
        return max(x.dtype.itemsize for x in self.operands if x.strides[-1] or x.gathers)

    def _is_uniform(self, operand: Operand, widest: int) -> bool:
        """A scale for each row counts too, where it would narrow the packs and no pack straddles two rows."""
        if operand.strides[-1] or operand.gathers:
            return False
        return not any(operand.strides) or (
            operand.dtype.itemsize > widest and self.shape[-1] * widest % PACK_BYTES == 0
        )

    def permuted(self, axes: Sequence[int]) -> "Layout":
        """Only these axes, in this order."""
        groups = (
            tuple(x._replace(strides=tuple(x.strides[axis] for axis in axes)) for x in group) for group in self[1:]
        )
        return Layout(tuple(self.shape[axis] for axis in axes), *groups)


def simplify(layout: Layout) -> Layout:
    """Order the axes as the first output stores them, and merge those that every operand keeps together."""
    if layout.count <= 1:
        return Layout((layout.count,), *(tuple(x._replace(strides=(1,)) for x in group) for group in layout[1:]))
    leading, operands = layout.outputs[0].strides, layout.addressed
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
