"""Builds the tensor IR as a function's operations arrive from a frontend."""

import abc
import contextlib
import contextvars
import functools
import itertools
import math
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

from kgauge.fusion.frontends.expressions import Elements, Expr, checked_dtype, converted
from kgauge.fusion.frontends.frontend import Frontend, Refusal, Spec
from kgauge.fusion.frontends.miniatures import ask, telling_extents
from kgauge.fusion.frontends.symbols import Symbol, Tags, is_number, value_of
from kgauge.fusion.frontends.traced import Storage, Traced
from kgauge.fusion.ir import overlap, views
from kgauge.fusion.ir.affine import Affine, Split, relaid
from kgauge.fusion.ir.graph import Line, constant_value
from kgauge.fusion.ir.layout import Outside
from kgauge.fusion.ir.tensors import ELEMENTWISE, IndexRule, Ref, Region, TensorGraph, TensorNode, span
from kgauge.runtime import dtypes
from kgauge.runtime.arrays.nested import leaves
from kgauge.runtime.arrays.view import ArrayView, dense_strides
from kgauge.runtime.dtypes import DType

MAX_OPERATIONS = 10_000
MAX_PICKED_DEPTH = 16
CLOSED_OVER = "an array that is not an argument", "Pass it as an argument, so that each call reads it afresh."

_OWN_CODE = (str(Path(__file__).parents[2]), "<eval_with_key>")
_LIBRARIES = {"torch", "numpy", "cupy", "contextlib"}


class Constant:
    """The getter of a scalar that is the same in every call."""

    def __init__(self, value: int | float) -> None:
        self.value = value

    def __call__(self, args: Sequence[Any]) -> int | float:
        return self.value


_pinned: contextvars.ContextVar[Line | None] = contextvars.ContextVar("line", default=None)


@contextlib.contextmanager
def pinned_line(line: Line | None) -> Iterator[None]:
    """For operations whose line is not on the stack, as those of a captured graph."""
    token = _pinned.set(line)
    try:
        yield
    finally:
        _pinned.reset(token)


def is_users(frame: FrameType) -> bool:
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    return not frame.f_code.co_filename.startswith(_OWN_CODE) and package not in _LIBRARIES


