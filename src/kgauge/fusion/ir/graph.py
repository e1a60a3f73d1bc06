"""The scalar graph: what one kernel computes for one element. Each operation comes after those that it reads."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from kgauge.runtime.dtypes import FLOAT32, DType

Line = tuple[str, int]
"""A file of the user's, and a line in it."""


APPROXIMATE = "approximate"
"""The value of an operator that goes into a 16-bit result, for which its fast form is good enough."""
ROUNDED, ROUNDED_APPROXIMATE = "rounded", "rounded approximate"
"""The values of operators that are rounded as eager would, for all their readers. Only the second has its fast form."""
PACKING = "packing"
"""The value of a bitcast that only stands for a store, so that what it reads need not be rounded as eager would."""


class Node(NamedTuple):
    op: str  # "input", "scalar", "constant", "cast", "bitcast", "reduce", or a name in OPERATORS
    dtype: DType  # what eager would give
    args: tuple[int, ...] = ()
    value: Hashable = None  # which input or scalar; a constant's int, or its float in hex; a cast's CastRule


class CastRule(NamedTuple):
    """How the arrays' library converts to a narrow float."""

    saturates: bool = False  # float8 only
    direct: bool = False  # a float64 is rounded once, not by way of float32


class Graph(NamedTuple):
    nodes: tuple[Node, ...]
    outputs: tuple[int, ...]
    lines: tuple[Line | None, ...]  # of each node

    def sources(self, op: str) -> list[DType]:
        """The dtypes of the "input" or "scalar" nodes."""
        return [node.dtype for node in self.nodes if node.op == op]


def is_narrow(dtype: DType) -> bool:
    return dtype.kind == "f" and dtype.itemsize < 4


def compute_dtype(dtype: DType) -> DType:
    return FLOAT32 if is_narrow(dtype) else dtype


def constant_value(value: int | float, dtype: DType) -> int | str:
    # Hex keeps −0 apart from 0, and makes NaN equal to itself.
    return float(value).hex() if dtype.kind == "f" else int(value)


class GraphBuilder:
    """Adds each distinct node once, so that common subexpressions are shared."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.lines: list[Line | None] = []
        self._index: dict[Node, int] = {}

    def add(self, node: Node, line: Line | None = None) -> int:
        if (index := self._index.get(node)) is None:
            index = self._index[node] = len(self.nodes)
            self.nodes.append(node)
            self.lines.append(line)
        return index

    def needed_by(self, roots: Sequence[int]) -> list[int]:
        found, pending = set(roots), list(roots)
        while pending:
            fresh = set(self.nodes[pending.pop()].args) - found
            found |= fresh
            pending += fresh
        return sorted(found)

    def sources(self, roots: Sequence[int], op: str) -> list[Any]:
        """The values of the "input" or "scalar" nodes that `roots` need."""
        return [self.nodes[index].value for index in self.needed_by(roots) if self.nodes[index].op == op]

    def copy(
        self,
        source: "GraphBuilder",
        roots: Sequence[int],
        load: Callable[[Any], int],
        reduction: Callable[[Any], Hashable] = lambda value: value,
    ) -> list[int]:
        """Add what `roots` need from another builder.

        `load` adds what stands for an input, given its value. `reduction` gives a reduce node's new value.
        """
        moved: dict[int, int] = {}
        for index in source.needed_by(roots):
            op, dtype, args, value = source.nodes[index]
            node = Node(op, dtype, tuple(moved[arg] for arg in args), reduction(value) if op == "reduce" else value)
            moved[index] = load(value) if op == "input" else self.add(node, source.lines[index])
        return [moved[root] for root in roots]

    def extract(self, outputs: Sequence[int], inputs: Sequence[Any]) -> tuple[Graph, list[Any]]:
        """The graph of `outputs` without dead nodes, numbering its inputs as listed; and its scalars' old values."""
        numbers, scalars = {value: k for k, value in enumerate(inputs)}, list[Any]()
        moved: dict[int, int] = {}
        nodes: list[Node] = []
        for index in self.needed_by(outputs):
            op, dtype, args, value = self.nodes[index]
            if op == "scalar":
                scalars.append(value)
            value = numbers[value] if op == "input" else len(scalars) - 1 if op == "scalar" else value
            moved[index] = len(nodes)
            nodes.append(Node(op, dtype, tuple(moved[arg] for arg in args), value))
        lines = tuple(self.lines[index] for index in moved)
        return Graph(tuple(nodes), tuple(moved[index] for index in outputs), lines), scalars
