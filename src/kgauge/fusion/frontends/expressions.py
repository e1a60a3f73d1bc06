"""What a library's elementwise function means, and how that becomes nodes."""

import ctypes
import math
import operator
from typing import Any, NamedTuple

from kgauge.fusion.frontends.frontend import Refusal, Spec
from kgauge.fusion.frontends.miniatures import ask
from kgauge.fusion.frontends.symbols import is_number, value_of
from kgauge.fusion.frontends.traced import Traced
from kgauge.fusion.ir.graph import APPROXIMATE, compute_dtype, is_narrow
from kgauge.fusion.ir.operators import OPERATORS, Kind
from kgauge.fusion.ir.tensors import Ref, TensorNode
from kgauge.runtime import dtypes
from kgauge.runtime.dtypes import DType

_COMPARISONS = {
    "equal": "eq",
    "not_equal": "ne",
    "less": "lt",
    "less_equal": "le",
    "greater": "gt",
    "greater_equal": "ge",
}


class Expr:
    """An operator on traced arrays, numbers and further expressions. `op` may also be "cast" or "full".

    Inner expressions are not rounded, as inside one eager kernel. Python's arithmetic makes more of them.
    """

    def __init__(self, op: str, *operands: Any) -> None:
        self.op = op
        self.operands = operands

    def __neg__(self) -> "Expr":
        return Expr("negative", self)

    def __add__(self, other: Any) -> "Expr":
        return Expr("add", self, Wide(other))

    def __sub__(self, other: Any) -> "Expr":
        return Expr("subtract", self, Wide(other))

    def __rsub__(self, other: Any) -> "Expr":
        return Expr("subtract", Wide(other), self)

    def __mul__(self, other: Any) -> "Expr":
        return Expr("multiply", self, Wide(other))

    def __truediv__(self, other: Any) -> "Expr":
        return Expr("divide", self, Wide(other))

    __radd__, __rmul__ = __add__, __mul__


class Wide(NamedTuple):
    """A number that the library does not round to a 16-bit operand's dtype. Anything else it leaves as it is."""

    number: Any


class Fixed(NamedTuple):
    """A number that is compiled in even where others are parameters, since the code depends on it."""

    number: Any


def term(x: Any) -> Expr:
    """`x`, for Python's arithmetic."""
    return Expr("full", Wide(x))


