"""The one IR: a list of elementwise operations, each after those that it reads. It knows no shapes."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from kgauge.runtime.dtypes import FLOAT32, DType


class Node(NamedTuple):
    op: str  # "input", "scalar", "constant", "cast", or a name in OPERATORS
    dtype: DType  # what eager would give
    args: tuple[int, ...] = ()
    value: Hashable = None  # an input's or scalar's index; a constant's int, or its float in hex; a cast's CastRule


class CastRule(NamedTuple):
    """How the arrays' library converts to a narrow float."""

    saturates: bool = False  # float8 only
    direct: bool = False  # a float64 is rounded once, not by way of float32


class Graph(NamedTuple):
    nodes: tuple[Node, ...]
    outputs: tuple[int, ...]

    def sources(self, op: str) -> list[DType]:
        """The dtypes of the "input" or "scalar" nodes. `extract` numbers them in this order."""
        return [node.dtype for node in self.nodes if node.op == op]


def is_narrow(dtype: DType) -> bool:
    return dtype.kind == "f" and dtype.itemsize < 4


def compute_dtype(dtype: DType) -> DType:
    return FLOAT32 if is_narrow(dtype) else dtype


class GraphBuilder:
    """Adds each distinct node once, so that common subexpressions are shared."""

    def __init__(self, nodes: Sequence[Node] = ()) -> None:
        self.nodes = list(nodes)
        self._index = {node: index for index, node in enumerate(nodes)}

    def add(self, node: Node) -> int:
        if node not in self._index:
            self._index[node] = len(self.nodes)
            self.nodes.append(node)
        return self._index[node]

    def constant(self, value: int | float, dtype: DType) -> int:
        # Hex keeps −0 apart from 0, and makes NaN equal to itself.
        return self.add(Node("constant", dtype, value=float(value).hex() if dtype.kind == "f" else int(value)))

    def needed_by(self, roots: Sequence[int]) -> list[int]:
        found, pending = set(roots), list(roots)
        while pending:
            fresh = set(self.nodes[pending.pop()].args) - found
            found |= fresh
            pending += fresh
        return sorted(found)

    def extract(self, outputs: Sequence[int]) -> tuple[Graph, list[int], list[int]]:
        """The graph of `outputs` without dead nodes, and the old numbers of the inputs and scalars that it keeps."""
        moved: dict[int, int] = {}
        kept: dict[str, list[int]] = {"input": [], "scalar": []}
        nodes: list[Node] = []
        for index in self.needed_by(outputs):
            op, dtype, args, value = self.nodes[index]
            if op in kept:
                assert isinstance(value, int)
                kept[op].append(value)
                value = len(kept[op]) - 1
            moved[index] = len(nodes)
            nodes.append(Node(op, dtype, tuple(moved[arg] for arg in args), value))
        return Graph(tuple(nodes), tuple(moved[index] for index in outputs)), kept["input"], kept["scalar"]
