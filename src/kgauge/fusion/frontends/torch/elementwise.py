"""What torch's elementwise ATen operators mean, by name. Each entry has the operator's own parameters.

torch gives the dtype and the layout. An in-place operator uses the entry of its name without the underscore.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from kgauge.fusion.frontends.common_functions import clamp, round_to_decimals
from kgauge.fusion.frontends.expressions import Expr, Fixed, Wide, term
from kgauge.fusion.frontends.symbols import Symbol, derive, is_number
from kgauge.runtime.arrays.torch import to_torch_dtype
from kgauge.runtime.device import HOST

_SAME_NAME = """
    reciprocal remainder fmod abs sign copysign maximum minimum fmax fmin floor ceil trunc isnan isinf signbit gcd
    bitwise_and bitwise_or bitwise_xor sqrt rsqrt hypot exp exp2 expm1 log log2 log10 log1p logaddexp sin cos tan asin
    acos atan atan2 sinh cosh tanh asinh acosh atanh sinc erf erfc erfinv lgamma digamma sigmoid silu mish relu
    hardsigmoid hardswish where
"""
_RENAMED = {
    **{"eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal"},
    # The result is a bool, so the operands become bools.
    **{"logical_and": "bitwise_and", "logical_or": "bitwise_or", "logical_xor": "bitwise_xor", "logical_not": "invert"},
    **dict.fromkeys(("__lshift__", "bitwise_left_shift"), "left_shift"),
    **dict.fromkeys(("__rshift__", "bitwise_right_shift"), "right_shift"),
    **{"bitwise_not": "invert", "neg": "negative", "sgn": "sign", "nextafter": "next_after"},
    **{"clamp_min": "maximum", "clamp_max": "minimum"},
    **{"special_erfcx": "erfcx", "special_ndtri": "normal_quantile"},
}
_USUAL_EXPONENTS = (1, 3, -1, -2, 0.5, -0.5)  # never parameters, which would compile pow in
_GELU_SLOPE, _GELU_CUBIC = 1.5957691216057308, 0.044715


def where(test: str, a: Any, b: Any, then: Any, otherwise: Any) -> Expr:
    """A number is compared as it is, without being rounded to 16 bits."""
    return Expr("where", Expr(test, a, Wide(b)), then, otherwise)


def _on_gpu(*operands: Any) -> bool:
    return any(x._trace.device != HOST for x in operands if not is_number(x))


def _add(sign: int, a: Any, b: Any, alpha: Any = 1) -> Expr:
    # torch's GPU kernels keep a Python number in float32. Its CPU kernels do so only to multiply and divide.
    keep = Wide if _on_gpu(a, b) else lambda x: x
    if type(alpha) is int and alpha == 1:
        return Expr("add" if sign > 0 else "subtract", keep(a), keep(b))
    return Expr("multiply_add", keep(b), keep(alpha if sign > 0 else -alpha), keep(a))


def _multiply(a: Any, b: Any) -> Expr:
    return Expr("multiply", Wide(a), Wide(b))


def _inverse(x: float) -> float:
    return 1 / x if x else math.copysign(math.inf, x)


def _divide(a: Any, b: Any, *, rounding_mode: str | None = None) -> Expr:
    if rounding_mode is not None:
        return Expr(f"{rounding_mode}_divide" if rounding_mode in ("floor", "trunc") else "divide", a, Wide(b))
    if is_number(b) and _on_gpu(a):  # as torch's GPU kernel does
        return Expr("multiply", a, Wide(derive(_inverse, b)))
    return Expr("divide", a, Wide(b))


def _power(base: Any, exponent: Any) -> Expr:
    if not is_number(exponent):
        return Expr("power", base, exponent)
    if type(exponent) is not Symbol and exponent == 2:
        return Expr("multiply", base, base)
    usual = type(exponent) is not Symbol and exponent in _USUAL_EXPONENTS
    return Expr("scalar_power", base, Fixed(exponent) if usual else exponent)


def _nan_to_num(x: Any, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Expr:
    largest = torch.finfo(to_torch_dtype(x._spec.dtype)).max if x._spec.dtype.kind == "f" else 0
    defaults = zip((nan, posinf, neginf), (0, largest, -largest), strict=True)
    return Expr("nan_to_num", x, *(default if given is None else given for given, default in defaults))


def _elu(x: Any, alpha: Any = 1.0, scale: Any = 1.0, input_scale: Any = 1.0) -> Expr:
    return Expr("elu", x, Wide(alpha), Wide(scale), Wide(input_scale))


def _shrink(x: Any, lambd: Any, outside: Any) -> Expr:
    return Expr("where", Expr("less_equal", Expr("abs", x), lambd), 0, outside)


def _logit(x: Any, eps: Any = None) -> Expr:
    if eps is not None and eps >= 0:
        x = where("less", x, eps, Wide(eps), where("greater", x, 1 - eps, Wide(1 - eps), x))
    return Expr("log", term(x) / (1 - term(x)))


def _xlogy(logarithm: str, x: Any, y: Any) -> Expr:
    product = Expr("multiply", x, Expr(logarithm, y))
    undefined = Expr("bitwise_and", Expr("equal", term(x), 0), Expr("isnan", product))
    return Expr("where", Expr("isnan", term(y)), y, Expr("where", undefined, 0, product))


def _log_ndtr(x: Any) -> Expr:
    t = term(x) * math.sqrt(0.5)
    return where("less", x, -1, Expr("log", Expr("erfcx", -t) / 2) - t * t, Expr("log1p", -Expr("erfc", t) / 2))


def _bessel(op: str, x: Any) -> Expr:
    return Expr("where", Expr("isinf", x), math.nan, Expr(op, x))  # torch's formula divides one infinity by another


def _logaddexp2(a: Any, b: Any) -> Expr:
    rest = Expr("log1p", Expr("exp2", -Expr("abs", term(a) - b))) * (1 / math.log(2))
    return where("equal", a, b, term(a) + 1, Expr("maximum", a, b) + rest)


def _gelu_backward(g: Any, x: Any, *, approximate: str = "none") -> Expr:
    square = Expr("multiply", x, x)
    if approximate != "tanh":
        return term(g) * (Expr("normal_cdf", x) + term(x) * (1 / math.sqrt(2 * math.pi)) * Expr("exp", square * -0.5))
    s = Expr("sigmoid", term(x) * _GELU_SLOPE * (square * _GELU_CUBIC + 1))
    return term(g) * s * (term(x) * (1 - s) * _GELU_SLOPE * (square * (3 * _GELU_CUBIC) + 1) + 1)


def _mish_backward(g: Any, x: Any) -> Expr:
    t = Expr("tanh", Expr("log1p", Expr("exp", x)))
    return term(g) * (t + term(x) * Expr("sigmoid", x) * (1 - t * t))


def _elu_backward(g: Any, alpha: Any, scale: Any, input_scale: Any, is_result: bool, x: Any) -> Expr:
    size = term(alpha) * scale
    below = (term(x) + size) if is_result else size * Expr("exp", term(x) * input_scale)
    return where("less_equal", x, 0, term(g) * input_scale * below, term(g) * scale)


def _logit_backward(g: Any, x: Any, eps: Any = None) -> Expr:
    low, outside = (0, math.nan) if eps is None or eps < 0 else (eps, 0)
    return where("less", x, low, outside, where("greater", x, 1 - low, outside, term(g) / (term(x) * (1 - term(x)))))


def _between(x: Any, low: Any, high: Any, inside: Any, outside: Any) -> Expr:
    return where("less_equal", x, low, outside, where("greater_equal", x, high, outside, inside))


ELEMENTWISE: dict[str, Callable[..., Expr]] = {
    **{name: functools.partial(Expr, name) for name in _SAME_NAME.split()},
    **{name: functools.partial(Expr, op) for name, op in _RENAMED.items()},
    "add": functools.partial(_add, 1),
    "sub": functools.partial(_add, -1),
    "rsub": lambda a, b, alpha=1: _add(-1, b, a, alpha),
    "mul": _multiply,
    "div": _divide,
    "floor_divide": functools.partial(_divide, rounding_mode="floor"),
    "pow": _power,
    "ldexp": lambda x, e: term(x) * Expr("exp2", e) if e._spec.dtype.kind == "f" else Expr("ldexp", x, e),
    **dict.fromkeys(("i0", "special_modified_bessel_i0"), functools.partial(_bessel, "bessel_i0")),
    **dict.fromkeys(("special_i1", "special_modified_bessel_i1"), functools.partial(_bessel, "bessel_i1")),
    "lcm": lambda a, b: Expr("abs", Expr("trunc_divide", a, Expr("gcd", a, b)) * b),
    "addcmul": lambda x, a, b, *, value=1: Expr("multiply_add", Expr("multiply", a, b), Wide(value), x),
    "addcdiv": lambda x, a, b, *, value=1: Expr("multiply_add", Expr("divide", a, b), Wide(value), x),
    "lerp": lambda start, end, weight: Expr("lerp", start, end, Wide(weight)),
    "clamp": lambda x, low=None, high=None: clamp(x, low, high),
    "masked_fill": lambda x, mask, value: Expr("where", mask, value, x),
    "nan_to_num": _nan_to_num,
    "round": lambda x, *, decimals=0: round_to_decimals(x, decimals),
    "frac": lambda x: Expr("subtract", x, Expr("trunc", x)),
    "heaviside": lambda x, at_zero: Expr("where", Expr("equal", x, 0), at_zero, Expr("greater", x, 0)),
    "isposinf": lambda x: Expr("bitwise_and", Expr("isinf", x), Expr("greater", x, 0)),
    "isneginf": lambda x: Expr("bitwise_and", Expr("isinf", x), Expr("less", x, 0)),
    "angle": lambda x: Expr("where", Expr("isnan", x), x, Expr("where", Expr("less", x, 0), math.pi, 0)),
    "deg2rad": lambda x: _multiply(x, math.pi / 180),
    "rad2deg": lambda x: _multiply(x, 180 / math.pi),
    "logit": _logit,
    "logaddexp2": _logaddexp2,
    "xlogy": functools.partial(_xlogy, "log"),
    "special_xlog1py": functools.partial(_xlogy, "log1p"),
    "special_entr": lambda x: where("less", x, 0, -math.inf, where("equal", x, 0, 0, -term(x) * Expr("log", x))),
    "special_log_ndtr": _log_ndtr,
    # Activations
    "gelu": lambda x, *, approximate="none": Expr("gelu_tanh" if approximate == "tanh" else "gelu", x),
    "softplus": lambda x, beta=1.0, threshold=20.0: Expr("softplus", x, Wide(beta), Wide(threshold)),
    "elu": _elu,
    "celu": lambda x, alpha=1.0: _elu(x, alpha, 1.0, 1 / alpha),
    "leaky_relu": lambda x, slope=0.01: Expr("leaky_relu", x, Wide(slope)),
    "_prelu_kernel": functools.partial(Expr, "leaky_relu"),
    "hardtanh": lambda x, low=-1.0, high=1.0: Expr("clamp", x, low, high),
    "threshold": lambda x, threshold, value: Expr("where", Expr("less_equal", x, threshold), value, x),
    "hardshrink": lambda x, lambd=0.5: _shrink(x, lambd, x),
    "softshrink": lambda x, lambd=0.5: _shrink(x, lambd, Expr("subtract", x, Expr("copysign", lambd, x))),
    # The operators that autograd's formulas call
    "threshold_backward": lambda g, x, threshold: Expr("where", Expr("less_equal", x, threshold), 0, g),
    "sigmoid_backward": lambda g, y: term(g) * (1 - term(y)) * y,
    "tanh_backward": lambda g, y: term(g) * (1 - term(y) * y),
    "silu_backward": lambda g, x: term(g) * Expr("sigmoid", x) * (term(x) * (1 - Expr("sigmoid", x)) + 1),
    "gelu_backward": _gelu_backward,
    "mish_backward": _mish_backward,
    "elu_backward": _elu_backward,
    "logit_backward": _logit_backward,
    "softplus_backward": lambda g, x, beta, limit: where(
        "greater", term(x) * beta, limit, g, term(g) * Expr("sigmoid", term(x) * beta)
    ),
    "leaky_relu_backward": lambda g, x, slope, is_result: where("greater", x, 0, g, term(g) * slope),
    "hardtanh_backward": lambda g, x, low, high: _between(x, low, high, g, 0),
    "hardsigmoid_backward": lambda g, x: where("less", Expr("abs", x), 3, term(g) / 6, 0),
    "hardswish_backward": lambda g, x: where("less_equal", x, -3, 0, where("less", x, 3, (term(x) / 3 + 0.5) * g, g)),
    "hardshrink_backward": lambda g, x, lambd: _shrink(x, lambd, g),
    "softshrink_backward": lambda g, x, lambd: _shrink(x, lambd, g),
    "native_dropout_backward": lambda g, mask, scale: term(g) * mask * scale,
}
