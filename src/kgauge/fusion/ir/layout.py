"""The space that one kernel runs over, and where each operand keeps it."""

import enum
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kgauge.errors import FuseError
from kgauge.runtime.arrays.view import contiguous_strides
from kgauge.runtime.dtypes import DType

MAX_RANK = 8
PACK_BYTES = 16
_INDEX_LIMIT = 2**31 - 2**24  # the last block may count this far past the end


class Access(enum.Enum):
    """How a run of elements along the fastest axis is reached. It is compiled in; sizes and strides are not."""

    FLAT = enum.auto()  # contiguous as a whole, and aligned
    SHIFTED = enum.auto()  # contiguous as a whole, and not aligned
    ROWS = enum.auto()  # contiguous within a row
    REPEATED = enum.auto()  # one value for a whole row
    UNIFORM = enum.auto()  # one value for a whole pack, which it therefore need not fit into
    SCATTERED = enum.auto()


class Outside(enum.IntEnum):
    """What an index does that is not within its extent."""

    FAILS = enum.auto()  # it ends the kernel
    WRAPS = enum.auto()  # a negative one counts from the end first
    CLAMPS = enum.auto()  # it reads the nearest element


class Operand(NamedTuple):
    name: str  # for messages: "input 1"
    dtype: DType
    strides: tuple[int, ...]
    misalignment: int  # its address modulo 16
    source: str = "memory"  # or computed from addresses: "iota", "random", or "counting" (an iota's first lane alone)
    gathers: tuple[tuple[int, int], ...] = ()  # one of the layout's indexes, and the stride that its value moves by
    limit: int = 0  # for an index: the extent that it must lie within
    outside: Outside = Outside.FAILS  # for an index
    single: bool = False  # in a kernel that reduces: whether it moves one element at a time, and never as a pack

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
        packed = (x.dtype.itemsize for x in self.operands if not self._is_uniform(x, widest))
        return PACK_BYTES // max(packed, default=PACK_BYTES)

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
        if operand.single:
            return Access.UNIFORM
        if self.is_flat(operand):
            return Access.SHIFTED if operand.misalignment else Access.FLAT
        if any(self.indexes[j].strides[-1] for j, _ in operand.gathers):
            return Access.SCATTERED
        if operand.strides[-1] == 0 and self._is_uniform(operand, self._widest_streamed()):
            return Access.UNIFORM
        return {1: Access.ROWS, 0: Access.REPEATED}.get(operand.strides[-1], Access.SCATTERED)

    def _widest_streamed(self) -> int:
        streamed = (x for x in self.operands if (x.strides[-1] or x.gathers) and not x.single)
        return max((x.dtype.itemsize for x in streamed), default=PACK_BYTES)

    def _is_uniform(self, operand: Operand, widest: int) -> bool:
        """A scale for each row counts too, where it would narrow the packs and no pack straddles two rows."""
        if operand.single or operand.strides[-1] or operand.gathers:
            return operand.single
        return not any(operand.strides) or (
            operand.dtype.itemsize > widest and self.shape[-1] * widest % PACK_BYTES == 0
        )

    def moves_along(self, operand: Operand) -> set[int]:
        """The axes along which its place changes, by its own strides or by its indexes'."""
        owners = (operand, *(self.indexes[j] for j, _ in operand.gathers))
        return {axis for x in owners for axis, stride in enumerate(x.strides) if stride}

    def packs_are_aligned(self, width: int) -> bool:
        """Whether each whole pack is one aligned access."""

        def is_aligned(k: int, x: Operand) -> bool:
            if self.access(k) is Access.UNIFORM:
                return True
            if self.access(k) is Access.REPEATED:
                return self.shape[-1] % width == 0
            steps = (self.shape[-1], *x.strides[:-1], *(stride for _, stride in x.gathers))
            rows_fit = self.access(k) is Access.ROWS and all(n % width == 0 for n in steps)
            return (self.is_flat(x) or rows_fit) and x.misalignment % (width * x.dtype.itemsize) == 0

        return width == 1 or all(itertools.starmap(is_aligned, enumerate(self.operands)))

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
    return regrouped(layout, range(len(layout.shape)), leading=layout.outputs[0])


def regrouped(layout: Layout, *classes: Iterable[int], leading: Operand) -> Layout:
    """One class of axes after another. Within each they are ordered as `leading` stores them, and merged."""
    operands = layout.addressed
    kept: list[int] = []
    extents: list[int] = []
    for axes in classes:
        start = len(kept)
        for axis in sorted((a for a in axes if layout.shape[a] > 1), key=lambda a: -abs(leading.strides[a])):
            n = layout.shape[axis]
            if kept[start:] and all(x.strides[kept[-1]] == x.strides[axis] * n for x in operands):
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
