"""Swaps operators in one of AOTAutograd's graphs for others that give the same sooner."""

import functools
import math
from typing import Any

import torch

from kgauge.fusion.backend.nodes import base_of, is_static, tensors_of, value_of

aten = torch.ops.aten
_ELEMENTS = 8
_SMALLEST = 512  # of the three extents. The copies' cost beside the matmul's falls with it
_POOL_DEFAULTS: tuple[Any, ...] = None, None, [], [0], [1]
_LARGEST_WINDOW = 9  # each element of one is a copy of the code that computes it


def rewrite(graph: Any) -> None:
    _join_inverse_roots(graph)
    _unroll_max_pools(graph)
    _align_matmuls(graph)


def _join_inverse_roots(graph: Any) -> None:
    """torch takes a frozen batch norm's rsqrt apart into two costly steps, which each element would repeat."""
    for node in graph.find_nodes(op="call_function", target=aten.reciprocal.default):
        if (root := node.args[0]).target is aten.sqrt.default and "batch_norm" in str(node.meta.get("original_aten")):
            node.target, node.args = aten.rsqrt.default, root.args
            if not root.users:
                graph.erase_node(root)


def _unroll_max_pools(graph: Any) -> None:
    """torch writes 8 bytes of index for each result. Where none is read, a maximum of slices will do, and fuses."""
    for node in graph.find_nodes(op="call_function", target=aten.max_pool2d_with_indices.default):
        x, window, steps, pads, gaps = [*node.args, *_POOL_DEFAULTS[len(node.args) :]][:5]
        window, steps, pads, gaps = ([*sizes, *sizes][:2] for sizes in (window, steps or window, pads, gaps))
        read = [user for user in node.users if user.users]
        if [user.args[1] for user in read] != [0] or not is_static(x) or not value_of(x).is_floating_point():
            continue
        if node.kwargs or any(type(n) is not int for n in (*window, *steps, *pads, *gaps)):
            continue
        if math.prod(window) > _LARGEST_WINDOW:
            continue
        pooled, added = value_of(node)[0], functools.partial(_added, node)
        with graph.inserting_before(node):
            reaches = [(n - 1) * step + 1 for n, step in zip(pooled.shape[-2:], steps, strict=True)]
            ends = [reaches[k] + (window[k] - 1) * gaps[k] - pads[k] - value_of(x).shape[k - 2] for k in (0, 1)]
            parts = [added(aten.constant_pad_nd.default, x, [pads[1], ends[1], pads[0], ends[0]], -math.inf)]
            for k in (0, 1):
                starts = range(0, window[k] * gaps[k], gaps[k])
                parts = [
                    added(aten.slice.Tensor, y, k - 2, at, at + reaches[k], steps[k]) for y in parts for at in starts
                ]
            result = added(aten.clone.default, functools.reduce(functools.partial(added, aten.maximum.default), parts))
        result.meta["val"] = pooled
        read[0].replace_all_uses_with(result)
        for spent in (*node.users, node):
            graph.erase_node(spent)


def _align_matmuls(graph: Any) -> None:
    """Pads large 16-bit ones to rows of whole 16 bytes, which cuBLAS's fast kernels need and 50,257 logits are not.

    The pads, and the copy that drops them, are fused with their neighbours like any other operator.
    """
    pads: dict[Any, Any] = {}
    for node in [node for node in graph.nodes if node.target in (aten.mm.default, aten.addmm.default)]:
        *bias, left, right = node.args
        if not all(map(is_static, node.args)) or value_of(node).element_size() != 2:
            continue
        (m, k), n = value_of(left).shape, value_of(right).shape[1]
        if min(m, k, n) < _SMALLEST or any(value_of(x).shape != (n,) for x in bias):
            continue
        # Only an extent that is the fastest of some matrix counts.
        more_m = -m % _ELEMENTS * _is_transposed(left)
        more_k = -k % _ELEMENTS * (not _is_transposed(left) or _is_transposed(right))
        more_n = -n % _ELEMENTS
        if not (more_m or more_k or more_n):
            continue
        with graph.inserting_before(node):
            operands = (
                *(_added(node, aten.constant_pad_nd.default, x, [0, more_n]) if more_n else x for x in bias),
                _padded(node, left, more_m, more_k, pads),
                _padded(node, right, more_k, more_n, pads),
            )
            result = _added(node, node.target, *operands, **node.kwargs)
            if more_m or more_n:
                result = _added(node, aten.slice.Tensor, _added(node, aten.slice.Tensor, result, 0, 0, m), 1, 0, n)
                result = _added(node, aten.clone.default, result, memory_format=torch.contiguous_format)
        node.replace_all_uses_with(result)
        graph.erase_node(node)


def _is_transposed(node: Any) -> bool:
    return bool(value_of(node).stride(0) == 1)


def _padded(matmul: Any, node: Any, rows: int, columns: int, pads: dict[Any, Any]) -> Any:
    """A matrix and its transpose share one copy, as a gradient's two matmuls need."""
    if not rows and not columns:
        return node
    if transposed := _is_transposed(node):
        node, rows, columns = _added(matmul, aten.t.default, node), columns, rows
    value = value_of(node)
    key = base_of(node), value.shape, value.stride(), value.storage_offset(), rows, columns
    if key not in pads:
        pads[key] = _added(matmul, aten.constant_pad_nd.default, node, [0, columns, 0, rows])
    return _added(matmul, aten.t.default, pads[key]) if transposed else pads[key]


def _added(replaced: Any, target: Any, *args: Any, **kwargs: Any) -> Any:
    """A node with the line of the one that it helps to replace."""
    node = replaced.graph.call_function(target, args, kwargs)
    with tensors_of(replaced)[0].fake_mode:
        node.meta["val"] = target(*torch.fx.map_arg(args, value_of), **kwargs)
    node.stack_trace = replaced.stack_trace
    return node
