"""Fits a reduction into the box of a kernel that reads it, and says which ones are too long for one kernel.

Where a kernel reads one total for a whole run of positions, as a norm does, that run's threads can compute the total.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from kgauge.fusion.ir.affine import Affine, Remap, factored
from kgauge.fusion.ir.tensors import TensorNode
from kgauge.fusion.ir.views import Shape
from kgauge.fusion.schedule.base import ceil_div
from kgauge.runtime.device import DeviceInfo

MAX_UNROLLED = 4
"""So many terms are written out side by side, as the two halves of a row are in RoPE."""
MAX_ROW_WITH_PARTIALS = 16_384
"""A thread keeps a total for each of its columns, so the row must fit into one block's registers."""
_ONE_BLOCK = 32_768  # the elements that a block gets through in about the time of a launch
_CLUSTER, _TILE_COLUMNS = 8, 64

Run = tuple[int, int]
"""An extent, and its stride."""


class Reduced(NamedTuple):
    """The value of a "reduce" node in a piece."""

    node: int  # of the tensor graph
    combiner: str
    mask: Affine  # its strides are not zero along the axes that are combined
    parts: int  # the shares that it is left in; 0 if it is completed
    apart: int  # the places from one share to the next

    @property
    def axes(self) -> frozenset[int]:
        return frozenset(axis for axis, stride in enumerate(self.mask.strides) if stride)

    def remapped(self, remap: Remap) -> "Reduced":
        return self._replace(mask=Affine(0, tuple(int(bool(stride)) for stride in remap.of(self.mask).strides)))


class Match(NamedTuple):
    """How a reduction's terms lie in a box: each position holds one term at each offset."""

    runs: tuple[Run, ...]  # from the slowest. They go onto the box's axes
    offsets: tuple[int, ...]


def runs_of(node: TensorNode) -> list[Run]:
    """The reduced axes from the slowest to the fastest, with neighbours joined."""
    (arg,), kept = node.args, len(node.shape) - (node.op == "partials")
    runs: list[Run] = []
    for n, stride in sorted(zip(arg.shape[kept:], arg.strides[kept:], strict=True), key=lambda run: -abs(run[1])):
        if n > 1:
            runs.append((n * runs.pop()[0] if runs and runs[-1][1] == n * stride else n, stride))
    return runs


def length_of(runs: Sequence[Run]) -> int:
    return math.prod(n for n, _ in runs)


def unrolled(runs: Sequence[Run]) -> Match:
    return Match((), tuple(map(sum, itertools.product(*([k * stride for k in range(n)] for n, stride in runs)))))


def matched(runs: Sequence[Run], positions: int, step: int) -> Match | None:
    """For so many positions, the fastest of which write `step` places apart."""
    count, rest = divmod(length_of(runs), positions)
    if rest or not 0 < count <= MAX_UNROLLED:
        return None
    interleaved = step == count
    at = len(runs) - 1 if interleaved else 0
    n, stride = runs[at]
    if n % count:
        return None
    left, apart = ((n // count, stride * count), stride) if interleaved else ((n // count, stride), n // count * stride)
    kept = (run for run in (*runs[:at], left, *runs[at + 1 :]) if run[0] > 1)
    return Match(tuple(kept), tuple(k * apart for k in range(count)))


def laid_onto(runs: Sequence[Run], box: Shape, axes: Sequence[int]) -> Affine | None:
    """A term's place at each position. The axes go from the slowest to the fastest. It may raise `Split`."""
    strides, left = [0] * len(box), list(runs)
    for axis in reversed(axes):
        n, stride = left.pop()
        if n % box[axis]:
            if box[axis] % n:
                return None
            raise factored(box, axis, n)
        strides[axis] = stride
        left += [(n // box[axis], stride * box[axis])] * (n > box[axis])
    return Affine(0, tuple(strides))


def shares(node: TensorNode, row_lengths: set[tuple[int, int]], device: DeviceInfo) -> int:
    """Into how many shares a reduction is split, which a second kernel then combines. 0 if it is not.

    `row_lengths` are those of the reductions along the fastest axis, each after its number of rows.
    """
    length, count, blocks = length_of(runs_of(node)), math.prod(node.shape), 2 * device.sm_count
    if length <= MAX_UNROLLED or not count:
        return 0
    if is_along_rows(node):
        cluster = _CLUSTER if device.has_clusters else 1
        if length <= _ONE_BLOCK * cluster or count * cluster >= blocks:
            return 0
        return min(ceil_div(2 * blocks, count), length // (_ONE_BLOCK // 4))
    if (length, count) in row_lengths and count <= MAX_ROW_WITH_PARTIALS:  # a weight's gradient: the rows' kernel sums
        return max(min(blocks, length, length * count // 4096), 2)
    tiles = ceil_div(count, _TILE_COLUMNS)
    if tiles >= blocks or length * min(count, _TILE_COLUMNS) <= _ONE_BLOCK:
        return 0
    wide_tiles = ceil_div(count, 4 * _TILE_COLUMNS)
    return max(min(ceil_div(2 * blocks, wide_tiles), length * count // wide_tiles // (_ONE_BLOCK // 4), 512), 2)


def is_along_rows(node: TensorNode) -> bool:
    """Whether neighbours in memory go into the same total."""
    (arg,), kept = node.args, len(node.shape)
    steps = [(abs(stride), axis < kept) for axis, stride in enumerate(arg.strides) if stride and arg.shape[axis] > 1]
    return not min(steps, default=(0, False))[1]
