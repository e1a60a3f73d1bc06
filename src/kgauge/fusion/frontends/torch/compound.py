"""The ATen operators that are elementwise but for their several results, their halves or their steps.

Entries are called like those of `structural`.
"""

from collections.abc import Callable
from typing import Any

import torch

from kgauge.errors import InputError
from kgauge.fusion.frontends.expressions import Expr, Wide, term
from kgauge.fusion.frontends.frontend import Spec
from kgauge.fusion.frontends.torch.elementwise import where
from kgauge.fusion.frontends.torch.structural import aten, axis_of, narrowed, require_float, spec_like
from kgauge.fusion.frontends.traced import Traced
from kgauge.fusion.frontends.tracing import Tracer
from kgauge.runtime import dtypes
from kgauge.runtime.device import HOST


def _halves(trace: Tracer, x: Traced, axis: int) -> tuple[Traced, Traced]:
    if not x._spec.shape or x._spec.shape[axis] % 2:
        raise InputError(f"glu needs an even extent along axis {axis}, but the shape is {x._spec.shape}.")
    half = x._spec.shape[axis] // 2
    return narrowed(trace, x, axis, slice(half)), narrowed(trace, x, axis, slice(half, None))


def _like_product(trace: Tracer, meaning: Expr, *operands: Traced) -> Traced:
    return trace.compute(meaning, trace.result_of(aten.mul, operands[:2], {}))


def _glu(trace: Tracer, x: Traced, axis: int = -1) -> Traced:
    a, b = _halves(trace, x, axis)
    require_float(x)
    return _like_product(trace, term(a) * Expr("sigmoid", b), a, b)


def _glu_backward(trace: Tracer, g: Traced, x: Traced, axis: int) -> Traced:
    a, b = _halves(trace, x, axis)
    s = Expr("sigmoid", b)
    parts = [_like_product(trace, meaning, g, a) for meaning in (s * g, (1 - s) * s * g * a)]
    return trace.concatenate(parts, axis_of(x, axis), x._spec)


def _log_sigmoid(trace: Tracer, x: Traced) -> tuple[Traced, Traced]:
    spec = trace.result_of(torch.nn.functional.logsigmoid, [x], {})
    spec = spec if trace.device == HOST else spec_like(trace, x)  # only the CPU's kernel drops the layout
    return trace.compute(Expr("log_sigmoid", x), spec), trace.empty(Spec(spec.dtype, (0,), (1,)))


def _frexp(trace: Tracer, x: Traced) -> tuple[Traced, Traced]:
    require_float(x)
    spec = spec_like(trace, x)
    wide = spec._replace(dtype=dtypes.FLOAT64 if spec.dtype.bits == 64 else dtypes.FLOAT32)
    exponent = trace.compute(Expr("exponent", x), wide)
    return trace.compute(Expr("mantissa", x), spec), trace.compute(
        Expr("full", exponent), spec._replace(dtype=dtypes.INT32)
    )


def _power(trace: Tracer, x: Any, exponent: Any) -> Any:
    """torch cubes a 16-bit float in two steps, and rounds each."""
    if not (isinstance(x, Traced) and x._spec.dtype.kind == "f" and x._spec.dtype.bits == 16):
        return NotImplemented
    if type(exponent) not in (int, float) or exponent != 3:
        return NotImplemented
    return _like_product(trace, term(_like_product(trace, term(x) * x, x, x)) * x, x, x)


def _divide(trace: Tracer, a: Any, b: Any, *, rounding_mode: str | None = None) -> Any:
    """Before it truncates, torch rounds a 16-bit quotient."""
    if rounding_mode != "trunc":
        return NotImplemented
    spec = trace.result_of(aten.div, (a, b), {"rounding_mode": "trunc"})
    if spec.dtype.kind != "f" or spec.dtype.bits != 16:
        return NotImplemented
    return trace.compute(Expr("trunc", trace.compute(Expr("divide", a, Wide(b)), spec)), spec)


COMPOUND: dict[str, Callable[..., Any]] = {
    "glu": _glu,
    "glu_backward": _glu_backward,
    "log_sigmoid_forward": _log_sigmoid,
    "log_sigmoid_backward": lambda trace, g, x, buffer: _like_product(trace, Expr("sigmoid", -term(x)) * g, g, x),
    "_prelu_kernel_backward": lambda trace, g, x, weight: tuple(
        _like_product(trace, where("greater", x, 0, *pair), g, x) for pair in ((g, term(g) * weight), (0, term(g) * x))
    ),
    "frexp": _frexp,
    "pow": _power,
    "div": _divide,
}
