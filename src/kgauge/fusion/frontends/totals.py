"""Reductions as torch, NumPy and CuPy share them, written with the IR's four.

Each keeps the reduced axes with an extent of 1, and gives the dtype that it accumulates in.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from kgauge.errors import InputError
from kgauge.fusion.frontends.expressions import Expr, Fixed, Wide, term
from kgauge.fusion.frontends.frontend import Spec
from kgauge.fusion.frontends.one_hot import one_hot_rows
from kgauge.fusion.frontends.traced import Traced
from kgauge.fusion.frontends.tracing import Tracer, laid_out_like
from kgauge.fusion.ir import views
from kgauge.fusion.ir.graph import compute_dtype
from kgauge.fusion.ir.reductions import identity
from kgauge.fusion.ir.tensors import Ref, TensorNode
from kgauge.runtime import dtypes
from kgauge.runtime.arrays.view import contiguous_strides
from kgauge.runtime.dtypes import DType

Axes = tuple[int, ...]
_LONGEST_HELD, _SAMPLED = 262_144, 16


def axes_of(x: Traced, given: int | Sequence[int] | None) -> Axes:
    """All of them, for None. A 0-d array takes 0 and −1."""
    rank = len(x._spec.shape)
    if given is None:
        return tuple(range(rank))
    axes = sorted(views.normalise_axis(axis, rank or 1) for axis in (given if isinstance(given, Sequence) else [given]))
    if len(set(axes)) < len(axes):
        raise InputError(f"An axis comes twice in {given}.")
    return tuple(axes[:rank])


def _arrays_in(meaning: Any) -> Iterator[Traced]:
    if isinstance(meaning, Traced):
        yield meaning
    for operand in meaning.operands if isinstance(meaning, Expr) else meaning if isinstance(meaning, Wide) else ():
        yield from _arrays_in(operand)


def computed(meaning: Expr, dtype: DType | None = None) -> Traced:
    """Laid out like its largest operand. Unless a dtype is given, it has that in which its first one is computed."""
    arrays = list(_arrays_in(meaning))
    shape = views.broadcast_shapes([x._spec.shape for x in arrays])
    largest = max(arrays, key=lambda x: math.prod(n for n, stride in zip(*x._spec[1:], strict=True) if stride))
    model = largest._spec.dense() if largest._spec.shape == shape else None
    found: Traced = largest._trace.compute(
        meaning, laid_out_like(model, dtype or compute_dtype(arrays[0]._spec.dtype), shape)
    )
    return found


def cast(x: Traced, dtype: DType) -> Traced:
    return x if x._spec.dtype == dtype else computed(Expr("full", x), dtype)


def widened(x: Traced, dtype: DType | None = None) -> Traced:
    """Converted to `dtype`, and from there to what sums of it accumulate in."""
    dtype = dtype or x._spec.dtype
    return cast(cast(x, dtype), dtypes.INT32 if dtype.kind == "b" else compute_dtype(dtype))


def count(x: Traced, axes: Axes) -> int:
    x._trace.constants_vary = True  # a size must not be compiled in, here or in the backward pass
    return math.prod(x._spec.shape[axis] for axis in axes)


def reduced(combiner: str, x: Traced, axes: Axes) -> Traced:
    trace: Tracer = x._trace
    x = cast(x, compute_dtype(x._spec.dtype))
    (dtype, shape, _), trace.uses_shapes = x._spec, True
    spec = laid_out_like(x._spec.dense(), dtype, tuple(1 if axis in axes else n for axis, n in enumerate(shape)))
    if math.prod(shape) == math.prod(spec.shape) > 0:
        return x
    if not math.prod(shape):
        return trace.compute(Expr("full", Fixed(identity(combiner, dtype))), spec)
    source = trace.read(x)
    if combiner == "add" and (rows := one_hot_rows(trace, source, axes, spec)):
        n = count(x, axes)
        is_there = Expr("bitwise_and", Expr("greater_equal", rows.place, Fixed(0)), Expr("less", rows.place, n))
        last = Expr("where", computed(is_there, dtypes.BOOL), rows.picked, rows.others)
        return trace.compute(term(rows.others) * (n - 1) + last, spec)
    kept = (0 if axis in axes else stride for axis, stride in enumerate(source.strides))
    extents, steps = ([values[axis] for axis in axes] for values in (shape, source.strides))
    terms = Ref(source.node, (*spec.shape, *extents), (*kept, *steps), source.offset)
    return trace.holding(trace.graph.add(TensorNode("reduce", *spec, (terms,), combiner), trace.line), spec)


def total(x: Traced | Expr, axes: Axes) -> Traced:
    return reduced("add", x if isinstance(x, Traced) else computed(x), axes)


def mean(x: Traced | Expr, axes: Axes) -> Traced:
    x = x if isinstance(x, Traced) else computed(x)
    return computed(term(total(x, axes)) / count(x, axes))


def quick_mean(x: Traced | Expr, axes: Axes) -> Traced:
    """It multiplies by a reciprocal, as torch's GPU kernels do, and so may be an ulp further off."""
    x = x if isinstance(x, Traced) else computed(x)
    return computed(term(total(x, axes)) * (1 / n if (n := count(x, axes)) else math.nan))


