"""Whether one kernel can carry out all the reductions of a piece, and the part that each then plays."""

import math
from typing import NamedTuple

from kgauge.fusion.ir.layout import PACK_BYTES
from kgauge.fusion.ir.reductions import Level, Total
from kgauge.fusion.schedule.matching import MAX_ROW_WITH_PARTIALS, Reduced
from kgauge.fusion.schedule.pieces import Piece

_WARP = 32
_MAX_TOTALS, _MAX_PARTIALS = 20, 4  # they live in registers, and pass through shared memory


class Nest(NamedTuple):
    row: frozenset[int] = frozenset()  # the axes of the widest reduction; none, in a pointwise kernel
    group: int | None = None  # the one of them that shorter reductions run along
    parts: int = 0  # the shares that partial totals are left in
    apart: int = 0  # the places from one share to the next
    over_rows: bool = False  # whether those sum over the other axes, and not along the row

    def total(self, reduced: Reduced) -> Total:
        level = Level.PARTIAL if reduced.parts else Level.ROW if reduced.axes == self.row else Level.GROUP
        return Total(reduced.combiner, level)


def nesting_of(piece: Piece) -> Nest | None:
    """None if its reductions cross each other, or are too many."""
    reductions = piece.reductions()
    whole = sorted({x.axes for x in reductions if not x.parts}, key=len, reverse=True)
    partial = [(x.axes, x.parts, x.apart) for x in reductions if x.parts]
    if len(whole) > 2 or len(set(partial)) > 1 or len(reductions) > _MAX_TOTALS or len(partial) > _MAX_PARTIALS:
        return None
    if not whole:
        return Nest(partial[0][0], None, *partial[0][1:]) if partial else Nest()
    row, group = whole[0], min(whole[1]) if whole[1:] else None
    if group is not None and not (whole[1] == {group} < row and _fits_a_warp(piece, group)):
        return None
    if not partial:
        return Nest(row, group)
    axes, parts, apart = partial[0]
    fits = axes == set(range(len(piece.box))) - row and math.prod(piece.box[a] for a in row) <= MAX_ROW_WITH_PARTIALS
    return Nest(row, group, parts, apart, over_rows=True) if fits else None


def _fits_a_warp(piece: Piece, axis: int) -> bool:
    """A group is combined by shuffles alone, with one pack in each lane."""
    size = piece.box[axis]
    moving = [x.dtype.itemsize for x in piece.loads() if x.place.strides[axis] or x.gathers]
    moving += [x.dtype.itemsize for x in piece.writes if x.place.strides[axis]]
    return not size & (size - 1) and size * max(moving, default=PACK_BYTES) <= _WARP * PACK_BYTES
