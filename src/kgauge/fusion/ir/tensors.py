"""The tensor IR: arrays with shapes, each computed from strided views of earlier ones.

A node's elements have places, as if it were in memory, and a `Ref` reaches them by strides and an offset. That is the
libraries' own model of a view, so slices, transposes, broadcasts and reshapes need no node.

| Node | Its args | Its value |
|---|---|---|
| input | | The argument's position |
| scalar, constant | | The scalar's number; an int, or a float in hex |
| iota | | None. Each element is its own place |
| random | The seed | The stream's number. Each element is 32 random bits |
| copy, cast, bitcast, or a name in OPERATORS | Operands of its own shape | A cast's CastRule |
| assemble | What is written, in order | A `Region` for each. This is cat, pad, and any write to part of an array |
| gather | The source at index 0, then the indexes | An `IndexRule` for each index |
| reduce | What is combined: the node's own axes, then the reduced ones | One of COMBINERS |
| partials | As for reduce. Its first axis counts shares of the work, which a reduce node completes | The same |
| call | Operands of any shape | A `LibraryCall`, and which of its results this is |
"""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from kgauge.fusion.ir.graph import Line
from kgauge.fusion.ir.layout import Outside
from kgauge.fusion.ir.operators import OPERATORS
from kgauge.fusion.ir.views import Shape
from kgauge.runtime.dtypes import DType

ELEMENTWISE = frozenset(("copy", "cast", "bitcast", *OPERATORS))


class Ref(NamedTuple):
    node: int
    shape: Shape
    strides: Shape
    offset: int = 0

    def broadcast(self, shape: Shape) -> "Ref":
        if shape == self.shape:
            return self
        kept = (stride if n != 1 else 0 for n, stride in zip(self.shape, self.strides, strict=True))
        return Ref(self.node, shape, (*[0] * (len(shape) - len(self.shape)), *kept), self.offset)


class Region(NamedTuple):
    """The places that one arg of an assemble node goes to. No two of its elements share one."""

    strides: Shape
    offset: int


class IndexRule(NamedTuple):
    extent: int
    stride: int  # in the source, for each step of the index
    outside: Outside


@dataclasses.dataclass(frozen=True, eq=False)
class LibraryCall:
    """An operation that the arrays' library carries out itself, between kernels."""

    name: str
    run: Callable[[Sequence[Any], Sequence[Any]], Sequence[Any]]  # takes the operands, and the fused call's arguments


class TensorNode(NamedTuple):
    op: str
    dtype: DType  # what eager would give
    shape: Shape = ()
    strides: Shape = ()  # without gaps, unless it is an input or was written into one
    args: tuple[Ref, ...] = ()
    value: Any = None  # hashable


def span(shape: Shape, strides: Shape, offset: int = 0) -> range:
    """From the lowest place of a view to its highest."""
    reach = [(n - 1) * stride for n, stride in zip(shape, strides, strict=True)]
    low, high = sum(step for step in reach if step < 0), sum(step for step in reach if step > 0)
    return range(offset + low, offset + high + 1) if math.prod(shape) else range(0)


class TensorGraph:
    """Adds each distinct node once, so that common subexpressions are shared."""

    def __init__(self) -> None:
        self.nodes: list[TensorNode] = []
        self.lines: list[Line | None] = []
        self.originals: dict[int, int] = {}  # for a node that computes some elements of another again: that one
        self._index: dict[TensorNode, int] = {}

    def add(self, node: TensorNode, line: Line | None = None) -> Ref:
        if (index := self._index.get(node)) is None:
            index = self._index[node] = len(self.nodes)
            self.nodes.append(node)
            self.lines.append(line)
        return Ref(index, node.shape, node.strides)

    def dtype(self, ref: Ref) -> DType:
        return self.nodes[ref.node].dtype

    def needed_by(self, roots: Sequence[Ref]) -> list[int]:
        found = {ref.node for ref in roots}
        pending = list(found)
        while pending:
            fresh = {ref.node for ref in self.nodes[pending.pop()].args} - found
            found |= fresh
            pending += fresh
        return sorted(found)

    def totals(self, among: Sequence[int]) -> set[int]:
        """The reduce nodes, and what is computed from one without growing, such as a norm's scale."""
        found: set[int] = set()
        for index in among:
            node = self.nodes[index]
            sizes = {math.prod(self.nodes[arg.node].shape) for arg in node.args if arg.node in found}
            if node.op == "reduce" or (node.op in ELEMENTWISE and math.prod(node.shape) in sizes):
                found.add(index)
        return found

    def replaced(self, nodes: Mapping[int, TensorNode]) -> "TensorGraph":
        """A copy with other nodes in these places."""
        graph = TensorGraph()
        graph.nodes, graph.lines = [nodes.get(index, node) for index, node in enumerate(self.nodes)], list(self.lines)
        graph.originals = self.originals
        return graph

    def arguments_read(self, roots: Sequence[Ref]) -> set[Any]:
        return {self.nodes[index].value for index in self.needed_by(roots) if self.nodes[index].op == "input"}
