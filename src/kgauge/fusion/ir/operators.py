"""The operator table. An operator is one row: the code generator, autograd, the tests and the docs all read it."""

import enum
import math
from collections.abc import Callable
from typing import Any, NamedTuple


class Kind(enum.Enum):
    SMOOTH = enum.auto()  # its operands have the result's dtype
    SELECT = enum.auto()  # as SMOOTH, but the result is one of the operands up to sign, so it needs no rounding
    STEP = enum.auto()  # as SMOOTH, but it jumps, so its operands are first rounded as eager would round them
    TEST = enum.auto()  # as STEP, but the result is a bool and the operands are promoted among themselves


class Op(NamedTuple):
    """C++ templates take the operands as {0}, {1}, …; {T} is the type computed in, and {F} the storage format.

    `gradient(g, y, *operands)` takes the result's gradient and the result, and gives each operand's gradient or
    None. Its arguments are terms: they have Python's operators, and each row of this table as a method.
    """

    name: str
    arity: int
    cuda: str | None  # for floats
    integer: str | None = None  # for integers and bools
    kind: Kind = Kind.SMOOTH
    ulps: float = 0  # the largest error in float32 and float64; 0 is exact, or correctly rounded
    floor: float = 0  # an absolute error on top, in float32, where the formula cancels or has a steep tail
    cancels: bool = False  # the ulps are those of the largest operand, since the result can be far smaller
    fast: str | None = None  # an approximation that is good enough for a 16-bit result
    gradient: Callable[..., Any] | None = None


def _both(name: str, arity: int, code: str, kind: Kind, gradient: Callable[..., Any] | None = None) -> Op:
    return Op(name, arity, code, code, kind, gradient=gradient)


def _libm(name: str, ulps: float, gradient: Callable[..., Any]) -> Op:
    return Op(name, 1, name + "({0})", ulps=ulps, gradient=gradient)


def _flat(g: Any, y: Any, *operands: Any) -> tuple[None, ...]:
    return (None,) * len(operands)


def _rounding(name: str, function: str) -> Op:
    return Op(name, 1, function + "({0})", "{0}", Kind.STEP, gradient=_flat)


def _split_between_equals(g: Any, a_loses: Any, b_loses: Any, a: Any, b: Any) -> tuple[Any, Any]:
    share = a.equal(b).where(g * 0.5, g)
    return a_loses.where(0, share), b_loses.where(0, share)


def _first_if(chosen: Any, g: Any) -> tuple[Any, Any]:
    return chosen.where(g, 0), chosen.where(0, g)


def _power_gradient(g: Any, y: Any, a: Any, b: Any) -> tuple[Any, Any]:
    of_base = b.equal(0).where(0, g * b * a.scalar_power(b - 1))
    return of_base, (a.equal(0) & (b >= 0)).where(0, g * y * a.log())


def _clamp_gradient(g: Any, y: Any, x: Any, low: Any, high: Any) -> tuple[Any, Any, Any]:
    return (
        ((x >= low) & (x <= high)).where(g, 0),
        ((x < low) & (low < high)).where(g, 0),
        ((x > high) | (high < low)).where(g, 0),
    )


def _gelu_tanh_gradient(g: Any, y: Any, x: Any) -> Any:
    s = (1.5957691216057308 * x * (1 + 0.044715 * x * x)).sigmoid()
    return g * s * (1 + x * (1 - s) * 1.5957691216057308 * (1 + 0.134145 * x * x))


def _mish_gradient(g: Any, y: Any, x: Any) -> Any:
    t = x.exp().log1p().tanh()
    return g * (t + x * x.sigmoid() * (1 - t * t))


_LN2, _LN10, _2_SQRT_PI, _1_SQRT_2PI = math.log(2), math.log(10), 2 / math.sqrt(math.pi), (2 * math.pi) ** -0.5
_SELECT, _STEP, _TEST = Kind.SELECT, Kind.STEP, Kind.TEST
_RELU6 = "kg::nan_min(kg::nan_max({0} + 3, {T}(0)), {T}(6))"

