"""Builds the graph as a function's operations arrive from a frontend."""

import ctypes
import math
import operator
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from kgauge.fusion.frontends.frontend import Expr, Frontend, Refusal, Spec, Wide
from kgauge.fusion.frontends.miniatures import ask
from kgauge.fusion.frontends.symbols import Symbol, is_number, value_of
from kgauge.fusion.frontends.traced import Traced
from kgauge.fusion.ir import views
from kgauge.fusion.ir.graph import GraphBuilder, Node, compute_dtype, is_narrow
from kgauge.fusion.ir.operators import OPERATORS, Kind
from kgauge.fusion.ir.views import View
from kgauge.runtime import dtypes
from kgauge.runtime.arrays.libraries import library_of
from kgauge.runtime.arrays.view import dense_strides
from kgauge.runtime.dtypes import DType

MAX_OPERATIONS = 10_000
CLOSED_OVER = "an array that is not an argument", "Pass it as an argument, so that each call reads it afresh."

_COMPARISONS = {
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
}


class Leaf(NamedTuple):
    """What an "input" node reads."""

    argument: int
    view: View


class Tracer:
    def __init__(self, frontend: Frontend, device: int, *, constants_vary: bool) -> None:
        self.frontend = frontend
        self._stand_in: Callable[..., Traced] = frontend.traced_type
        self.device = device
        self.constants_vary = constants_vary  # numbers from here on become parameters, so that no change recompiles
        self.builder = GraphBuilder()
        self.leaves: list[Leaf] = []
        self.scalars: list[Callable[[Sequence[Any]], Any]] = []  # each takes a call's arguments
        self.literal_arrays: list[weakref.ref[Any]] = []
        self._sources: dict[Hashable, int] = {}
        self._operations = 0

    def input(self, argument: int, spec: Spec) -> Traced:
        node = self._leaf(Leaf(argument, views.whole(spec.shape)), checked_dtype(spec.dtype))
        return self._stand_in(self, node, spec, shares_memory=True)

    def apply(
        self, meaning: Expr, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Traced:
        """Record a call of the library's `function`. The library gives its dtype and layout; `meaning` its values."""
        self._operations += 1
        if self._operations > MAX_OPERATIONS:
            raise Refusal(f"more than {MAX_OPERATIONS:,} operations", "Split the function.")
        arrays = [x for x in (*args, *kwargs.values()) if isinstance(x, Traced)]
        if any(x._trace is not self for x in arrays):
            raise Refusal(*CLOSED_OVER)
        shape = views.broadcast_shapes([x._spec.shape for x in arrays])
        answer = ask(self.frontend, self.device, function, args, kwargs)
        # A library whose samples cannot show a layout keeps an operand's for a copy, and otherwise gives C order.
        model = (
            answer if len(answer.shape) == len(shape) else arrays[0]._spec if meaning.op in ("cast", "full") else None
        )
        order = views.axis_order(model.shape, model.strides) if model else range(len(shape))
        spec = Spec(checked_dtype(answer.dtype), shape, dense_strides(shape, order))
        return self._stand_in(self, self._build(meaning, spec.dtype, spec.dtype), spec)

    def adopt(self, value: Any) -> Any:
        """An operand as tracing needs it. A 0-d array that the function made itself becomes a constant."""
        if isinstance(value, Traced) or is_number(value) or (library := library_of(value)) is None:
            return value
        view = library.view(value)
        if view.shape or library is not self.frontend.library or getattr(value, "requires_grad", False):
            raise Refusal(*CLOSED_OVER)
        self.literal_arrays.append(weakref.ref(value))  # if it outlives the trace, it was closed over after all
        node = self._number(value.item(), checked_dtype(view.dtype))
        return self._stand_in(self, node, Spec(view.dtype, (), ()))

    def view(self, root: int, shape: views.Shape, view: View) -> int:
        """A view of a computed value is the same computation on views of the inputs."""
        moved: dict[int, int] = {}
        for index in self.builder.needed_by([root]):
            node = self.builder.nodes[index]
            if node.op == "input":
                argument, old = self.leaves[operator.index(node.value)]  # type: ignore[arg-type]
                moved[index] = self._leaf(
                    Leaf(argument, old.then(views.broadcast(old.shape, shape)).then(view)), node.dtype
                )
            else:
                moved[index] = self.builder.add(node._replace(args=tuple(moved[arg] for arg in node.args)))
        if len(self.builder.nodes) > 8 * MAX_OPERATIONS:
            raise Refusal(f"views that multiply into more than {MAX_OPERATIONS:,} operations", "Split the function.")
        return moved[root]

    def cast(self, node: int, dtype: DType, *, always: bool = False) -> int:
        if self.builder.nodes[node].dtype == dtype and not (always and is_narrow(dtype)):
            return node
        return self.builder.add(
            Node("cast", dtype, (node,), self.frontend.cast_rule(dtype) if is_narrow(dtype) else None)
        )

    def _leaf(self, leaf: Leaf, dtype: DType) -> int:
        if leaf not in self._sources:
            self._sources[leaf] = self.builder.add(Node("input", dtype, value=len(self.leaves)))
            self.leaves.append(leaf)
        return self._sources[leaf]

    def _build(self, expr: Expr, dtype: DType, result: DType) -> int:
        """`dtype` is what arrays and numbers are converted to, and `result` what this node is rounded to."""
        if expr.op == "cast":
            return self.cast(expr.operands[0]._node, dtype, always=True)
        if expr.op == "full":
            return self._operand(expr.operands[0], dtype)
        if OPERATORS[expr.op].kind is Kind.TEST:
            return self._test(expr, dtype)
        if expr.op == "bitwise_and" and all(isinstance(x, Expr) for x in expr.operands):  # of two inner tests
            return self.builder.add(
                Node(expr.op, dtypes.BOOL, tuple(self._build(x, dtype, dtype) for x in expr.operands))
            )
        conditions = [self._operand(expr.operands[0], dtypes.BOOL, within=dtype)] if expr.op == "where" else []
        operands = [self._operand(x, dtype) for x in expr.operands[len(conditions) :]]
        is_selection = OPERATORS[expr.op].kind is Kind.SELECT
        if is_selection and any(self.builder.nodes[x].dtype != result for x in operands):  # it picks unrounded values
            return self.cast(self.builder.add(Node(expr.op, compute_dtype(result), (*conditions, *operands))), result)
        return self.builder.add(Node(expr.op, result, (*conditions, *operands)))

    def _operand(self, value: Any, dtype: DType, within: DType | None = None) -> int:
        if isinstance(value, Traced):
            return self.cast(value._node, dtype)
        if isinstance(value, Expr):
            return self.cast(self._build(value, within or dtype, compute_dtype(dtype)), compute_dtype(dtype))
        if isinstance(value, Wide):
            return self._operand(value.number, compute_dtype(dtype) if is_number(value.number) else dtype)
        if not is_number(value):
            raise Refusal(f"an operand of type {type(value).__name__}", "Use arrays and real numbers.")
        return self._number(value, dtype)

    def _number(self, number: Any, dtype: DType) -> int:
        if is_narrow(dtype):
            held = dtypes.FLOAT64 if self.frontend.cast_rule(dtype).direct else dtypes.FLOAT32
            return self.cast(self._number(number, held), dtype)
        key: Hashable
        if type(number) is Symbol:
            key, evaluate = (number.key, dtype), number.evaluate
        else:
            value = _convert(number, dtype)
            if not self.constants_vary:
                return self.builder.constant(value, dtype)
            # Two that are equal today stay apart, or the graph would change with their values.
            key, evaluate = object(), lambda _: value
        if key not in self._sources:
            self._sources[key] = self.builder.add(Node("scalar", dtype, value=len(self.scalars)))
            self.scalars.append(evaluate)
        return self._sources[key]

    def _test(self, expr: Expr, dtype: DType) -> int:
        operands = expr.operands
        if all(isinstance(x, Traced) or is_number(x) for x in operands):
            # Only a number's type decides, and its value might not fit the other's.
            typical = [x if isinstance(x, Traced) else type(value_of(x))(0) for x in operands]
            dtype = checked_dtype(ask(self.frontend, self.device, self.frontend.promote, typical, {}).dtype)
            if expr.op in _COMPARISONS and self.frontend.compares_exactly():
                exact = self._exact_integer_comparison(expr, dtype)
                if exact is not None:
                    return exact
        return self.builder.add(Node(expr.op, dtypes.BOOL, tuple(self._operand(x, dtype) for x in operands)))

    def _exact_integer_comparison(self, expr: Expr, promoted: DType) -> int | None:
        """The two cases in which converting both sides to the promoted dtype would change the answer."""
        compare = _COMPARISONS[expr.op]
        if promoted.kind in "iu" and any(type(x) is int and _convert(x, promoted) != x for x in expr.operands):
            return self.builder.constant(compare(*(x if type(x) is int else 0 for x in expr.operands)), dtypes.BOOL)
        kinds = [x._spec.dtype.kind if isinstance(x, Traced) else "" for x in expr.operands]
        if promoted.kind != "f" or sorted(kinds) != ["i", "u"]:
            return None
        signed = expr.operands[kinds.index("i")]
        negative = Node("less", dtypes.BOOL, (signed._node, self.builder.constant(0, signed._spec.dtype)))
        if_negative = self.builder.constant(compare(*(-1 if kind == "i" else 0 for kind in kinds)), dtypes.BOOL)
        otherwise = Node(expr.op, dtypes.BOOL, tuple(self._operand(x, dtypes.UINT64) for x in expr.operands))
        return self.builder.add(
            Node("where", dtypes.BOOL, (self.builder.add(negative), if_negative, self.builder.add(otherwise)))
        )


def checked_dtype(dtype: DType) -> DType:
    if dtype.kind == "o":
        raise Refusal(f"arrays of dtype {dtype}", f"Use one of: {', '.join(dtypes.BY_NAME)}.")
    return dtype


def _convert(number: Any, dtype: DType) -> int | float:
    if dtype.kind == "f":
        return ctypes.c_float(float(number)).value if dtype.itemsize == 4 else float(number)
    if dtype.kind == "b":
        return bool(number)
    whole = int(number) if math.isfinite(number) else 0
    lowest = -(1 << dtype.bits - 1) if dtype.kind == "i" else 0
    return (whole - lowest) % (1 << dtype.bits) + lowest
