"""The operator table. An operator is one row: the code generator, the tests and the docs all read it."""

import enum
from typing import NamedTuple


class Kind(enum.Enum):
    SMOOTH = enum.auto()  # its operands have the result's dtype
    SELECT = enum.auto()  # as SMOOTH, but the result is one of the operands up to sign, so it needs no rounding
    STEP = enum.auto()  # as SMOOTH, but it jumps, so its operands are first rounded as eager would round them
    TEST = enum.auto()  # as STEP, but the result is a bool and the operands are promoted among themselves


class Op(NamedTuple):
    """C++ templates take the operands as {0}, {1}, …; {T} is the type computed in, and {F} the storage format."""

    name: str
    arity: int
    cuda: str | None  # for floats
    integer: str | None = None  # for integers and bools
    kind: Kind = Kind.SMOOTH
    ulps: float = 0  # the largest error in float32 and float64; 0 is exact, or correctly rounded
    floor: float = 0  # an absolute error on top, in float32, where the formula cancels or has a steep tail
    cancels: bool = False  # the ulps are those of the largest operand, since the result can be far smaller
    fast: str | None = None  # an approximation that is good enough for a 16-bit result


def _both(name: str, arity: int, code: str, kind: Kind) -> Op:
    return Op(name, arity, code, code, kind)


def _libm(name: str, ulps: float) -> Op:
    return Op(name, 1, name + "({0})", ulps=ulps)


def _rounding(name: str, function: str) -> Op:
    return Op(name, 1, function + "({0})", "{0}", Kind.STEP)


_SELECT, _STEP, _TEST = Kind.SELECT, Kind.STEP, Kind.TEST
_RELU6 = "kg::nan_min(kg::nan_max({0} + 3, {T}(0)), {T}(6))"

