"""One call of every torch function that fuse knows, as a function of two tensors."""

import operator

import torch
import torch.nn.functional as F

_UNARY = """
    abs acos acosh arccos arccosh arcsin arcsinh arctan arctanh asin asinh atan atanh absolute bitwise_not ceil clone
    conj cos cosh deg2rad detach erf erfc exp exp2 expm1 fix floor frac isfinite isinf isnan isneginf isposinf log
    log10 log1p log2 logical_not logit nan_to_num neg negative ones_like positive rad2deg reciprocal relu round rsqrt
    sgn sigmoid sign signbit sin sinh sqrt square tan tanh trunc zeros_like angle digamma erfinv i0 lgamma sinc
"""
_BINARY = """
    add arctan2 atan2 bitwise_and bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor copysign div divide eq
    float_power floor_divide fmax fmin fmod ge greater greater_equal gt heaviside hypot le less less_equal logaddexp
    logical_and logical_or logical_xor lt max maximum min minimum mul multiply ne nextafter not_equal pow remainder
    rsub sub subtract true_divide xlogy isclose logaddexp2
"""
_ACTIVATIONS = """
    celu elu gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish relu6 selu silu softplus
    softshrink softsign tanhshrink
"""
_OPERATORS = "add sub mul truediv floordiv mod pow and_ or_ xor lshift rshift eq ne lt le gt ge"


def _unary(function):
    return lambda a, b: function(a)


CALLS = {
    **{name: _unary(getattr(torch, name)) for name in _UNARY.split()},
    **{name: getattr(torch, name) for name in _BINARY.split()},
    **{name: _unary(getattr(F, name)) for name in _ACTIVATIONS.split()},
    **{f"operator {name}": getattr(operator, name) for name in _OPERATORS.split()},
    **{f"operator {name}": _unary(getattr(operator, name)) for name in ("neg", "pos", "abs", "invert")},
    "expit": _unary(torch.special.expit),
    **{name: _unary(getattr(torch.special, name)) for name in ("ndtr", "ndtri", "log_ndtr", "erfcx", "entr", "i1")},
    "ldexp": lambda a, b: torch.ldexp(a, b.clamp(-9, 9)),
    "ldexp whole": lambda a, b: torch.ldexp(a, (b > 1).int() * 3),
    "mantissa": lambda a, b: torch.frexp(a).mantissa,
    "exponent": lambda a, b: torch.frexp(a.nan_to_num()).exponent,
    **{name: lambda a, b, name=name: getattr(torch, name)(a.clamp(0, 11), b.clamp(0, 10)) for name in ("gcd", "lcm")},
    "xlog1py": torch.special.xlog1py,
    "gelu tanh": lambda a, b: F.gelu(a, approximate="tanh"),
    "softplus beta": lambda a, b: F.softplus(a, beta=2, threshold=5),
    "threshold": lambda a, b: F.threshold(a, 1, 7),
    "dropout": lambda a, b: F.dropout(a, training=False) * b,
    "add alpha": lambda a, b: torch.add(a, b, alpha=2),
    "div trunc": lambda a, b: torch.div(a, b, rounding_mode="trunc"),
    "addcmul": lambda a, b: torch.addcmul(a, a, b, value=2),
    "addcdiv": lambda a, b: torch.addcdiv(a, a, b, value=2),
    "lerp": lambda a, b: torch.lerp(a, b, 0.25),
    "lerp tensor": lambda a, b: a.lerp(b, torch.full_like(a, 0.75)),
    "clamp": lambda a, b: a.clamp(1, 6),
    "clamp tensors": lambda a, b: torch.clip(a, min=b, max=torch.ones_like(b)),
    "clamp_min": lambda a, b: a.clamp_min(b),
    "clamp_max": lambda a, b: a.clamp_max(2),
    "where": lambda a, b: torch.where(a > b, a, 3),
    "where method": lambda a, b: a.where(b > 1, b),
    "masked_fill": lambda a, b: a.masked_fill(b > 1, 5),
    "round decimals": lambda a, b: a.clamp(-50, 50).round(decimals=1),
    "scalar left": lambda a, b: (3 - a) * 2,
    "scalar over": lambda a, b: 3 / a,
    "scalar divide": lambda a, b: a / 7.3,
    "scalar floor_divide": lambda a, b: a // -2,
    "scalar remainder": lambda a, b: a % 3,
    "scalar compare": lambda a, b: a >= 0.1,
    "scalar base": lambda a, b: 2**a,
    **{f"power {n}": lambda a, b, n=n: a**n for n in (2, 3, 0.5, -1.0, -0.5, 1.7)},
}
