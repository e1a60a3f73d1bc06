"""Turns a graph into the C++ for one element, and decides where narrow floats are rounded."""

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

from kgauge.errors import FuseError
from kgauge.fusion.ir.graph import (
    APPROXIMATE,
    PACKING,
    ROUNDED,
    ROUNDED_APPROXIMATE,
    CastRule,
    Graph,
    Line,
    Node,
    compute_dtype,
    is_narrow,
)
from kgauge.fusion.ir.operators import OPERATORS, Kind
from kgauge.runtime import dtypes
from kgauge.runtime.dtypes import DType

_INTEGER_TYPES = {1: "char", 2: "short", 4: "int", 8: "long long"}
_SCALING = ("multiply", "divide", "negative", "abs", "cast")  # they pass a relative error on, and do not magnify it
_FORMATS = {dtypes.FLOAT16: "Half", dtypes.BFLOAT16: "Bfloat", dtypes.FLOAT8_E4M3: "E4m3", dtypes.FLOAT8_E5M2: "E5m2"}


class Statement(NamedTuple):
    """It reads `packs`, `lane`, `scalars` and earlier statements."""

    name: str
    type: str
    expression: str
    reads: tuple[int, ...]  # earlier statements; for a reduce node, its term
    node: int
    line: Line | None


class Lowered(NamedTuple):
    statements: list[Statement]
    results: list[int]  # for each output, a statement whose value its format has yet to round
    formats: list[str]


def c_type(dtype: DType) -> str:
    """The C++ type that `dtype` is computed in."""
    if dtype.kind == "f":
        return "double" if dtype.itemsize == 8 else "float"
    if dtype.kind == "b":
        return "bool"
    return ("signed " if dtype.kind == "i" else "unsigned ") + _INTEGER_TYPES[dtype.itemsize]


class InputForms(NamedTuple):
    """How a kernel hands values to its graph."""

    uniform: Collection[int]  # the operands with one value for all lanes
    counting: Collection[int] = ()  # those among them to which each lane adds its number
    totals: Mapping[int, str] = {}  # the C++ for each reduce node, once it is complete
    divisors: Collection[int] = ()  # the divisions whose divisor many elements share
    always_fast: bool = False  # whether even a value that is then rounded as eager would may be approximated


def lower(graph: Graph, forms: InputForms, *, eager_rounding: bool) -> Lowered:
    """A node is computed exactly, as eager would, or relaxed: unrounded and with fast approximations; or both."""
    wanted: list[set[bool]] = [set() for _ in graph.nodes]
    for index in graph.outputs:
        wanted[index].add(eager_rounding)
    lines = list(graph.lines)
    for index in reversed(range(len(graph.nodes))):
        for arg in graph.nodes[index].args:
            lines[arg] = graph.lines[arg] or lines[index]  # the wait for a load belongs to the line that first uses it
            wanted[arg] |= {exact or _needs_exact_operands(graph.nodes[index]) for exact in wanted[index]}

    fast = set() if eager_rounding else {k for k, node in enumerate(graph.nodes) if node.value == ROUNDED_APPROXIMATE}
    if forms.always_fast:
        fast |= _rounded_away(graph) | {k for k, node in enumerate(graph.nodes) if node.value == APPROXIMATE}

    statements: list[Statement] = []
    numbers: dict[tuple[str, str], int] = {}

    def stated(index: int, expression: str, *reads: int, kind: str | None = None) -> int:
        key = kind or c_type(graph.nodes[index].dtype), expression
        if key not in numbers:
            numbers[key] = len(statements)
            statements.append(Statement(f"v{len(statements)}", *key, reads, index, lines[index]))
        return numbers[key]

    values: dict[tuple[int, bool], int] = {}
    unrounded: dict[tuple[int, bool], int] = {}
    read = {arg for node in graph.nodes for arg in node.args}
    for index, node in enumerate(graph.nodes):
        for exact in sorted(wanted[index]):
            source = unrounded if node.op == "bitcast" else values  # it rounds its operand itself
            operands = [source[arg, exact or _needs_exact_operands(node)] for arg in node.args]
            if index in forms.divisors:
                operands[1] = stated(
                    node.args[1], f"kg::shared_divisor(v{operands[1]})", operands[1], kind="kg::SharedDivisor"
                )
                expression = f"kg::{'fast_' * (index in fast)}divide(v{operands[0]}, v{operands[1]})"
            else:
                is_fast = index in fast or (node.value == APPROXIMATE and not exact)
                expression = forms.totals.get(index) or _expression(
                    graph, node, [f"v{k}" for k in operands], is_fast, forms
                )
            value = unrounded[index, exact] = stated(index, expression, *operands)
            if index in read and _rounds(node, exact):
                value = stated(index, f"{_format(node)}::round(v{value})", value)
            values[index, exact] = value
    results = [unrounded[index, eager_rounding] for index in graph.outputs]
    return Lowered(statements, results, [_format(graph.nodes[index]) for index in graph.outputs])