# fmt: off
_ROWS = (
    # Arithmetic
    Op("add", 2, "{0} + {1}", "kg::wrap({0}) + kg::wrap({1})"),
    Op("subtract", 2, "{0} - {1}", "kg::wrap({0}) - kg::wrap({1})"),
    Op("multiply", 2, "{0} * {1}", "kg::wrap({0}) * kg::wrap({1})"),
    Op("multiply_add", 3, "fma({0}, {1}, {2})", "kg::wrap({0}) * kg::wrap({1}) + kg::wrap({2})"),
    Op("divide", 2, "{0} / {1}"),
    Op("reciprocal", 1, "1 / {0}", "kg::int_trunc_divide({T}(1), {0})"),
    Op("floor_divide", 2, "kg::float_floor_divide({0}, {1})", "kg::int_floor_divide({0}, {1})", _STEP),
    Op("trunc_divide", 2, "trunc({0} / {1})", "kg::int_trunc_divide({0}, {1})", _STEP),
    Op("remainder", 2, "kg::float_remainder({0}, {1})", "kg::int_remainder({0}, {1})", _STEP),
    Op("fmod", 2, "fmod({0}, {1})", "kg::int_fmod({0}, {1})", _STEP),
    Op("power", 2, "kg::power({0}, {1})", "kg::int_power({0}, {1})", ulps=4),
    Op("scalar_power", 2, "kg::scalar_power({0}, {1})", "kg::int_power({0}, {1})", ulps=4),
    Op("lerp", 3, "kg::interpolate({0}, {1}, {2})", ulps=2, cancels=True),
    Op("ldexp", 2, "kg::scale_by_power_of_two({0}, {1})", kind=_STEP),
    Op("mantissa", 1, "kg::mantissa({0})", kind=_STEP), Op("exponent", 1, "kg::exponent({0})", kind=_STEP),
    Op("gcd", 2, None, "kg::gcd({0}, {1})"),
    # Signs and choices
    _both("positive", 1, "{0}", _SELECT),
    Op("narrow", 1, "{0}"),
    Op("negative", 1, "-{0}", "-kg::wrap({0})", _SELECT),
    Op("abs", 1, "fabs({0})", "{0} < 0 ? -kg::wrap({0}) : kg::wrap({0})", _SELECT),
    _both("sign", 1, "({0} > 0) - ({0} < 0)", _STEP),
    Op("copysign", 2, "copysign({0}, {1})", kind=_STEP),
    Op("next_after", 2, "{F}::next_after({0}, {1})", kind=_STEP),
    Op("maximum", 2, "kg::nan_max({0}, {1})", "{0} > {1} ? {0} : {1}", _SELECT),
    Op("minimum", 2, "kg::nan_min({0}, {1})", "{0} < {1} ? {0} : {1}", _SELECT),
    Op("fmax", 2, "{0} >= {1} || {1} != {1} ? {0} : {1}", "{0} > {1} ? {0} : {1}", _SELECT),
    Op("fmin", 2, "{0} <= {1} || {1} != {1} ? {0} : {1}", "{0} < {1} ? {0} : {1}", _SELECT),
    Op("clamp", 3, "kg::nan_min(kg::nan_max({0}, {1}), {2})", "min(max({0}, {1}), {2})", _SELECT),
    _both("where", 3, "{0} ? {1} : {2}", _SELECT),
    Op("nan_to_num", 4, "{0} != {0} ? {1} : !isinf({0}) ? {0} : {0} > 0 ? {2} : {3}", "{0}", _STEP),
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
    Op("checked_index", 2, None, "kg::checked_index({0}, {1})"),
    # Roots, exponentials and logarithms
    _libm("sqrt", 0), _libm("rsqrt", 2), _libm("cbrt", 4), Op("hypot", 2, "hypot({0}, {1})", ulps=3),
    _libm("exp", 2), _libm("exp2", 2), _libm("expm1", 1),
    Op("softmax_exp", 1, "kg::softmax_exp({0})", ulps=2, floor=4e-8),
    _libm("log", 1), _libm("log2", 1), _libm("log10", 2), _libm("log1p", 1),
    Op("logaddexp", 2, "kg::log_add_exp({0}, {1})", ulps=4, floor=2e-7),
    # Trigonometry
    _libm("sin", 2), _libm("cos", 2), _libm("tan", 4), _libm("asin", 2), _libm("acos", 2), _libm("atan", 2),
    Op("atan2", 2, "atan2({0}, {1})", ulps=3),
    _libm("sinh", 3), _libm("cosh", 2), _libm("tanh", 2), _libm("asinh", 3), _libm("acosh", 4), _libm("atanh", 3),
    Op("sinc", 1, "kg::sinc({0})", ulps=4),
    # Special functions
    _libm("erf", 2), _libm("erfc", 5), _libm("erfinv", 5), _libm("erfcx", 4),
    Op("normal_cdf", 1, "kg::normal_cdf({0})", ulps=5, floor=1e-8, fast="kg::fast_normal_cdf({0})"),
    Op("normal_quantile", 1, "normcdfinv({0})", ulps=8),
    Op("lgamma", 1, "lgamma({0})", ulps=6, floor=2e-6),
    Op("digamma", 1, "kg::digamma({0})", ulps=2, floor=1e-12),
    Op("bessel_i0", 1, "cyl_bessel_i0({0})", ulps=6), Op("bessel_i1", 1, "cyl_bessel_i1({0})", ulps=6),
    # Activations
    Op("sigmoid", 1, "kg::sigmoid({0})", ulps=3, floor=1e-38, fast="kg::fast_sigmoid({0})"),
    Op("log_sigmoid", 1, "kg::nan_min({0}, {T}(0)) - log1p(exp(-fabs({0})))", ulps=4),
    Op("silu", 1, "{0} / (1 + exp(-{0}))", ulps=4, floor=1e-36, fast="{0} * kg::fast_sigmoid({0})"),
    Op("gelu", 1, "{0} * kg::normal_cdf({0})", ulps=6, floor=1e-8, fast="{0} * kg::fast_normal_cdf({0})"),
    Op("gelu_tanh", 1, "kg::gelu_tanh({0})", ulps=6, floor=1e-8, fast="kg::fast_gelu_tanh({0})"),
    Op("mish", 1, "{0} * tanh(log1p(exp({0})))", ulps=6, floor=1e-42),
    Op("softplus", 3, "{0} * {1} > {2} ? {0} : log1p(exp({0} * {1})) / {1}", ulps=4),
    Op("elu", 4, "{0} > 0 ? {0} * {2} : expm1({0} * {3}) * ({1} * {2})", ulps=3),
    Op("relu", 1, "kg::nan_max({0}, {T}(0))", "{0} > 0 ? {0} : 0", _SELECT),
    Op("leaky_relu", 2, "{0} > 0 ? {0} : {0} * {1}"),
    Op("hardsigmoid", 1, _RELU6 + " / 6", ulps=1),
    Op("hardswish", 1, "{0} * " + _RELU6 + " / 6", ulps=2),
)
# fmt: on

OPERATORS = {row.name: row for row in _ROWS}
