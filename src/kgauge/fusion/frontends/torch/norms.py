"""Softmax and the normalisation layers, forward and backward, in terms of plain reductions.

torch's own decompositions say the same, but loading them takes longer than a whole first call.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kgauge.errors import InputError
from kgauge.fusion.frontends import totals
from kgauge.fusion.frontends.expressions import Expr, Fixed, term
from kgauge.fusion.frontends.frontend import Spec
from kgauge.fusion.frontends.torch.reductions import first_result
from kgauge.fusion.frontends.torch.structural import asked, aten, require_float
from kgauge.fusion.frontends.totals import Axes, computed, quick_mean, reduced, total, widened
from kgauge.fusion.frontends.traced import Traced
from kgauge.fusion.frontends.tracing import Tracer, laid_out_like
from kgauge.runtime import dtypes
from kgauge.runtime.arrays.torch import from_torch_dtype
from kgauge.runtime.device import HOST
from kgauge.runtime.dtypes import DType

_Gradients = tuple[Traced | None, ...]


def contiguous(x: Traced | Expr, dtype: DType) -> Traced:
    return totals.result(x if isinstance(x, Traced) else computed(x), (), True, dtype)


def _shifted(trace: Tracer, x: Traced, dim: int) -> tuple[Traced, Traced, Axes]:
    asked(trace, aten._softmax, x, dim, False)
    axes = totals.axes_of(x, dim)
    top = reduced("maximum", x, axes)
    return computed(term(x) - top), top, axes


def _softmax(trace: Tracer, x: Traced, dim: int, to_float: bool, *, safe: bool = False) -> Traced:
    (shifted, top, axes), dtype = _shifted(trace, x, dim), dtypes.FLOAT32 if to_float else x._spec.dtype
    weights = computed(Expr("softmax_exp" if dtype.bits == 16 else "exp", shifted))
    shares = term(weights) * computed(Expr("reciprocal", total(weights, axes)))
    return contiguous(Expr("where", Expr("equal", top, Fixed(-math.inf)), Fixed(0), shares) if safe else shares, dtype)


def _safe_softmax(trace: Tracer, x: Traced, dim: int, dtype: Any = None) -> Traced:
    return _softmax(trace, totals.cast(x, from_torch_dtype(dtype)) if dtype else x, dim, False, safe=True)


def _log_softmax(trace: Tracer, x: Traced, dim: int, to_float: bool) -> Traced:
    shifted, _, axes = _shifted(trace, x, dim)
    logarithm = computed(Expr("log", total(Expr("softmax_exp", shifted), axes)))
    return contiguous(term(shifted) - logarithm, dtypes.FLOAT32 if to_float else x._spec.dtype)


def _require_alike(g: Traced, y: Traced) -> None:
    if g._spec.dtype != y._spec.dtype:
        raise InputError(f"The gradient is {g._spec.dtype}, but the result that it belongs to is {y._spec.dtype}.")


def _softmax_backward(trace: Tracer, g: Traced, y: Traced, dim: int, dtype: torch.dtype) -> Traced:
    _require_alike(g, y)
    return contiguous(term(y) * (term(g) - total(term(y) * g, totals.axes_of(y, dim))), from_torch_dtype(dtype))


def _log_softmax_backward(trace: Tracer, g: Traced, y: Traced, dim: int, dtype: torch.dtype) -> Traced:
    _require_alike(g, y)
    return contiguous(term(g) - Expr("exp", y) * total(g, totals.axes_of(y, dim)), from_torch_dtype(dtype))


def _trailing(x: Traced, shape: Sequence[int], *parameters: Traced | None) -> Axes:
    found = [x._spec.shape[-len(shape) :], *(each._spec.shape for each in parameters if each)]
    if not shape or any(each != tuple(shape) for each in found):
        raise InputError(
            f"The normalised shape {tuple(shape)} must end the input's, and be the weight's and the bias's."
        )
    return tuple(range(len(x._spec.shape)))[-len(shape) :]


def _normalised(x: Traced, axes: Axes, weight: Traced | None, bias: Traced | None, eps: Any) -> tuple[Traced, ...]:
    """The result, the mean, and the reciprocal of the standard deviation."""
    found = totals.moments(widened(x), axes)
    scale = computed(Expr("rsqrt", term(found.variance) + eps))
    y = term(found.deviations) * scale
    y = Expr("multiply_add", y, weight, bias) if weight and bias else y * weight if weight else y + bias if bias else y
    centre = found.mean if totals.count(x, axes) else total(widened(x), axes)
    return computed(y), centre, scale


def _normalised_backward(
    g: Traced, x: Traced, axes: Axes, centre: Traced | None, scale: Traced, weight: Traced | None
) -> tuple[Traced, Traced]:
    """The input's gradient, and the terms of the weight's."""
    unit = computed((term(x) - centre if centre else term(x)) * scale)
    weighted = computed(term(g) * weight) if weight else widened(g)
    rest = Expr("multiply_add", unit, computed(-term(quick_mean(term(weighted) * unit, axes))), weighted)
    return computed((rest - quick_mean(weighted, axes) if centre else rest) * scale), computed(term(g) * unit)


def _layer_norm(trace: Tracer, x: Traced, shape: Sequence[int], weight: Any, bias: Any, eps: Any) -> tuple[Traced, ...]:
    axes = _trailing(x, shape, weight, bias)
    asked(trace, first_result(aten.native_layer_norm), x, [min(n, 2) for n in shape], weight, bias, eps)
    y, *statistics = _normalised(x, axes, weight, bias, eps)
    kept = (weight or bias or x)._spec.dtype if trace.device == HOST else y._spec.dtype
    return contiguous(y, x._spec.dtype), *(contiguous(each, kept) for each in statistics)


def _sums(terms: Sequence[Traced], axes: Axes, parameters: Sequence[Any], wanted: Sequence[bool]) -> _Gradients:
    return tuple(
        totals.result(total(each, axes), axes, False, parameter._spec.dtype) if parameter and needed else None
        for each, parameter, needed in zip(terms, parameters, wanted, strict=True)
    )


def _layer_norm_backward(
    trace: Tracer,
    g: Traced,
    x: Traced,
    shape: Sequence[int],
    centre: Any,
    scale: Traced,
    weight: Any,
    bias: Any,
    wanted: Any,
) -> _Gradients:
    axes = _trailing(x, shape)
    gradient, terms = _normalised_backward(g, x, axes, centre, scale, weight)
    sums = _sums((terms, g), tuple(range(axes[0])), (weight, bias), wanted[1:])
    return contiguous(gradient, x._spec.dtype) if wanted[0] else None, *sums


def _rms_norm_backward(
    trace: Tracer, g: Traced, x: Traced, shape: Sequence[int], scale: Traced, weight: Any, wanted: Any
) -> _Gradients:
    return _layer_norm_backward(trace, g, x, shape, None, scale, weight, None, [*wanted, False])[:2]


def _in_groups(x: Any, axis: int, groups: int, rank: int) -> Any:
    """With its channels as two axes, and then new ones up to `rank`."""
    if x is None:
        return None
    (dtype, shape, strides), size = x._spec, x._spec.shape[axis] // groups
    shape = (*shape[:axis], groups, size, *shape[axis + 1 :])
    strides = (*strides[:axis], size * strides[axis], *strides[axis:])
    added = rank - len(shape)
    return x._trace.view(x, Spec(dtype, (*shape, *[1] * added), (*strides, *[0] * added)), x._offset)


def _in_channels(x: Traced, like: Spec, axis: int) -> Traced:
    """The reverse, as an array of its own."""
    trace: Tracer = x._trace
    whole = trace.empty(like)
    trace.write(_in_groups(whole, axis, x._spec.shape[axis], len(x._spec.shape)), x)
    return whole


def _group_norm(
    trace: Tracer, x: Traced, weight: Any, bias: Any, batch: int, channels: int, size: int, groups: int, eps: Any
) -> tuple[Traced, ...]:
    rank = len(x._spec.shape) + 1
    if (
        x._spec.shape[:2] != (batch, channels)
        or channels % groups
        or any(p and p._spec.shape != (channels,) for p in (weight, bias))
    ):
        raise InputError(f"The shape {x._spec.shape} does not fit {groups} groups of {channels} channels in all.")
    require_float(x)
    axes, parameters = tuple(range(2, rank)), (_in_groups(each, 0, groups, rank - 1) for each in (weight, bias))
    y, *statistics = _normalised(_in_groups(x, 1, groups, rank), axes, next(parameters), next(parameters), eps)
    kept = (weight or bias or x)._spec.dtype
    return _in_channels(y, x._spec.dense(), 1), *(totals.result(each, axes, False, kept) for each in statistics)


def _group_norm_backward(
    trace: Tracer, g: Traced, x: Traced, centre: Traced, scale: Traced, weight: Any, *rest: Any
) -> _Gradients:
    (_, channels, _, groups, wanted), rank = rest, len(x._spec.shape) + 1
    g, grouped, centre, scale = (_in_groups(each, 1, groups, rank) for each in (g, x, centre, scale))
    gradient, terms = _normalised_backward(
        g, grouped, tuple(range(2, rank)), centre, scale, _in_groups(weight, 0, groups, rank - 1)
    )
    like = laid_out_like(None, (weight or x)._spec.dtype, (channels,))
    sums = _sums((terms, g), (0, *range(3, rank)), (weight or x,) * 2, wanted[1:])
    return _in_channels(gradient, x._spec.dense(), 1) if wanted[0] else None, *(
        each and _in_channels(each, like, 0) for each in sums
    )


NORMS: dict[str, Callable[..., Any]] = {
    "_softmax": _softmax,
    "_safe_softmax": _safe_softmax,
    "_log_softmax": _log_softmax,
    "_softmax_backward_data": _softmax_backward,
    "_log_softmax_backward_data": _log_softmax_backward,
    "native_layer_norm": _layer_norm,
    "native_layer_norm_backward": _layer_norm_backward,
    "_fused_rms_norm_backward": _rms_norm_backward,  # its forward pass is made of plain operators
    "native_group_norm": _group_norm,
    "native_group_norm_backward": _group_norm_backward,
}