def _rounded_away(graph: Graph) -> set[int]:
    """The float32 nodes that are at most scaled and then rounded to 16 bits, with no jump after that."""
    found, before_a_jump = set[int](), set[int]()
    needed_whole = {index for index in graph.outputs if graph.nodes[index].dtype.bits != 16}
    for index, node in reversed(list(enumerate(graph.nodes))):
        steps = node.op == "bitcast" or (node.op in OPERATORS and OPERATORS[node.op].kind is Kind.STEP)
        if steps or index in before_a_jump or node.dtype.kind != "f" or node.dtype.bits == 8:
            before_a_jump.update(node.args)
        if node.dtype == dtypes.FLOAT32 and index not in needed_whole and node.value != ROUNDED:
            found.add(index)
        if not (node.op == "cast" and node.dtype.bits == 16) and not (index in found and node.op in _SCALING):
            needed_whole.update(node.args)
    return found - before_a_jump


def _is_always_rounded(node: Node) -> bool:
    return node.dtype.bits == 8 or node.value in (ROUNDED, ROUNDED_APPROXIMATE)


def _needs_exact_operands(node: Node) -> bool:
    if node.op not in OPERATORS:
        return node.op != "bitcast" or node.value != PACKING
    return OPERATORS[node.op].kind in (Kind.STEP, Kind.TEST) or _is_always_rounded(node)


def _rounds(node: Node, exact: bool) -> bool:
    if not is_narrow(node.dtype) or node.op in ("input", "bitcast", "constant"):
        return False
    return node.op == "cast" or ((exact or _is_always_rounded(node)) and OPERATORS[node.op].kind is not Kind.SELECT)


def _format(node: Node) -> str:
    if node.dtype not in _FORMATS:
        return f"kg::Plain<{c_type(node.dtype)}>"
    if node.dtype.bits == 16:
        return f"kg::{_FORMATS[node.dtype]}"
    saturates = isinstance(node.value, CastRule) and node.value.saturates
    return f"kg::{_FORMATS[node.dtype]}<{str(saturates).lower()}>"


def _expression(graph: Graph, node: Node, operands: list[str], fast: bool, forms: InputForms) -> str:
    if node.op == "input":
        value = f"{_format(node)}::get(packs[{node.value}], {0 if node.value in forms.uniform else 'lane'})"
        return value + " + lane" * (node.value in forms.counting)
    if node.op == "scalar":
        return f"scalars.s{node.value}"
    if node.op == "constant":
        return literal(node)
    operand_dtype = graph.nodes[node.args[-1]].dtype
    if node.op == "bitcast":
        return f"kg::reinterpret<{_format(node)}, {_format(graph.nodes[node.args[0]])}>({operands[0]})"
    if node.op == "cast":
        direct = operand_dtype == dtypes.FLOAT64 and isinstance(node.value, CastRule) and node.value.direct
        return f"kg::to_odd_float({operands[0]})" if direct else f"({c_type(node.dtype)}){operands[0]}"
    op = OPERATORS[node.op]
    template = op.cuda if operand_dtype.kind == "f" else op.integer
    if fast and op.fast:
        template = op.fast
    if template is None:
        raise FuseError(f"Cannot fuse {op.name} on {operand_dtype}. Cast the operands first.")
    return template.format(*operands, T=_type_alias(compute_dtype(operand_dtype)), F=_format(node))


def _type_alias(dtype: DType) -> str:
    """Spelt so that `{T}(0)` is a cast even where the type's name has several words."""
    return f"({c_type(dtype)})"


def literal(node: Node) -> str:
    if isinstance(node.value, int):
        return f"({c_type(node.dtype)}){node.value % 2**64:#x}ull"
    value = float.fromhex(str(node.value))
    if math.isfinite(value):
        return f"({c_type(node.dtype)}){value!r}"
    bits = 0x7FC00000 if math.isnan(value) else 0x7F800000
    return f"__uint_as_float({bits | (1 << 31 if math.copysign(1, value) < 0 else 0):#x}u)"


def operation(name: str, dtype: DType, *operands: str) -> str:
    """An operator on values of a dtype that is not narrow."""
    template = OPERATORS[name].cuda if dtype.kind == "f" else OPERATORS[name].integer
    return str(template).format(*operands, T=_type_alias(dtype))
