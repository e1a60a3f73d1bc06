"""Max pools as plain operators, which fuse.

torch's keep their input and 8 bytes of index for each result until the backward pass. One byte will do: the
maximum's place in its window.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from kgauge.fusion.backend.nodes import added, is_static, value_of

aten = torch.ops.aten
_DEFAULTS: tuple[Any, ...] = None, None, [], [0], [1]
_LARGEST_WINDOW = 9  # each element of one is a copy of the code that computes it

_Call = Callable[..., Any]  # runs an operator, or adds it to a graph


class _Axis(NamedTuple):
    size: int
    pooled: int
    window: int
    step: int
    pad: int
    gap: int

    @property
    def grid(self) -> int:
        """The most inputs that lie a step apart."""
        return -(-self.size // self.step)


def _windows(call: _Call, x: Any, axes: Sequence[_Axis], outside: float) -> list[Any]:
    """For each place in a window, what all the windows hold there."""
    ends = [(a.pooled - 1) * a.step + (a.window - 1) * a.gap + 1 - a.pad - a.size for a in axes]
    parts = [call(aten.constant_pad_nd.default, x, [axes[1].pad, ends[1], axes[0].pad, ends[0]], outside)]
    for dim, a in enumerate(axes, -2):
        starts, reach = range(0, a.window * a.gap, a.gap), (a.pooled - 1) * a.step + 1
        parts = [call(aten.slice.Tensor, y, dim, at, at + reach, a.step) for y in parts for at in starts]
    return parts


def max_pool(x: Any, geometry: Sequence[Sequence[int]], call: _Call = operator.call) -> tuple[Any, Any]:
    """The maxima and their places. As in torch, that is the first of equal ones, or the last NaN."""
    axes = [_Axis(*each) for each in geometry]
    parts = _windows(call, x, axes, -math.inf)
    top = functools.reduce(functools.partial(call, aten.maximum.default), parts)
    places = call(aten.zeros_like.default, top, dtype=torch.int8)
    for place, part in reversed(list(enumerate(_windows(call, x, axes, math.nan)))):
        places = call(aten.masked_fill.Scalar, places, call(aten.eq.Tensor, part, top), place)
    for place, part in enumerate(parts):
        places = call(aten.masked_fill.Scalar, places, call(aten.isnan.default, part), place)
    return call(aten.clone.default, top), places


def max_pool_backward(
    g: Any, places: Any, geometry: Sequence[Sequence[int]], channels_last: bool, call: _Call = operator.call
) -> Any:
    """Inputs that lie a step apart have the same places in their windows, so each such grid is a sum of shifts of g."""
    rows, columns = axes = [_Axis(*each) for each in geometry]
    *batch, channels = (value_of(g) if isinstance(g, torch.fx.Node) else g).shape[:-2]

    def grid(*start: int) -> Any:
        shifted = []
        for place, within in enumerate(itertools.product(range(rows.window), range(columns.window))):
            shifts = [divmod(at + a.pad - k * a.gap, a.step) for a, at, k in zip(axes, start, within, strict=True)]
            if not any(rest for _, rest in shifts):
                own = call(aten.masked_fill.Scalar, g, call(aten.ne.Scalar, places, place), 0)
                shifted.append(_shifted(call, own, axes, [shift for shift, _ in shifts]))
        terms = shifted or [_shifted(call, call(aten.zeros_like.default, g), axes, (0, 0))]
        total = functools.reduce(functools.partial(call, aten.add.Tensor), terms)
        return call(aten.permute.default, total, [0, 2, 3, 1]) if channels_last else total

    # The grids are woven together in the order of the input's memory, which a stored result then has too.
    last, sizes = -1 - channels_last, [a.grid * a.step for a in axes]
    lines = [call(aten.stack.default, [grid(i, j) for j in range(columns.step)], last) for i in range(rows.step)]
    whole = call(aten.clone.default, call(aten.stack.default, lines, last - 2), memory_format=torch.contiguous_format)
    whole = call(aten.view.default, whole, [*batch, *sizes, channels] if channels_last else [*batch, channels, *sizes])
    whole = call(aten.permute.default, whole, [0, 3, 1, 2]) if channels_last else whole
    for dim, a in enumerate(axes, -2):
        whole = call(aten.slice.Tensor, whole, dim, 0, a.size)
    return call(aten.clone.default, whole)


def _shifted(call: _Call, x: Any, axes: Sequence[_Axis], shifts: Sequence[int]) -> Any:
    """A grid's worth of it from these indexes on, with zeros where it has none."""
    sides = [(max(-n, 0), max(a.grid + n - a.pooled, 0)) for a, n in zip(axes, shifts, strict=True)]
    x = call(aten.constant_pad_nd.default, x, [*sides[1], *sides[0]])
    for dim, a, n in zip((-2, -1), axes, shifts, strict=True):
        x = call(aten.slice.Tensor, x, dim, max(n, 0), max(n, 0) + a.grid)
    return x


def replace_max_pools(graph: Any) -> None:
    """With the two functions above, which the partitioner can neither take apart nor choose to run again."""
    for node in graph.find_nodes(op="call_function", target=aten.max_pool2d_with_indices.default):
        readers = [reader for item in node.users if item.args[1] == 1 for reader in item.users]
        if any(reader.target is not aten.max_pool2d_with_indices_backward.default for reader in readers):
            continue
        if (geometry := _geometry(node)) is None:
            continue
        pooled = value_of(node)[0]
        with pooled.fake_mode:
            node.meta["val"] = pooled, torch.empty_like(pooled, dtype=torch.int8)
        node.target, node.args = max_pool, (node.args[0], geometry)
        for item in node.users:
            item.meta["val"] = value_of(node)[item.args[1]]
            item.meta.pop("tensor_meta", None)
        for reader in readers:
            channels_last = pooled.ndim == 4 and value_of(reader).stride(1) == 1
            reader.target, reader.args = max_pool_backward, (reader.args[0], reader.args[-1], geometry, channels_last)


def _geometry(node: Any) -> list[list[int]] | None:
    x, window, steps, pads, gaps = [*node.args, *_DEFAULTS[len(node.args) :]][:5]
    window, steps, pads, gaps = ([*sizes, *sizes][:2] for sizes in (window, steps or window, pads, gaps))
    if node.kwargs or any(type(n) is not int for n in (*window, *steps, *pads, *gaps)):
        return None
    if not (is_static(x) and value_of(x).is_floating_point() and value_of(x).numel()):
        return None
    if max(math.prod(window), math.prod(steps)) > _LARGEST_WINDOW:
        return None
    sizes = value_of(x).shape[-2:], value_of(node)[0].shape[-2:]
    return [list(axis) for axis in zip(*sizes, window, steps, pads, gaps, strict=True)]


def unroll_max_pools(graph: Any) -> None:
    replace_max_pools(graph)
    for node in [node for node in graph.nodes if node.target in (max_pool, max_pool_backward)]:
        before = set(graph.nodes)
        with graph.inserting_before(node):
            made = node.target(*node.args, functools.partial(added, node))
        results = {item: made[item.args[1]] for item in node.users} if node.target is max_pool else {node: made}
        for old, new in results.items():
            new.meta["val"] = value_of(old)  # which has torch's layout
            old.replace_all_uses_with(new)
        for each in reversed(graph.nodes):
            if not each.users and (each not in before or each in (node, *results)):
                graph.erase_node(each)
