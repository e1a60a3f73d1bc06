"""Finds the values that may be compared bit for bit, as a maximum is with its terms.

Two kernels may both compute such a value, so each must get the same bits. Neither approximates it or leaves it
unrounded, and a sum that it depends on is added up only once.
"""

from collections.abc import Sequence

from kgauge.fusion.ir.operators import OPERATORS, Kind
from kgauge.fusion.ir.tensors import Ref, TensorGraph, TensorNode

_EXTREMES = ("maximum", "minimum")
_MOVES = ("copy", "cast", "narrow", "assemble", "gather")


def compared_values(graph: TensorGraph, results: Sequence[Ref]) -> set[int]:
    """All that goes into a comparison of two float arrays, or into an extreme that is returned, and so may be."""
    needed, returned, found = graph.needed_by(results), {ref.node for ref in results}, set[int]()
    numbers = set[int]()  # what is computed from Python's numbers alone
    for index in needed:
        node = graph.nodes[index]
        if node.op in ("constant", "scalar") or (node.args and all(arg.node in numbers for arg in node.args)):
            numbers.add(index)
    for index in reversed(needed):
        node = graph.nodes[index]
        args = [arg.node for arg in node.args]
        is_extreme = node.op == "reduce" and node.value in _EXTREMES
        if index in returned and (node.op in _MOVES or _kind(node) is Kind.SELECT):
            returned.update(args)
        arrays = [arg for arg in args if arg not in numbers and graph.nodes[arg].dtype.kind == "f"]
        compares = _kind(node) is Kind.TEST and len(arrays) == 2
        if compares or (index in found and node.op != "call") or (index in returned and is_extreme):
            found.update(args)
    return {index for index in found if graph.nodes[index].dtype.kind == "f"}


def depends_on_order(node: TensorNode) -> bool:
    return node.op == "reduce" and node.value not in _EXTREMES


def _kind(node: TensorNode) -> Kind | None:
    return OPERATORS[node.op].kind if node.op in OPERATORS else None
