"""The ATen operators of the loss functions, forward and backward. Each entry has the operator's own parameters."""

from collections.abc import Callable
from typing import Any

from kgauge.errors import InputError
from kgauge.fusion.frontends import totals
from kgauge.fusion.frontends.expressions import Expr, Fixed, Wide, term
from kgauge.fusion.frontends.torch.elementwise import where
from kgauge.fusion.frontends.torch.norms import contiguous
from kgauge.fusion.frontends.torch.reductions import is_picked
from kgauge.fusion.frontends.torch.structural import aten, require_float
from kgauge.fusion.frontends.totals import computed, total
from kgauge.fusion.frontends.traced import Traced
from kgauge.fusion.frontends.tracing import Tracer, laid_out_like
from kgauge.fusion.ir import views
from kgauge.fusion.ir.graph import compute_dtype
from kgauge.fusion.ir.layout import Outside
from kgauge.runtime import dtypes

_NONE, _MEAN = 0, 1  # torch's codes for `reduction`


def _class_axis(x: Traced) -> int:
    return min(len(x._spec.shape) - 1, 1)


def _label_weights(
    trace: Tracer, x: Traced, labels: Traced, weight: Traced | None, ignored: Any
) -> tuple[Traced, Traced]:
    """Which labels count, and how much."""
    (dtype, shape, _), axis = x._spec, _class_axis(x)
    if (
        not shape
        or labels._spec.shape != (*shape[:axis], *shape[axis + 1 :])
        or (weight and weight._spec[:2] != (dtype, (shape[axis],)))
    ):
        raise InputError(
            f"Scores of the shape {shape} need one label for each row, and one weight of their dtype for each class."
        )
    if dtype.kind != "f" or labels._spec.dtype not in (dtypes.INT64, dtypes.UINT8):
        raise InputError(f"Scores must be floats and labels int64, but they are {dtype} and {labels._spec.dtype}.")
    labels = totals.cast(labels, dtypes.INT64)
    counts = computed(Expr("not_equal", labels, ignored), dtypes.BOOL)
    checked = computed(
        Expr("checked_index", Expr("where", counts, labels, Fixed(0)), totals.count(x, (axis,))), dtypes.INT64
    )
    counts = computed(Expr("bitwise_and", counts, computed(Expr("greater_equal", checked, Fixed(0)), dtypes.BOOL)))
    spec = laid_out_like(None, dtype, labels._spec.shape)
    each = trace.gather(weight, [(0, labels)], [None] * len(spec.shape), spec, Outside.CLAMPS) if weight else Fixed(1)
    return counts, computed(Expr("where", counts, each, Fixed(0)), compute_dtype(dtype))


def _nll_loss(
    trace: Tracer, x: Traced, labels: Traced, weight: Any, reduction: int, ignored: Any
) -> tuple[Traced, Traced]:
    counts, weights = _label_weights(trace, x, labels, weight, ignored)
    (dtype, shape, _), axis, axes = x._spec, _class_axis(x), totals.axes_of(labels, None)
    others, spec = [a for a in range(len(shape)) if a != axis], laid_out_like(None, dtype, labels._spec.shape)
    picked = trace.gather(x, [(axis, totals.cast(labels, dtypes.INT64))], others, spec, Outside.CLAMPS)
    losses = computed(Expr("where", counts, -term(picked) * weights, Fixed(0)), weights._spec.dtype)
    if reduction == _NONE and axes:
        return contiguous(losses, dtype), trace.compute(Expr("full", Fixed(0)), laid_out_like(None, dtype, ()))
    loss, whole = total(losses, axes), total(weights, axes)
    loss = computed(term(loss) / whole) if reduction == _MEAN else loss
    return totals.result(loss, axes, False, dtype), totals.result(whole, axes, False, dtype)


def _nll_loss_backward(
    trace: Tracer, g: Traced, x: Traced, labels: Traced, weight: Any, reduction: int, ignored: Any, whole: Traced
) -> Traced:
    counts, weights = _label_weights(trace, x, labels, weight, ignored)
    slope = -(term(g) / whole if reduction == _MEAN else term(g)) * weights
    slopes, axis = computed(Expr("where", counts, slope, Fixed(0)), x._spec.dtype), _class_axis(x)
    labels, slopes = (
        trace.viewed(each, views.basic_index(each._spec.shape, (*[slice(None)] * axis, None)))
        for each in (labels, slopes)
    )
    return trace.compute(
        Expr("where", is_picked(x, (axis,), labels), slopes, Fixed(0)), laid_out_like(None, *x._spec[:2])
    )


def _of_differences(name: str, loss: Callable[..., Expr]) -> Callable[..., Traced]:
    def entry(trace: Tracer, x: Traced, target: Traced, reduction: int = _MEAN, *more: Any) -> Traced:
        spec = trace.result_of(getattr(aten, name), (x, target, _NONE, *more), {})
        losses = trace.compute(loss(term(x) - target, *more), spec)
        if reduction == _NONE:
            return losses
        axes = totals.axes_of(losses, None)
        return totals.result((totals.mean if reduction == _MEAN else total)(losses, axes), axes, False, spec.dtype)

    return entry


def _of_differences_backward(slope: Callable[..., Expr]) -> Callable[..., Traced]:
    def entry(trace: Tracer, g: Traced, x: Traced, target: Traced, reduction: int, *more: Any) -> Traced:
        require_float(x)
        differences = computed(term(x) - target)
        count = totals.count(differences, totals.axes_of(differences, None)) if reduction == _MEAN else 1
        return contiguous(slope(term(differences), *more) * g * (1 / (count or 1)), x._spec.dtype)

    return entry


def _huber(d: Expr, delta: Any = 1.0) -> Expr:
    return where("less", Expr("abs", d), delta, d * d * 0.5, (Expr("abs", d) - 0.5 * delta) * delta)


def _smooth_l1(d: Expr, beta: Any = 1.0) -> Expr:
    return where("less", Expr("abs", d), beta, d * d * 0.5 / beta, Expr("abs", d) - 0.5 * beta)


def _smooth_l1_slope(d: Expr, beta: Any) -> Expr:
    return where("less_equal", d, -beta, -1, where("greater_equal", d, beta, 1, d / beta))


LOSSES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("nll_loss_forward", "nll_loss2d_forward"), _nll_loss),
    **dict.fromkeys(("nll_loss_backward", "nll_loss2d_backward"), _nll_loss_backward),
    "mse_loss": _of_differences("mse_loss", lambda d: d * d),
    "mse_loss_backward": _of_differences_backward(lambda d: d * 2),
    "huber_loss": _of_differences("huber_loss", _huber),
    "huber_loss_backward": _of_differences_backward(lambda d, delta: Expr("clamp", d, Wide(-delta), Wide(delta))),
    "smooth_l1_loss": _of_differences("smooth_l1_loss", _smooth_l1),
    "smooth_l1_loss_backward": _of_differences_backward(_smooth_l1_slope),
}