class Elements:
    """Adds the nodes of one expression, all with the shape and the layout of `spec`."""

    def __init__(self, trace: Any, spec: Spec) -> None:
        self._trace, self._spec = trace, spec

    def node(self, op: str, dtype: DType, *args: Ref, value: Any = None) -> Ref:
        _, shape, strides = self._spec
        operands = tuple(arg.broadcast(shape) for arg in args)
        ref: Ref = self._trace.graph.add(TensorNode(op, dtype, shape, strides, operands, value), self._trace.line)
        return ref

    def cast(self, ref: Ref, dtype: DType, *, always: bool = False) -> Ref:
        if self._trace.graph.dtype(ref) == dtype and not (always and is_narrow(dtype)):
            return ref
        return self.node("cast", dtype, ref, value=self._trace.frontend.cast_rule(dtype) if is_narrow(dtype) else None)

    def build(self, expr: Expr, dtype: DType, result: DType) -> Ref:
        """`dtype` is what arrays and numbers are converted to, and `result` what this node is rounded to."""
        if expr.op == "cast":
            return self.cast(self._trace.read(expr.operands[0]), dtype, always=True)
        if expr.op == "full":
            return self._operand(expr.operands[0], dtype)
        if OPERATORS[expr.op].kind is Kind.TEST:
            return self._test(expr, dtype)
        if expr.op.startswith("bitwise") and all(isinstance(x, Expr) for x in expr.operands):  # of two inner tests
            return self.node(expr.op, dtypes.BOOL, *(self.build(x, dtype, dtype) for x in expr.operands))
        conditions = [self._operand(expr.operands[0], dtypes.BOOL, within=dtype)] if expr.op == "where" else []
        operands = [self._operand(x, dtype) for x in expr.operands[len(conditions) :]]
        if OPERATORS[expr.op].kind is Kind.SELECT and any(self._trace.graph.dtype(x) != result for x in operands):
            picked = self.node(expr.op, compute_dtype(result), *conditions, *operands)  # it picks unrounded values
            if (
                is_narrow(result) and result.bits == 16
            ):  # unlike a cast of the user's, this rounds only where eager's value is needed
                return self.node("narrow", result, picked)
            return self.cast(picked, result)
        approximate = OPERATORS[expr.op].fast and is_narrow(self._spec.dtype) and self._spec.dtype.bits == 16
        return self.node(expr.op, result, *conditions, *operands, value=APPROXIMATE if approximate else None)

    def _operand(self, value: Any, dtype: DType, within: DType | None = None) -> Ref:
        if isinstance(value, Traced):
            return self.cast(self._trace.read(value), dtype)
        if isinstance(value, Expr):
            built = self.build(value, within or dtype, compute_dtype(dtype))
            return built if self._trace.graph.dtype(built) == dtype else self.cast(built, compute_dtype(dtype))
        if isinstance(value, Wide):
            wide = is_number(value.number) or (isinstance(value.number, Traced) and value.number._is_number)
            return self._operand(value.number, compute_dtype(dtype) if wide else dtype)
        if not is_number(value) and not isinstance(value, Fixed):
            raise Refusal(f"an operand of type {type(value).__name__}", "Use arrays and real numbers.")
        if is_narrow(dtype):
            held = dtypes.FLOAT64 if self._trace.frontend.cast_rule(dtype).direct else dtypes.FLOAT32
            return self.cast(self._operand(value, held), dtype)
        fixed = isinstance(value, Fixed)
        ref: Ref = self._trace.number(value.number if fixed else value, dtype, fixed=fixed)
        return ref

    def _test(self, expr: Expr, dtype: DType) -> Ref:
        operands, frontend = expr.operands, self._trace.frontend
        if all(isinstance(x, Traced) or is_number(x) for x in operands):
            # Only a number's type decides, and its value might not fit the other's.
            typical = [x if isinstance(x, Traced) else type(value_of(x))(0) for x in operands]
            dtype = checked_dtype(ask(frontend, self._trace.device, frontend.promote, typical, {}).dtype)
            if (
                expr.op in _COMPARISONS
                and frontend.compares_exactly()
                and (exact := self._exact_comparison(expr, dtype))
            ):
                return exact
        return self.node(expr.op, dtypes.BOOL, *(self._operand(x, dtype) for x in operands))

    def _exact_comparison(self, expr: Expr, promoted: DType) -> Ref | None:
        """The two cases in which converting both sides to the promoted dtype would change the answer."""
        compare = getattr(operator, _COMPARISONS[expr.op])
        if promoted.kind in "iu" and any(type(x) is int and converted(x, promoted) != x for x in expr.operands):
            return self._operand(Fixed(compare(*(x if type(x) is int else 0 for x in expr.operands))), dtypes.BOOL)
        kinds = [x._spec.dtype.kind if isinstance(x, Traced) else "" for x in expr.operands]
        if promoted.kind != "f" or sorted(kinds) != ["i", "u"]:
            return None
        signed = expr.operands[kinds.index("i")]
        negative = self.node("less", dtypes.BOOL, self._trace.read(signed), self._operand(Fixed(0), signed._spec.dtype))
        if_negative = self._operand(Fixed(compare(*(-1 if kind == "i" else 0 for kind in kinds))), dtypes.BOOL)
        otherwise = self.node(expr.op, dtypes.BOOL, *(self._operand(x, dtypes.UINT64) for x in expr.operands))
        return self.node("where", dtypes.BOOL, negative, if_negative, otherwise)


def checked_dtype(dtype: DType) -> DType:
    if dtype.kind == "o":
        raise Refusal(f"arrays of dtype {dtype}", f"Use one of: {', '.join(dtypes.BY_NAME)}.")
    return dtype


def converted(number: Any, dtype: DType) -> int | float:
    if dtype.kind == "f":
        return ctypes.c_float(float(number)).value if dtype.itemsize == 4 else float(number)
    if dtype.kind == "b":
        return bool(number)
    whole = int(number) if math.isfinite(number) else 0
    lowest = -(1 << dtype.bits - 1) if dtype.kind == "i" else 0
    return (whole - lowest) % (1 << dtype.bits) + lowest
