"""The ATen operators that reduce, by name. Each entry takes the tracer, then the operator's own parameters."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from kgauge.fusion.frontends import totals
from kgauge.fusion.frontends.expressions import Expr, Fixed, term
from kgauge.fusion.frontends.frontend import Spec
from kgauge.fusion.frontends.torch.structural import asked, aten, require_float, spec_like
from kgauge.fusion.frontends.totals import Axes, cast, computed, reduced, total, widened
from kgauge.fusion.frontends.traced import Traced
from kgauge.fusion.frontends.tracing import Tracer
from kgauge.runtime import dtypes
from kgauge.runtime.device import HOST

Meaning = Callable[[Traced, Axes, Spec], Traced]
"""Takes the operand, the axes, and what torch gives for miniatures."""


@functools.cache
def first_result(operator: Any) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        found = operator(*args, **kwargs)
        return found[0] if isinstance(found, tuple) else found

    return call


def _axes(x: Traced, dim: Any) -> Axes:
    return totals.axes_of(x, None if isinstance(dim, Sequence) and not dim else dim)


def _plain(name: str, meaning: Meaning, axes_of: Callable[..., Axes] = _axes) -> Callable[..., Any]:
    def entry(trace: Tracer, x: Traced, *args: Any, **options: Any) -> Traced:
        like, (dim, keepdim, *_) = asked(trace, getattr(aten, name), x, *args, **options), (*args, None, None)
        axes = axes_of(x, dim)
        return totals.result(meaning(x, axes, like), axes, bool(keepdim), like.dtype, like)

    return entry


def _without_nan(x: Traced) -> Traced:
    return computed(Expr("where", Expr("isnan", x), Fixed(0), x), x._spec.dtype)


def _mean(x: Traced, axes: Axes, like: Spec) -> Traced:
    """As torch's own kernels do, it divides on the CPU and multiplies on the GPU."""
    return (totals.mean if x._trace.device == HOST else totals.quick_mean)(widened(x, like.dtype), axes)


def _logsumexp(x: Traced, axes: Axes, like: Spec) -> Traced:
    x = widened(x, like.dtype)
    top = reduced("maximum", x, axes)
    shift = computed(Expr("where", Expr("isinf", top), Fixed(0), top))
    return computed(Expr("log", total(Expr("softmax_exp", term(x) - shift), axes)) + shift)


def _extreme(name: str, combiner: str) -> Callable[..., Any]:
    def entry(trace: Tracer, x: Traced, *args: Any) -> Any:
        like, (dim, keepdim, *_) = asked(trace, first_result(getattr(aten, name)), x, *args), (*args, None, None)
        axes = _axes(x, dim)
        values = totals.result(totals.extreme(combiner, x, axes), axes, bool(keepdim), like.dtype, like)
        if dim is None:
            return values
        return values, totals.result(
            totals.place_of_extreme(combiner, x, axes), axes, bool(keepdim), dtypes.INT64, like
        )

    return entry


def _aminmax(trace: Tracer, x: Traced, *, dim: int | None = None, keepdim: bool = False) -> Any:
    like, axes = asked(trace, first_result(aten.aminmax), x, dim=dim, keepdim=keepdim), _axes(x, dim)
    found = (totals.extreme(combiner, x, axes) for combiner in ("minimum", "maximum"))
    return tuple(totals.result(each, axes, keepdim, like.dtype, like) for each in found)


def _variance(*, root: bool, with_mean: bool) -> Callable[..., Any]:
    def entry(trace: Tracer, x: Traced, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
        require_float(x)
        like, axes = asked(trace, aten.mean, x, dim, keepdim), _axes(x, dim)
        found = totals.moments(widened(x), axes, 1 if correction is None else correction)
        spread = computed(Expr("sqrt", found.variance)) if root else found.variance
        spread, mean = (totals.result(each, axes, keepdim, like.dtype, like) for each in (spread, found.mean))
        return (spread, mean) if with_mean else spread

    return entry


def _norm(trace: Tracer, x: Traced, order: Any = 2, dim: Any = None, keepdim: bool = False, **options: Any) -> Traced:
    order = 2 if order is None else order
    like, axes = asked(trace, aten.linalg_vector_norm, x, order, dim, keepdim, **options), _axes(x, dim)
    x = widened(x, like.dtype)
    found = totals.norm(x, order, axes) if math.prod(x._spec.shape) else total(x, axes)
    return totals.result(found, axes, keepdim, like.dtype, like)


def _scatter(adds: bool) -> Callable[..., Any]:
    def entry(trace: Tracer, x: Traced, dim: int, index: Traced, source: Any, **options: Any) -> Any:
        """Only one element of each row, as in the gradient of max or of a label's logit."""
        axes = totals.axes_of(x, dim)
        shape = tuple(1 if axis in axes else n for axis, n in enumerate(x._spec.shape))
        alike = not isinstance(source, Traced) or source._spec[:2] == (x._spec.dtype, shape)
        if options or not alike or index._spec[:2] != (dtypes.INT64, shape):
            return NotImplemented
        here = is_picked(x, axes, computed(Expr("checked_index", index, totals.count(x, axes))))
        return trace.compute(Expr("where", here, term(x) + source if adds else source, x), spec_like(trace, x))

    return entry


def is_picked(x: Traced, axes: Axes, index: Traced) -> Traced:
    places = totals.positions(x, axes)
    index = cast(index, places._spec.dtype)
    mask = computed(Expr("equal", places, index), dtypes.BOOL)
    x._trace.picks[x._trace.read(mask)] = axes, index
    return mask


_MEANINGS: dict[str, Meaning] = {
    "sum": lambda x, axes, like: total(widened(x, like.dtype), axes),
    "nansum": lambda x, axes, like: total(widened(_without_nan(x), like.dtype), axes),
    "prod": lambda x, axes, like: reduced("multiply", cast(x, like.dtype), axes),
    "mean": _mean,
    "amax": lambda x, axes, like: totals.extreme("maximum", x, axes),
    "amin": lambda x, axes, like: totals.extreme("minimum", x, axes),
    "argmax": lambda x, axes, like: totals.place_of_extreme("maximum", x, axes),
    "argmin": lambda x, axes, like: totals.place_of_extreme("minimum", x, axes),
    "count_nonzero": lambda x, axes, like: total(cast(cast(x, dtypes.BOOL), dtypes.INT64), axes),
    "logsumexp": _logsumexp,
}

REDUCTIONS: dict[str, Callable[..., Any]] = {
    **{name: _plain(name, meaning) for name, meaning in _MEANINGS.items()},
    # For these two, an empty list names no axis.
    "any": _plain("any", lambda x, axes, like: reduced("maximum", cast(x, dtypes.BOOL), axes), totals.axes_of),
    "all": _plain("all", lambda x, axes, like: reduced("minimum", cast(x, dtypes.BOOL), axes), totals.axes_of),
    "max": _extreme("max", "maximum"),
    "min": _extreme("min", "minimum"),
    "aminmax": _aminmax,
    "var": _variance(root=False, with_mean=False),
    "std": _variance(root=True, with_mean=False),
    "var_mean": _variance(root=False, with_mean=True),
    "std_mean": _variance(root=True, with_mean=True),
    "linalg_vector_norm": _norm,
    "norm": _norm,
    "scatter": _scatter(adds=False),
    "scatter_add": _scatter(adds=True),
}
