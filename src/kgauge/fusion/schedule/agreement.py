"""Keeps a total in agreement with its terms, whichever kernels compute them.

One ulp of a 16-bit logit can be 30% of its exponential, and the gradient of `amax` looks for a term that equals it.
So such values have one meaning for all their readers, in the backward pass too.
"""

from collections.abc import Hashable, Iterable, Iterator, Sequence

from kgauge.fusion.ir.graph import APPROXIMATE, ROUNDED, ROUNDED_APPROXIMATE
from kgauge.fusion.ir.operators import OPERATORS, Kind
from kgauge.fusion.ir.tensors import Ref, TensorGraph, TensorNode

_EXTREMES = ("maximum", "minimum")
_EXPONENTIALS = ("exp", "exp2", "softmax_exp", "power")
_MOVES = ("copy", "cast", "narrow", "assemble", "gather")


class Agreement:
    def __init__(self, graph: TensorGraph, results: Sequence[Ref]) -> None:
        self._nodes, self._originals, self._needed = graph.nodes, graph.originals, graph.needed_by(results)
        self._numbers = set[int]()  # what is computed from Python's numbers alone
        for index, node in self._each():
            if node.op in ("constant", "scalar") or (node.args and all(x.node in self._numbers for x in node.args)):
                self._numbers.add(index)
        self._terms = self._whole(self._behind(index for index, node in self._each() if node.op == "reduce"))
        self._compared = self._behind([*self._comparisons(), *self._returned_extremes(results)])
        self._exact = self._whole(self._compared | self._behind(self._shifted_exponents()))

    def rule_of(self, index: int) -> Hashable:
        """The value of an operator's scalar node."""
        value: Hashable = self._nodes[index].value
        index = self._originals.get(index, index)
        if index not in self._exact and index not in self._terms:
            return value
        return ROUNDED_APPROXIMATE if value == APPROXIMATE and index not in self._exact else ROUNDED

    def is_summed_once(self, index: int) -> bool:
        """Whether it would show if two kernels added up this reduction in different orders."""
        return index in self._compared and self._nodes[index].value not in _EXTREMES

    def _each(self) -> Iterator[tuple[int, TensorNode]]:
        return ((index, self._nodes[index]) for index in self._needed)

    def _whole(self, indexes: set[int]) -> set[int]:
        return {self._originals.get(index, index) for index in indexes}

    def _behind(self, readers: Iterable[int]) -> set[int]:
        """The floats that these are computed from."""
        found = {arg.node for index in readers for arg in self._nodes[index].args}
        for index in reversed(self._needed):
            if index in found and self._nodes[index].op != "call":
                found.update(arg.node for arg in self._nodes[index].args)
        return {index for index in found if self._nodes[index].dtype.kind == "f"}

    def _is_float_array(self, ref: Ref) -> bool:
        return ref.node not in self._numbers and self._nodes[ref.node].dtype.kind == "f"

    def _comparisons(self) -> Iterator[int]:
        tests = ((index, node) for index, node in self._each() if _kind(node) is Kind.TEST)
        return (index for index, node in tests if sum(map(self._is_float_array, node.args)) == 2)

    def _returned_extremes(self, results: Sequence[Ref]) -> Iterator[int]:
        """The caller, or the backward pass, may compare those."""
        returned = {ref.node for ref in results}
        for index in reversed(self._needed):
            node = self._nodes[index]
            if index in returned and node.op == "reduce" and node.value in _EXTREMES:
                yield index
            elif index in returned and (node.op in _MOVES or _kind(node) is Kind.SELECT):
                returned.update(arg.node for arg in node.args)

    def _shifted_exponents(self) -> Iterator[int]:
        """The shifts in exp(x − m), where many x share m. A backward pass is given m, and computes x again."""
        for index in self._behind(index for index, node in self._each() if node.op in _EXPONENTIALS):
            node = self._nodes[index]
            if node.op in ("add", "subtract") and any(self._is_float_array(x) and _is_broadcast(x) for x in node.args):
                yield index


def _is_broadcast(ref: Ref) -> bool:
    return any(n > 1 and not stride for n, stride in zip(ref.shape, ref.strides, strict=True))


def _kind(node: TensorNode) -> Kind | None:
    return OPERATORS[node.op].kind if node.op in OPERATORS else None