# fmt: off
_ROWS = (
    # Arithmetic
    Op("add", 2, "{0} + {1}", "kg::wrap({0}) + kg::wrap({1})", gradient=lambda g, y, a, b: (g, g)),
    Op("subtract", 2, "{0} - {1}", "kg::wrap({0}) - kg::wrap({1})", gradient=lambda g, y, a, b: (g, -g)),
    Op("multiply", 2, "{0} * {1}", "kg::wrap({0}) * kg::wrap({1})", gradient=lambda g, y, a, b: (g * b, g * a)),
    Op("multiply_add", 3, "fma({0}, {1}, {2})", "kg::wrap({0}) * kg::wrap({1}) + kg::wrap({2})",
       gradient=lambda g, y, a, b, c: (g * b, g * a, g)),
    Op("divide", 2, "{0} / {1}", gradient=lambda g, y, a, b: (g / b, -g * (y / b))),
    Op("reciprocal", 1, "1 / {0}", "kg::int_trunc_divide({T}(1), {0})", gradient=lambda g, y, x: -g * y * y),
    Op("floor_divide", 2, "kg::float_floor_divide({0}, {1})", "kg::int_floor_divide({0}, {1})", _STEP, gradient=_flat),
    Op("trunc_divide", 2, "trunc({0} / {1})", "kg::int_trunc_divide({0}, {1})", _STEP, gradient=_flat),
    Op("remainder", 2, "kg::float_remainder({0}, {1})", "kg::int_remainder({0}, {1})", _STEP,
       gradient=lambda g, y, a, b: (g, -g * a.floor_divide(b))),
    Op("fmod", 2, "fmod({0}, {1})", "kg::int_fmod({0}, {1})", _STEP,
       gradient=lambda g, y, a, b: (g, -g * a.trunc_divide(b))),
    Op("power", 2, "kg::power({0}, {1})", "kg::int_power({0}, {1})", ulps=4, gradient=_power_gradient),
    Op("scalar_power", 2, "kg::scalar_power({0}, {1})", "kg::int_power({0}, {1})", ulps=4, gradient=_power_gradient),
    Op("lerp", 3, "kg::interpolate({0}, {1}, {2})", ulps=2, cancels=True,
       gradient=lambda g, y, a, b, w: (g * (1 - w), g * w, g * (b - a))),
    # Signs and choices
    _both("positive", 1, "{0}", _SELECT, lambda g, y, x: g),
    _both("detach", 1, "{0}", _SELECT, _flat),
    Op("negative", 1, "-{0}", "-kg::wrap({0})", _SELECT, gradient=lambda g, y, x: -g),
    Op("abs", 1, "fabs({0})", "{0} < 0 ? -kg::wrap({0}) : kg::wrap({0})", _SELECT,
       gradient=lambda g, y, x: g * x.sign()),
    _both("sign", 1, "({0} > 0) - ({0} < 0)", _STEP, _flat),
    Op("copysign", 2, "copysign({0}, {1})", kind=_STEP, gradient=lambda g, y, a, b: (g * a.sign() * y.sign(), None)),
    Op("next_after", 2, "{F}::next_after({0}, {1})", kind=_STEP,
       gradient=lambda g, y, a, b: (a.equal(b).where(0, g), None)),
    Op("maximum", 2, "kg::nan_max({0}, {1})", "{0} > {1} ? {0} : {1}", _SELECT,
       gradient=lambda g, y, a, b: _split_between_equals(g, a < b, a > b, a, b)),
    Op("minimum", 2, "kg::nan_min({0}, {1})", "{0} < {1} ? {0} : {1}", _SELECT,
       gradient=lambda g, y, a, b: _split_between_equals(g, a > b, a < b, a, b)),
    Op("fmax", 2, "{0} >= {1} || {1} != {1} ? {0} : {1}", "{0} > {1} ? {0} : {1}", _SELECT,
       gradient=lambda g, y, a, b: _first_if((a >= b) | b.isnan(), g)),
    Op("fmin", 2, "{0} <= {1} || {1} != {1} ? {0} : {1}", "{0} < {1} ? {0} : {1}", _SELECT,
       gradient=lambda g, y, a, b: _first_if((a <= b) | b.isnan(), g)),
    Op("clamp_min", 2, "kg::nan_max({0}, {1})", "{0} > {1} ? {0} : {1}", _SELECT,
       gradient=lambda g, y, x, low: ((x >= low).where(g, 0), (x < low).where(g, 0))),
    Op("clamp_max", 2, "kg::nan_min({0}, {1})", "{0} < {1} ? {0} : {1}", _SELECT,
       gradient=lambda g, y, x, high: ((x <= high).where(g, 0), (x > high).where(g, 0))),
    Op("clamp", 3, "kg::nan_min(kg::nan_max({0}, {1}), {2})", "min(max({0}, {1}), {2})", _SELECT,
       gradient=_clamp_gradient),
    _both("where", 3, "{0} ? {1} : {2}", _SELECT, lambda g, y, c, a, b: (None, *_first_if(c, g))),
    Op("nan_to_num", 4, "{0} != {0} ? {1} : !isinf({0}) ? {0} : {0} > 0 ? {2} : {3}", "{0}", _STEP,
       gradient=lambda g, y, x, *_: (x.isfinite().where(g, 0), None, None, None)),
    # Rounding
    _rounding("floor", "floor"), _rounding("ceil", "ceil"), _rounding("trunc", "trunc"), _rounding("round", "rint"),
    # Comparisons and tests
    _both("equal", 2, "{0} == {1}", _TEST), _both("not_equal", 2, "{0} != {1}", _TEST),
    _both("less", 2, "{0} < {1}", _TEST), _both("less_equal", 2, "{0} <= {1}", _TEST),
    _both("greater", 2, "{0} > {1}", _TEST), _both("greater_equal", 2, "{0} >= {1}", _TEST),
    Op("isnan", 1, "{0} != {0}", "false", _TEST),
    Op("isinf", 1, "isinf({0})", "false", _TEST),
    Op("isfinite", 1, "isfinite({0})", "true", _TEST),
    Op("signbit", 1, "signbit({0})", "{0} < 0", _TEST),
    # Bits and logic
    Op("bitwise_and", 2, None, "{0} & {1}"), Op("bitwise_or", 2, None, "{0} | {1}"),
    Op("bitwise_xor", 2, None, "{0} ^ {1}"),
    Op("invert", 1, None, "{0} ^ {T}(-1)"),
    Op("left_shift", 2, None, "kg::shift_left({0}, {1})"), Op("right_shift", 2, None, "kg::shift_right({0}, {1})"),
    # Roots, exponentials and logarithms
    _libm("sqrt", 0, lambda g, y, x: g / (2 * y)),
    _libm("rsqrt", 2, lambda g, y, x: -0.5 * g * y * y * y),
    _libm("cbrt", 4, lambda g, y, x: g / (3 * y * y)),
    Op("hypot", 2, "hypot({0}, {1})", ulps=3, gradient=lambda g, y, a, b: (g * a / y, g * b / y)),
    _libm("exp", 2, lambda g, y, x: g * y),
    _libm("exp2", 2, lambda g, y, x: g * y * _LN2),
    _libm("expm1", 1, lambda g, y, x: g * x.exp()),
    _libm("log", 1, lambda g, y, x: g / x),
    _libm("log2", 1, lambda g, y, x: g / (x * _LN2)),
    _libm("log10", 2, lambda g, y, x: g / (x * _LN10)),
    _libm("log1p", 1, lambda g, y, x: g / (x + 1)),
    Op("logaddexp", 2, "kg::log_add_exp({0}, {1})", ulps=4, floor=2e-7,
       gradient=lambda g, y, a, b: (g * (a - b).sigmoid(), g * (b - a).sigmoid())),
    # Trigonometry
    _libm("sin", 2, lambda g, y, x: g * x.cos()),
    _libm("cos", 2, lambda g, y, x: -g * x.sin()),
    _libm("tan", 4, lambda g, y, x: g * (1 + y * y)),
    _libm("asin", 2, lambda g, y, x: g * (1 - x * x).rsqrt()),
    _libm("acos", 2, lambda g, y, x: -g * (1 - x * x).rsqrt()),
    _libm("atan", 2, lambda g, y, x: g / (1 + x * x)),
    Op("atan2", 2, "atan2({0}, {1})", ulps=3,
       gradient=lambda g, y, a, b: (g * b / (a * a + b * b), -g * a / (a * a + b * b))),
    _libm("sinh", 3, lambda g, y, x: g * x.cosh()),
    _libm("cosh", 2, lambda g, y, x: g * x.sinh()),
    _libm("tanh", 2, lambda g, y, x: g * (1 - y * y)),
    _libm("asinh", 3, lambda g, y, x: g * (x * x + 1).rsqrt()),
    _libm("acosh", 4, lambda g, y, x: g * (x * x - 1).rsqrt()),
    _libm("atanh", 3, lambda g, y, x: g / (1 - x * x)),
    # Special functions and activations
    _libm("erf", 2, lambda g, y, x: g * _2_SQRT_PI * (-x * x).exp()),
    _libm("erfc", 5, lambda g, y, x: -g * _2_SQRT_PI * (-x * x).exp()),
    Op("normal_cdf", 1, "kg::normal_cdf({0})", ulps=5, floor=1e-8,
       fast="kg::fast_normal_cdf({0})",
       gradient=lambda g, y, x: g * _1_SQRT_2PI * (-0.5 * x * x).exp()),
    Op("sigmoid", 1, "kg::sigmoid({0})", ulps=3, floor=1e-38,
       fast="kg::fast_sigmoid({0})",
       gradient=lambda g, y, x: g * y * (1 - y)),
    Op("log_sigmoid", 1, "kg::nan_min({0}, {T}(0)) - log1p(exp(-fabs({0})))", ulps=4,
       gradient=lambda g, y, x: g * (-x).sigmoid()),
    Op("silu", 1, "{0} / (1 + exp(-{0}))", ulps=4, floor=1e-36,
       fast="{0} * kg::fast_sigmoid({0})",
       gradient=lambda g, y, x: g * x.sigmoid() * (1 + x * (1 - x.sigmoid()))),
    Op("gelu", 1, "{0} * kg::normal_cdf({0})", ulps=6, floor=1e-8,
       fast="{0} * kg::fast_normal_cdf({0})",
       gradient=lambda g, y, x: g * (x.normal_cdf() + x * _1_SQRT_2PI * (-0.5 * x * x).exp())),
    Op("gelu_tanh", 1, "kg::gelu_tanh({0})", ulps=6, floor=1e-8,
       fast="kg::fast_gelu_tanh({0})", gradient=_gelu_tanh_gradient),
    Op("mish", 1, "{0} * tanh(log1p(exp({0})))", ulps=6, floor=1e-42, gradient=_mish_gradient),
    Op("softplus", 3, "{0} * {1} > {2} ? {0} : log1p(exp({0} * {1})) / {1}", ulps=4,
       gradient=lambda g, y, x, beta, limit: ((x * beta > limit).where(g, g * (x * beta).sigmoid()), None, None)),
    Op("elu", 4, "{0} > 0 ? {0} * {2} : expm1({0} * {3}) * ({1} * {2})", ulps=3,
       gradient=lambda g, y, x, alpha, scale, k:
           (g * scale * (x > 0).where(1, alpha * k * (x * k).exp()), None, None, None)),
    Op("relu", 1, "kg::nan_max({0}, {T}(0))", "{0} > 0 ? {0} : 0", _SELECT,
       gradient=lambda g, y, x: (x <= 0).where(0, g)),
    Op("leaky_relu", 2, "{0} > 0 ? {0} : {0} * {1}",
       gradient=lambda g, y, x, slope: ((x > 0).where(g, g * slope), None)),
    Op("hardtanh", 3, "kg::nan_min(kg::nan_max({0}, {1}), {2})", "min(max({0}, {1}), {2})", _SELECT,
       gradient=lambda g, y, x, low, high: (((x <= low) | (x >= high)).where(0, g), None, None)),
    Op("hardsigmoid", 1, _RELU6 + " / 6", ulps=1, gradient=lambda g, y, x: ((x > -3) & (x < 3)).where(g / 6, 0)),
    Op("hardswish", 1, "{0} * " + _RELU6 + " / 6", ulps=2,
       gradient=lambda g, y, x: (x <= -3).where(0, (x < 3).where(g * (x / 3 + 0.5), g))),
)
# fmt: on

OPERATORS = {row.name: row for row in _ROWS}
