"""The views that NumPy and CuPy take, as maps between indexes."""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from kgauge.errors import InputError

Shape = tuple[int, ...]
_NEW_AXIS = (0, 0)


class View(NamedTuple):
    """Moving along axis i of the view moves `axes[i][1]` places along axis `axes[i][0]` of its source."""

    shape: Shape
    axes: tuple[tuple[int, int], ...]
    starts: tuple[int, ...]  # the source's index of the view's first element

    def strides(self, source: Sequence[int]) -> tuple[int, ...]:
        return tuple(step and step * source[axis] for axis, step in self.axes)

    def offset(self, source: Sequence[int]) -> int:
        return sum(map(operator.mul, self.starts, source))


def permute(shape: Shape, order: Sequence[int]) -> View:
    order = [normalise_axis(axis, len(shape)) for axis in order]
    if sorted(order) != list(range(len(shape))):
        raise InputError(f"{tuple(order)} is not a permutation of {len(shape)} axes.")
    return View(tuple(shape[axis] for axis in order), tuple((axis, 1) for axis in order), (0,) * len(shape))


def swap(shape: Shape, first: int, second: int) -> View:
    order = list(range(len(shape)))
    order[first], order[second] = order[second], order[first]
    return permute(shape, order)


def broadcast_shapes(shapes: Sequence[Shape]) -> Shape:
    rank = max(map(len, shapes), default=0)
    result = []
    for extents in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
        sizes = set(extents) - {1}
        if len(sizes) > 1:
            listed = " and ".join(map(str, dict.fromkeys(shapes)))
            raise InputError(f"The shapes {listed} do not broadcast. From the right, extents must match or be 1.")
        result.append(sizes.pop() if sizes else 1)
    return tuple(result)


def broadcast(shape: Shape, target: Shape) -> View:
    if broadcast_shapes([shape, target]) != target:
        raise InputError(f"The shape {shape} does not broadcast to {target}.")
    added = len(target) - len(shape)
    kept = tuple((axis, 1) if n == target[added + axis] else _NEW_AXIS for axis, n in enumerate(shape))
    return View(target, (_NEW_AXIS,) * added + kept, (0,) * len(shape))


def reshaped_strides(shape: Shape, strides: Shape, target: Shape) -> Shape | None:
    """Those of a view in another shape, in C order. None if the elements would have to be copied."""
    runs: list[tuple[int, int]] = []  # from the fastest: stretches of elements that are evenly spaced
    for n, stride in ((n, stride) for n, stride in zip(shape[::-1], strides[::-1], strict=True) if n != 1):
        runs.append((runs[-1][0] * n, runs.pop()[1]) if runs and stride == math.prod(runs[-1]) else (n, stride))
    found, left, step = [], 1, 1
    for n in reversed(target):
        if left == 1 and n != 1 and runs:
            left, step = runs.pop(0)
        if n == 0 or left % n:
            return None
        found.append(step)
        left, step = left // n, step * n
    return tuple(found[::-1])


def basic_index(shape: Shape, index: tuple[Any, ...]) -> View:
    """`index` holds integers, slices, None and at most one Ellipsis."""
    skipped = len(shape) - sum(item is not None and item is not ... for item in index)
    if skipped < 0 or sum(item is ... for item in index) > 1:
        raise InputError(f"There are too many indexes for the shape {shape}.")
    at = index.index(...) if ... in index else len(index)
    extents: list[int] = []
    axes: list[tuple[int, int]] = []
    starts: list[int] = []
    for item in (*index[:at], *[slice(None)] * skipped, *index[at + 1 :]):
        if item is None:
            extents.append(1)
            axes.append(_NEW_AXIS)
        elif isinstance(item, slice):
            chosen = range(shape[len(starts)])[item]
            extents.append(len(chosen))
            axes.append((len(starts), chosen.step))
            starts.append(chosen.start if chosen else 0)
        else:
            starts.append(normalise_axis(item, shape[len(starts)]))
    return View(tuple(extents), tuple(axes), tuple(starts))


def narrow(shape: Shape, axis: int, part: slice | int) -> View:
    return basic_index(shape, (*[slice(None)] * normalise_axis(axis, len(shape)), part))


def normalise_axis(axis: int, count: int) -> int:
    if not -count <= operator.index(axis) < count:
        raise InputError(f"The index {axis} is out of range for an extent of {count}.")
    return operator.index(axis) % count


def axis_order(shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    """From the slowest axis to the fastest. An axis of extent 1 shares its stride with the one outside it."""
    return sorted(range(len(shape)), key=lambda axis: (-abs(strides[axis]), shape[axis] <= 1))
