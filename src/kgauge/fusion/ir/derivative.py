"""The backward pass of a graph, as more nodes of the same graph. It recomputes what it needs from the inputs."""

import functools
from collections.abc import Callable, Mapping, Set
from typing import Any

from kgauge.errors import FuseError
from kgauge.fusion.ir.graph import CastRule, GraphBuilder, Node, compute_dtype, is_narrow
from kgauge.fusion.ir.operators import OPERATORS, Kind
from kgauge.runtime.dtypes import BOOL, DType


class Term:
    """A node inside a gradient formula. New nodes take the dtype of the node being differentiated."""

    def __init__(self, builder: GraphBuilder, node: int, dtype: DType) -> None:
        self.builder, self.node, self.dtype = builder, node, dtype

    def apply(self, op: str, *operands: Any) -> "Term":
        held = compute_dtype(self.dtype)
        args = tuple(x.node if isinstance(x, Term) else self.builder.constant(x, held) for x in operands)
        is_bool = OPERATORS[op].kind is Kind.TEST or op.startswith("bitwise")
        return Term(self.builder, self.builder.add(Node(op, BOOL if is_bool else self.dtype, args)), self.dtype)

    def __getattr__(self, op: str) -> Callable[..., "Term"]:
        if op not in OPERATORS:
            raise AttributeError(op)
        return functools.partial(self.apply, op, self)


def _define(method: str, op: str) -> None:
    setattr(Term, f"__{method}__", lambda self, *other: self.apply(op, self, *other))
    setattr(Term, f"__r{method}__", lambda self, other: self.apply(op, other, self))


for _method, _op in {
    **{"add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide", "neg": "negative"},
    **{"lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal"},
    **{"and": "bitwise_and", "or": "bitwise_or"},
}.items():
    _define(_method, _op)


def varying_nodes(builder: GraphBuilder, inputs: Set[int]) -> set[int]:
    """The nodes that a gradient can flow through, on its way to the "input" nodes `inputs`."""
    varying = set(inputs)
    for index, node in enumerate(builder.nodes):
        if node.dtype.kind == "f" and node.op != "detach" and varying.intersection(node.args):
            varying.add(index)
    return varying


def differentiate(
    builder: GraphBuilder, seeds: Mapping[int, list[int]], varying: Set[int], cast_rule: Callable[[DType], CastRule]
) -> dict[int, int | None]:
    """Given the nodes of some results' gradients, each reached input's gradient; None where it is zero."""
    incoming = {index: list(gradients) for index, gradients in seeds.items() if index in varying}
    found: dict[int, int | None] = {}
    for index in reversed(builder.needed_by(list(incoming))):
        if index not in incoming:
            continue
        node = builder.nodes[index]
        parts = [Term(builder, part, node.dtype) for part in incoming[index]]
        total = functools.reduce(lambda a, b: a.apply("add", a, b), parts) if parts else None
        if node.op == "input":
            # "positive" has the input's dtype without making what feeds it round as a cast would.
            found[index] = total.apply("positive", total).node if total else None
            continue
        gradients = _gradients(builder, index, total, cast_rule) if total else [None] * len(node.args)
        for arg, gradient in zip(node.args, gradients, strict=True):
            if arg in varying:
                incoming.setdefault(arg, []).extend([] if gradient is None else [gradient])
    return found


def _gradients(
    builder: GraphBuilder, index: int, total: Term, cast_rule: Callable[[DType], CastRule]
) -> list[int | None]:
    node = builder.nodes[index]
    if node.op == "cast":
        source = builder.nodes[node.args[0]].dtype
        if source.kind != "f" or compute_dtype(source) == compute_dtype(node.dtype):
            return [total.node]
        return [builder.add(Node("cast", source, (total.node,), cast_rule(source) if is_narrow(source) else None))]
    formula = OPERATORS[node.op].gradient
    if formula is None:
        raise FuseError(f"The operator {node.op} has no gradient. Call the function under torch.no_grad().")
    terms = formula(total, *(Term(builder, x, node.dtype) for x in (index, *node.args)))
    return [term and term.node for term in (terms if isinstance(terms, tuple) else (terms,))]
