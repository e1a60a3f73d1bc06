"""Edits AOTAutograd's graphs before they are compiled: cheaper operators, and what the backward pass must be given."""

import math
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointPolicy

from kgauge.fusion.backend.nodes import added, base_of, is_static, value_of
from kgauge.fusion.backend.pools import replace_max_pools, unroll_max_pools

aten = torch.ops.aten
_ELEMENTS = 8
_SMALLEST = 512  # of the three extents. The copies' cost beside the matmul's falls with it


def rewrite(graph: Any) -> None:
    _join_inverse_roots(graph)
    unroll_max_pools(graph)
    _align_matmuls(graph)


def rewrite_joint(graph: Any) -> None:
    _save_what_is_compared(graph)
    replace_max_pools(graph)


def _save_what_is_compared(graph: Any) -> None:
    """The gradient of `amax` looks for the maximum among its terms, which it may miss if they are computed again."""
    for node in graph.find_nodes(op="call_function", target=aten.eq.Tensor):
        for term in map(base_of, node.all_input_nodes):
            while term.target in (aten.abs.default, aten._to_copy.default):
                term = base_of(term.args[0])
            if term.op == "call_function" and value_of(term).is_floating_point():
                term.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def _join_inverse_roots(graph: Any) -> None:
    """torch takes a frozen batch norm's rsqrt apart into two costly steps, which each element would repeat."""
    for node in graph.find_nodes(op="call_function", target=aten.reciprocal.default):
        if (root := node.args[0]).target is aten.sqrt.default and "batch_norm" in str(node.meta.get("original_aten")):
            node.target, node.args = aten.rsqrt.default, root.args
            if not root.users:
                graph.erase_node(root)


def _align_matmuls(graph: Any) -> None:
    """Pads large 16-bit ones to rows of whole 16 bytes, which cuBLAS's fast kernels need and 50,257 logits are not.

    The pads, and the copy that drops them, are fused with their neighbours like any other operator.
    """
    pads: dict[Any, Any] = {}
    returned = {base_of(node) for node in graph.find_nodes(op="output")[0].all_input_nodes}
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
        is_linear = not (bias or _is_transposed(left)) and _is_transposed(right)
        # Reading the weights eight times must cost less than copying the result would.
        if is_linear and not more_k and m >= 4 * k and node in returned:
            node.target = staggered_mm
            continue
        with graph.inserting_before(node):
            operands = (
                *(added(node, aten.constant_pad_nd.default, x, [0, more_n]) if more_n else x for x in bias),
                _padded(node, left, more_m, more_k, pads),
                _padded(node, right, more_k, more_n, pads),
            )
            result = added(node, node.target, *operands, **node.kwargs)
            if more_m or more_n:
                result = added(node, aten.slice.Tensor, added(node, aten.slice.Tensor, result, 0, 0, m), 1, 0, n)
                result = added(node, aten.clone.default, result, memory_format=torch.contiguous_format)
        node.replace_all_uses_with(result)
        graph.erase_node(node)


def staggered_mm(left: Any, right: Any) -> Any:
    """For a result that must have rows of an odd length. Every eighth row is aligned from the same column on."""
    n, edge = right.shape[1], 2 * _ELEMENTS
    result, period = left.new_empty(len(left), n), _ELEMENTS // math.gcd(n, _ELEMENTS)
    result[:, :edge], result[:, -edge:] = left @ right[:, :edge], left @ right[:, -edge:]
    for row in range(period):
        start = -row * n % _ELEMENTS
        columns = slice(start, start + (n // _ELEMENTS - 1) * _ELEMENTS)
        torch.mm(left[row::period], right[:, columns], out=result[row::period, columns])
    return result


def _is_transposed(node: Any) -> bool:
    return bool(value_of(node).stride(0) == 1)


def _padded(matmul: Any, node: Any, rows: int, columns: int, pads: dict[Any, Any]) -> Any:
    """A matrix and its transpose share one copy, as a gradient's two matmuls need."""
    if not rows and not columns:
        return node
    if transposed := _is_transposed(node):
        node, rows, columns = added(matmul, aten.t.default, node), columns, rows
    value = value_of(node)
    key = base_of(node), value.shape, value.stride(), value.storage_offset(), rows, columns
    if key not in pads:
        pads[key] = added(matmul, aten.constant_pad_nd.default, node, [0, columns, 0, rows])
    return added(matmul, aten.t.default, pads[key]) if transposed else pads[key]
