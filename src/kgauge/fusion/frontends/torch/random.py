"""The ATen operators that draw random numbers. Each draw is a stream of Philox bits under the call's one seed."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from kgauge.errors import InputError
from kgauge.fusion.frontends.expressions import Expr, Fixed, term
from kgauge.fusion.frontends.frontend import Spec
from kgauge.fusion.frontends.torch.structural import aten, new_spec, spec_like
from kgauge.fusion.frontends.traced import Traced
from kgauge.fusion.frontends.tracing import Tracer
from kgauge.fusion.ir.graph import compute_dtype
from kgauge.runtime import dtypes
from kgauge.runtime.arrays.torch import to_torch_dtype

_SIGNIFICANT_BITS = {dtypes.BFLOAT16: 8, dtypes.FLOAT16: 11, dtypes.FLOAT32: 24, dtypes.FLOAT64: 53}


def _bits(trace: Tracer, spec: Spec, count: int) -> Traced:
    """Whole numbers below 2 to the `count`."""
    bits = trace.random_bits(spec)
    if count > 32:
        high = Expr("left_shift", bits, Fixed(32))
        bits = trace.compute(
            Expr("bitwise_or", high, trace.random_bits(spec)), bits._spec._replace(dtype=dtypes.UINT64)
        )
    return trace.compute(Expr("right_shift", bits, Fixed(bits._spec.dtype.bits - count)), bits._spec)


def _unit(trace: Tracer, spec: Spec) -> Traced:
    """From 0 up to 1, in steps that the dtype holds exactly, so that 1 itself never comes."""
    if spec.dtype not in _SIGNIFICANT_BITS:
        raise InputError(f"There are no uniform or normal numbers of dtype {spec.dtype}.")
    count = _SIGNIFICANT_BITS[spec.dtype]
    return trace.compute(
        Expr("multiply", _bits(trace, spec, count), Fixed(2.0**-count)), spec._replace(dtype=compute_dtype(spec.dtype))
    )


def _uniform(trace: Tracer, spec: Spec, low: Any = 0, high: Any = 1) -> Traced:
    if low > high:
        raise InputError(f"There are no numbers from {low} up to {high}.")
    unit = _unit(trace, spec)
    if (low, high) == (0, 1):
        return trace.compute(Expr("full", unit), spec)
    value = trace.compute(Expr("full", trace.compute(term(unit) * (high - low) + low, unit._spec)), spec)
    return trace.compute(Expr("where", Expr("equal", value, high), low, value), spec)


def _normal(trace: Tracer, spec: Spec, mean: Any = None, std: Any = None) -> Traced:
    """By Box and Muller's method."""
    wide = spec._replace(dtype=compute_dtype(spec.dtype))
    radius = Expr("sqrt", Expr("log", 1 - term(_unit(trace, wide))) * -2)
    value = radius * Expr("cos", term(_unit(trace, wide)) * (2 * math.pi))
    if std is not None and not isinstance(std, Traced) and std < 0:
        raise InputError(f"A standard deviation cannot be {std}.")
    value = value if std is None else value * std
    return trace.compute(Expr("full", trace.compute(value if mean is None else value + mean, wide)), spec)


def _bernoulli(trace: Tracer, spec: Spec, p: Any) -> Traced:
    if not isinstance(p, Traced) and not 0 <= p <= 1:
        raise InputError(f"A probability must be from 0 to 1, but is {p}.")
    wide = dtypes.FLOAT64 if isinstance(p, Traced) and p._spec.dtype == dtypes.FLOAT64 else dtypes.FLOAT32
    return trace.compute(Expr("less", _unit(trace, spec._replace(dtype=wide)), p), spec)


def _dropout(trace: Tracer, x: Traced, p: Any, train: bool | None) -> tuple[Traced, Traced]:
    spec, keep = spec_like(trace, x), 1.0 if train is False else 1 - p
    mask = _bernoulli(trace, spec._replace(dtype=dtypes.BOOL), keep)
    return trace.compute(term(x) * mask * (1 / keep if keep else 0.0), spec), mask


def _integers(trace: Tracer, spec: Spec, *bounds: int) -> Traced:
    low, high = (0, *bounds)[-2:]
    if not 0 < high - low < 2**62:
        raise InputError(f"Cannot draw whole numbers from {low} up to {high}.")
    count = high - low
    # A remainder favours the smaller values by at most the count over 2⁶³.
    bits = _bits(trace, spec, count.bit_length() - 1 or 1) if count & (count - 1) == 0 else _bits(trace, spec, 63)
    drawn = Expr("fmod", bits, Fixed(count)) if count == 1 or count & (count - 1) else term(bits)
    return trace.compute(Expr("full", trace.compute(drawn + low, spec._replace(dtype=dtypes.INT64))), spec)


def _randint(trace: Tracer, *args: Any, dtype: Any = None, **options: Any) -> Traced:
    return _integers(
        trace, new_spec(trace, args[-1], dtype=dtype or to_torch_dtype(dtypes.INT64), **options), *args[:-1]
    )


def _normal_of(trace: Tracer, mean: Any, std: Any = 1.0, shape: Sequence[int] | None = None, **options: Any) -> Traced:
    spec = trace.result_of(aten.add, (mean, std), {}) if shape is None else new_spec(trace, shape, **options)
    return _normal(trace, spec, mean, std)


RANDOM: dict[str, Callable[..., Any]] = {
    "rand": lambda trace, shape, **options: _uniform(trace, new_spec(trace, shape, **options)),
    "rand_like": lambda trace, x, **options: _uniform(trace, spec_like(trace, x, **options)),
    "uniform_": lambda trace, x, *bounds: _uniform(trace, spec_like(trace, x), *bounds),
    "randn": lambda trace, shape, **options: _normal(trace, new_spec(trace, shape, **options)),
    "randn_like": lambda trace, x, **options: _normal(trace, spec_like(trace, x, **options)),
    "normal": _normal_of,
    "normal_": lambda trace, x, *moments: _normal(trace, spec_like(trace, x), *moments),
    "randint": _randint,
    "randint_like": lambda trace, x, *bounds, **options: _integers(trace, spec_like(trace, x, **options), *bounds),
    "bernoulli": lambda trace, x, p=None: _bernoulli(trace, spec_like(trace, x), x if p is None else p),
    "bernoulli_": lambda trace, x, p=0.5: _bernoulli(trace, spec_like(trace, x), p),
    "native_dropout": _dropout,
}