def extreme(combiner: str, x: Traced, axes: Axes) -> Traced:
    if not all(x._spec.shape[axis] for axis in axes):
        raise InputError(f"An axis of the shape {x._spec.shape} is empty, so it has no {combiner}.")
    return reduced(combiner, x, axes)


def positions(x: Traced, axes: Axes) -> Traced:
    """Each element's number among those that share its other axes."""
    extents = [x._spec.shape[axis] for axis in axes]
    iota, steps = x._trace.iota(math.prod(extents)), dict(zip(axes, contiguous_strides(extents), strict=True))
    shape = tuple(n if axis in axes else 1 for axis, n in enumerate(x._spec.shape))
    found: Traced = x._trace.view(
        iota, Spec(iota._spec.dtype, shape, tuple(steps.get(a, 0) for a in range(len(shape)))), 0
    )
    return found


def place_of_extreme(combiner: str, x: Traced, axes: Axes) -> Traced:
    """The first, where a NaN beats any number."""
    x, places = cast(x, compute_dtype(x._spec.dtype)), positions(x, axes)
    found = computed(Expr("bitwise_or", Expr("equal", x, extreme(combiner, x, axes)), Expr("isnan", x)), dtypes.BOOL)
    dtype = places._spec.dtype
    return reduced("minimum", computed(Expr("where", found, places, Fixed(identity("minimum", dtype))), dtype), axes)


class Spread(NamedTuple):
    mean: Traced
    deviations: Traced
    variance: Traced


def moments(x: Traced, axes: Axes, correction: Any = 0) -> Spread:
    """Around a rough mean. The pass that sums the squares also finds that one's error, and corrects for it."""
    n, rough = count(x, axes), quick_mean(_sample(x, axes), axes)
    deviations = computed(term(x) - rough)
    error = quick_mean(deviations, axes)
    squares = term(total(term(deviations) * deviations, axes)) - term(error) * error * n
    freedom = max(n - correction, 0)
    variance = computed(Expr("maximum", squares, Fixed(0)) * (1 / freedom if freedom else math.inf))
    exact = computed(Expr("where", Expr("isinf", rough), rough, term(rough) + error))
    return Spread(exact, computed(term(deviations) - error), variance)


def _sample(x: Traced, axes: Axes) -> Traced:
    """All of it where it stays in registers. Otherwise a sixteenth, which saves a pass over memory.

    The mean of a sixteenth lies within four standard deviations of the true one, whatever the data.
    """
    (_, shape, strides), order = x._spec, views.axis_order(*x._spec[1:])
    fastest = next((axis for axis in reversed(order) if shape[axis] > 1 and strides[axis]), None)
    long = count(x, axes) > (_LONGEST_HELD if fastest in axes else _LONGEST_HELD // 64)
    if not long or (axis := next((a for a in order if a in axes and shape[a] >= _SAMPLED), None)) is None:
        return x
    part = -(-shape[axis] // _SAMPLED)
    found: Traced = x._trace.viewed(x, views.narrow(shape, axis, slice(part + -part % (8 if axis == fastest else 1))))
    return found


def norm(x: Traced, order: Any, axes: Axes) -> Traced:
    size = Expr("abs", x)
    if order in (math.inf, -math.inf):
        return extreme("maximum" if order > 0 else "minimum", computed(size), axes)
    if order == 0:
        return total(Expr("not_equal", x, Fixed(0)), axes)
    if order == 1:
        return total(size, axes)
    if order == 2:
        return computed(Expr("sqrt", total(term(x) * x, axes)))
    return computed(Expr("power", total(Expr("power", size, order), axes), 1 / order))


def result(x: Traced, axes: Axes, keep: bool, dtype: DType, like: Spec | None = None) -> Traced:
    """An array of its own, with the axes in the order of `like`."""
    trace = x._trace
    if not keep:
        x = trace.viewed(
            x,
            views.basic_index(x._spec.shape, tuple(0 if a in axes else slice(None) for a in range(len(x._spec.shape)))),
        )
    found: Traced = trace.compute(Expr("full", x), laid_out_like(like, dtype, x._spec.shape))
    return found
