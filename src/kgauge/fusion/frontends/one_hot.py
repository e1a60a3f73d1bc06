"""Finds rows that hold one value in one place and another in all the rest, such as the gradient of a label's score.

Their sum needs no pass over the row.
"""

import functools
from typing import NamedTuple

from kgauge.fusion.frontends.expressions import Elements
from kgauge.fusion.frontends.frontend import Spec
from kgauge.fusion.frontends.traced import Traced
from kgauge.fusion.frontends.tracing import MAX_PICKED_DEPTH, Tracer
from kgauge.fusion.ir.tensors import Ref
from kgauge.runtime import dtypes


class OneHot(NamedTuple):
    place: Traced  # which may lie outside the row
    picked: Traced
    others: Traced


def one_hot_rows(trace: Tracer, source: Ref, axes: tuple[int, ...], spec: Spec) -> OneHot | None:
    """`spec` has one element for each row."""
    masks = {ref: index for ref, (own, index) in trace.picks.items() if (own, ref.shape) == (axes, source.shape)}
    elements, met = Elements(trace, spec), set[Ref]()

    @functools.cache
    def given(ref: Ref, is_picked: bool, depth: int) -> Ref | None:
        if not any(ref.strides[axis] for axis in axes):
            return ref._replace(shape=spec.shape)
        if ref in masks:
            met.add(ref)
            return trace.number(is_picked, dtypes.BOOL, fixed=True)
        operands = trace.operands_of(ref) if depth < MAX_PICKED_DEPTH else []
        found = [value for operand in operands if (value := given(operand, is_picked, depth + 1))]
        node = trace.graph.nodes[ref.node]
        return elements.node(node.op, node.dtype, *found, value=node.value) if 0 < len(found) == len(operands) else None

    if not masks or not (picked := given(source, True, 0)) or not (others := given(source, False, 0)) or len(met) != 1:
        return None
    return OneHot(
        masks[met.pop()], *(trace.holding(elements.node("copy", spec.dtype, x), spec) for x in (picked, others))
    )