class Tracer(abc.ABC):
    traced_type = Traced

    def __init__(self, frontend: Frontend, device: int, arguments: int, *, constants_vary: bool) -> None:
        self.frontend, self.device, self.arguments = frontend, device, arguments
        self.constants_vary = constants_vary  # numbers from here on become parameters, so that no change recompiles
        self.graph = TensorGraph()
        self.scalars: list[Callable[[Sequence[Any]], Any]] = []  # each takes a call's arguments
        self.storages: list[Storage] = []
        self.tags: Tags = {}
        self.log: list[Any] = []  # equal for two traces that did the same
        self.line: Line | None = None
        self.streams = 0  # of random bits. Their seed follows the arguments
        self.uses_shapes = False  # if not, the same would be done to arrays of any other common shape
        self.picks: dict[Ref, tuple[tuple[int, ...], Traced]] = {}  # masks of one place in each row: its axes and index
        self._scalar_numbers: dict[Hashable, int] = {}

    @abc.abstractmethod
    def stand_in(self, position: int, argument: Any, view: ArrayView | None) -> Any:
        """What the function gets for an array. One without a view is a number in the host's memory."""

    @abc.abstractmethod
    def unwrap(self, value: Any) -> Traced | None:
        """The array behind a result of the function."""

    def running(self) -> contextlib.AbstractContextManager[Any]:
        """Surrounds the run of the user's function."""
        return contextlib.nullcontext()

    def gradients(self, outputs: Sequence[Any]) -> Any:
        """The way back from these stand-ins to the arguments; None if they need no gradient."""
        return None

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """No frame outside this one is the user's."""
        return function(*args, **kwargs)

    def note(self, operation: Any, operands: Any) -> None:
        """Count an operation, find its line, and log it."""
        if len(self.log) >= MAX_OPERATIONS:
            raise Refusal(f"more than {MAX_OPERATIONS:,} operations", "Split the function.")
        frame: FrameType | None = sys._getframe(1)
        while frame and frame.f_code is not Tracer.call.__code__ and not is_users(frame):
            frame = frame.f_back
        self.line = _pinned.get() or ((frame.f_code.co_filename, frame.f_lineno) if frame and is_users(frame) else None)
        self.log.append((operation, [self.logged(x) for _, x in leaves(operands)]))

    def logged(self, value: Any) -> Any:
        if isinstance(value, Traced):
            if value._trace is not self:
                raise Refusal(*CLOSED_OVER)
            return value._storage.serial, value._spec, value._offset
        return (float(value_of(value)).hex(),) if is_number(value) else value

    def holding(self, ref: Ref, spec: Spec, argument: int | None = None) -> Traced:
        """An array of its own. The node of `ref` must have the layout of `spec`."""
        self.storages.append(storage := Storage(len(self.storages), ref.node, spec, argument))
        return self.traced_type(self, storage, spec)

    def input(self, position: int, view: ArrayView | Spec) -> Traced:
        spec = Spec(checked_dtype(view.dtype), view.shape, view.strides)
        return self.holding(self.graph.add(TensorNode("input", *spec, value=position)), spec, position)

    def view(self, x: Traced, spec: Spec, offset: int) -> Traced:
        self.uses_shapes |= (spec[1:], offset) != (x._spec[1:], x._offset)
        return self.traced_type(self, x._storage, spec, offset)

    def read(self, x: Traced) -> Ref:
        """What `x` holds now."""
        (dtype, shape, strides), node = x._spec, self.graph.nodes[x._storage.node]
        ref = Ref(x._storage.node, shape, strides, x._offset)
        if (
            node.op == "assemble"
            and node.args
            and (node.value[-1], node.args[-1].shape) == ((strides, x._offset), shape)
        ):
            ref = node.args[-1]
        return ref if node.dtype == dtype else Elements(self, x._spec.dense()).node("bitcast", dtype, ref)

    def write(self, x: Traced, value: Traced) -> None:
        """`value` is broadcast and cast."""
        storage, (dtype, shape, strides) = x._storage, x._spec
        if views.broadcast_shapes([value._spec.shape, shape]) != shape:
            raise Refusal(f"a write of the shape {value._spec.shape} into {shape}", "The shapes must broadcast.")
        if any(overlap.may_overlap_itself(ArrayView(0, *spec[1:], dtype, 0)) for spec in (x._spec, storage.spec)):
            raise Refusal("a write into an array whose elements share memory", "Write into a copy.")
        source = Elements(self, value._spec.dense()).cast(self.read(value), dtype).broadcast(shape)
        if dtype != storage.spec.dtype:
            source = Elements(self, x._spec.dense()).node("bitcast", storage.spec.dtype, source)
        storage.writes += 1
        if not math.prod(shape):
            return
        region, old = Region(strides, x._offset), self.graph.nodes[storage.node]
        if math.prod(shape) == math.prod(storage.spec.shape):
            before: list[tuple[Ref, Region]] = []
        elif old.op == "assemble":
            before = [
                (arg, at) for arg, at in zip(old.args, old.value, strict=True) if (arg.shape, at) != (shape, region)
            ]
        else:
            before = [(Ref(storage.node, *storage.spec[1:]), Region(storage.spec.strides, 0))]
        args, regions = zip(*before, (source, region), strict=True)
        storage.node = self.graph.add(TensorNode("assemble", *storage.spec, args, regions), self.line).node

    def empty(self, spec: Spec) -> Traced:
        size = len(span(spec.shape, spec.strides))
        whole = spec if size == math.prod(spec.shape) else Spec(spec.dtype, (size,), (1,))
        checked_dtype(spec.dtype)
        return self.view(self.holding(self.graph.add(TensorNode("assemble", *whole, value=())), whole), spec, 0)

    def compute(self, meaning: Expr, spec: Spec) -> Traced:
        elements = Elements(self, spec)
        ref = elements.cast(elements.build(meaning, checked_dtype(spec.dtype), spec.dtype), spec.dtype)
        node = self.graph.nodes[ref.node]
        is_own = ref == (ref.node, *spec[1:], 0) and (node.shape, node.strides) == spec[1:]
        return self.holding(ref if is_own else elements.node("copy", spec.dtype, ref), spec)

    def result_of(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], *, copies: bool = False
    ) -> Spec:
        """The dtype and the layout that the library's elementwise `function` gives."""
        arrays = [x for x in (*args, *kwargs.values()) if isinstance(x, Traced)]
        shape = views.broadcast_shapes([x._spec.shape for x in arrays])
        answer = ask(self.frontend, self.device, function, args, kwargs, telling_extents([x._spec for x in arrays]))
        # A library whose samples cannot show a layout keeps an operand's for a copy, and otherwise gives C order.
        return laid_out_like(
            answer if len(answer.shape) == len(shape) else arrays[0]._spec if copies else None, answer.dtype, shape
        )

    def number(self, number: Any, dtype: DType, *, fixed: bool = False) -> Ref:
        if type(number) is Symbol:
            return self.scalar((number.key, dtype), number.evaluate, dtype)
        value = converted(number, dtype)
        if fixed or not self.constants_vary:
            return self.graph.add(TensorNode("constant", dtype, value=constant_value(value, dtype)))
        # Two that are equal today stay apart, or the graph would change with their values.
        return self.scalar(object(), Constant(value), dtype)

    def scalar(self, key: Hashable, evaluate: Callable[[Sequence[Any]], Any], dtype: DType) -> Ref:
        if key not in self._scalar_numbers:
            self._scalar_numbers[key] = len(self.scalars)
            self.scalars.append(evaluate)
        return self.graph.add(TensorNode("scalar", dtype, value=self._scalar_numbers[key]))

    def iota(self, count: int) -> Traced:
        self.uses_shapes = True
        spec = Spec(dtypes.INT32 if count < 2**31 else dtypes.INT64, (count,), (1,))
        return self.holding(self.graph.add(TensorNode("iota", *spec)), spec)

    def random_bits(self, like: Spec) -> Traced:
        seed = self.graph.add(TensorNode("input", dtypes.INT64, value=self.arguments))
        spec, self.streams = like.dense()._replace(dtype=dtypes.UINT32), self.streams + 1
        return self.holding(self.graph.add(TensorNode("random", *spec, (seed,), self.streams - 1)), spec)

    def operands_of(self, source: Ref) -> list[Ref]:
        """Seen as `source` sees their elementwise result. Empty for any other node, or where strides cannot say it."""
        node, place = self.graph.nodes[source.node], Affine(source.offset, source.strides)
        with contextlib.suppress(Split):
            return [
                Ref(arg.node, source.shape, at.strides, at.offset + arg.offset)
                for arg in (node.args if node.op in ELEMENTWISE else ())
                for at in [relaid(place, source.shape, node.shape, node.strides, arg.strides)]
            ]
        return []

    def gather(
        self, x: Traced, indexes: Sequence[tuple[int, Traced]], axes: Sequence[int | None], spec: Spec, outside: Outside
    ) -> Traced:
        """Each index picks along an axis of `x`, and broadcasts to the result. `axes` are x's, in the result."""
        self.uses_shapes, elements = True, Elements(self, spec)
        shrinks = math.prod(spec.shape) < math.prod(x._spec.shape)

        def is_indexed(source: Ref) -> bool:
            return any(source.strides[axis] for axis, _ in indexes)

        @functools.cache
        def picked(source: Ref, depth: int) -> Ref:
            """Of an elementwise result, only the picked elements are computed."""
            node, strides = (
                self.graph.nodes[source.node],
                (0 if axis is None else source.strides[axis] for axis in axes),
            )
            start = Ref(source.node, spec.shape, tuple(strides), source.offset)
            if depth and not is_indexed(source):
                return start
            if shrinks and depth < MAX_PICKED_DEPTH and any(map(is_indexed, args := self.operands_of(source))):
                made = elements.node(node.op, node.dtype, *(picked(arg, depth + 1) for arg in args), value=node.value)
                self.graph.originals[made.node] = self.graph.originals.get(source.node, source.node)
                return made
            rules = tuple(IndexRule(source.shape[axis], source.strides[axis], outside) for axis, _ in indexes)
            return elements.node("gather", node.dtype, start, *(self.read(i) for _, i in indexes), value=rules)

        return self.holding(picked(self.read(x), 0), spec)

    def concatenate(self, parts: Sequence[Traced], axis: int, like: Spec) -> Traced:
        """`like` gives the dtype and the order of the axes."""
        shapes = [part._spec.shape for part in parts]
        if len({(len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes}) > 1:
            raise Refusal(f"joining the shapes {' and '.join(map(str, shapes))}", f"All but axis {axis} must be equal.")
        ends = list(itertools.accumulate(shape[axis] for shape in shapes))
        whole = self.empty(laid_out_like(like, like.dtype, (*shapes[0][:axis], ends[-1], *shapes[0][axis + 1 :])))
        for part, end in zip(parts, ends, strict=True):
            place = (end - part._spec.shape[axis]) * whole._spec.strides[axis]
            self.write(self.view(whole, whole._spec._replace(shape=part._spec.shape), place), part)
        self.uses_shapes = True
        return whole

    def viewed(self, x: Traced, view: views.View) -> Traced:
        dtype, _, strides = x._spec
        return self.view(x, Spec(dtype, view.shape, view.strides(strides)), x._offset + view.offset(strides))


def laid_out_like(model: Spec | None, dtype: DType, shape: views.Shape) -> Spec:
    """In C order, if there is no model of the same rank."""
    order = views.axis_order(*model[1:]) if model and len(model.shape) == len(shape) else range(len(shape))
    return Spec(checked_dtype(dtype), shape, dense_strides(shape, order))
