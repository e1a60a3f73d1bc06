"""What NumPy's and CuPy's functions mean, by name. Each entry has the function's own parameters."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from kgauge.fusion.frontends.common_functions import clamp, round_to_decimals
from kgauge.fusion.frontends.expressions import Expr
from kgauge.fusion.frontends.symbols import is_number, value_of
from kgauge.fusion.ir.operators import OPERATORS

_SAME_NAME = """
    add subtract multiply divide reciprocal floor_divide remainder fmod positive negative copysign maximum minimum
    fmax fmin where floor ceil trunc equal not_equal less less_equal greater greater_equal isnan isinf isfinite
    signbit bitwise_and bitwise_or bitwise_xor invert left_shift right_shift sqrt rsqrt cbrt hypot exp exp2 expm1
    log log2 log10 log1p logaddexp sin cos tan sinh cosh tanh erf erfc erfinv erfcx digamma gcd
"""
_RENAMED = {
    "true_divide": "divide",
    "absolute": "abs",
    "fabs": "abs",
    "conj": "positive",
    "conjugate": "positive",
    "nextafter": "next_after",
    "rint": "round",
    "fix": "trunc",
    "expit": "sigmoid",
    "ndtr": "normal_cdf",
    "ndtri": "normal_quantile",
    "gammaln": "lgamma",
    "psi": "digamma",
    "float_power": "power",
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
}
OPERATOR_NAMES = {
    **{"add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide", "floordiv": "floor_divide"},
    **{"mod": "remainder", "pow": "power", "and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor"},
    **{"lshift": "left_shift", "rshift": "right_shift", "neg": "negative", "pos": "positive", "abs": "absolute"},
    **{"eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal"},
    "invert": "invert",
}


def _plain(op: str) -> Callable[..., Expr]:
    def function(*operands: Any, dtype: Any = None) -> Expr:
        if len(operands) != OPERATORS[op].arity:
            raise TypeError
        return Expr(op, *operands)

    return function


def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Expr:
    low, high = a_min if min is None else min, a_max if max is None else max
    if a.dtype.kind in "iu":  # a bound outside the dtype's range never applies
        low = None if type(low) is int and low <= np.iinfo(a.dtype).min else low
        high = None if type(high) is int and high >= np.iinfo(a.dtype).max else high
    return clamp(a, low, high)


def _nan_to_num(x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Expr:
    if not copy:
        raise TypeError
    if x.dtype.kind != "f":  # NumPy leaves the types of ml_dtypes alone too
        return Expr("positive", x)
    largest = float(np.finfo(x.dtype).max)
    return Expr("nan_to_num", x, nan, largest if posinf is None else posinf, -largest if neginf is None else neginf)


def _power(base: Any, exponent: Any) -> Expr:
    general = Expr("power", base, exponent)
    if is_number(exponent) and isinstance(exponent, float) and base.dtype.kind == "f" and base.dtype.itemsize > 1:
        return Expr(
            "where", Expr("equal", Expr("full", exponent), 0.5), Expr("sqrt", base), general
        )  # NumPy's shortcut
    return general


def _filled(value: Any, x: Any, dtype: Any = None) -> Expr:
    return Expr("full", value)


NUMPY_FUNCTIONS: dict[str, Callable[..., Expr]] = {
    **{name: _plain(name) for name in _SAME_NAME.split()},
    **{name: _plain(op) for name, op in _RENAMED.items()},
    # Their result is a bool, so their operands become bools.
    **{f"logical_{name}": _plain(f"bitwise_{name}") for name in ("and", "or", "xor")},
    "logical_not": _plain("invert"),
    "power": _power,
    "square": lambda x: Expr("multiply", x, x),
    "sign": lambda x: Expr("where", Expr("isnan", x), x, Expr("sign", x)),
    "heaviside": lambda x, at_zero: Expr(
        "where",
        Expr("equal", x, 0),
        at_zero,
        Expr("where", Expr("isnan", x), x, Expr("where", Expr("less", x, 0), 0, 1)),
    ),
    **dict.fromkeys(("deg2rad", "radians"), lambda x: Expr("multiply", x, Expr("full", math.pi / 180))),
    **dict.fromkeys(("rad2deg", "degrees"), lambda x: Expr("multiply", x, Expr("full", 180 / math.pi))),
    **dict.fromkeys(("round", "around"), lambda a, decimals=0: round_to_decimals(a, decimals)),
    "clip": _clip,
    "nan_to_num": _nan_to_num,
    "astype": lambda x, dtype, copy=True: Expr("cast", x),
    "copy": lambda x: Expr("positive", x),
    "imag": functools.partial(_filled, 0),
    "zeros_like": functools.partial(_filled, 0),
    "ones_like": functools.partial(_filled, 1),
    "full_like": lambda x, fill_value, dtype=None: Expr("full", fill_value),
}


def _is_float(*operands: Any) -> bool:
    return any(np.result_type(getattr(x, "dtype", None) or value_of(x)).kind not in "biu" for x in operands)


def _cupy_floor_divide(a: Any, b: Any) -> Expr:
    return Expr("floor", Expr("divide", a, b)) if _is_float(a, b) else Expr("floor_divide", a, b)


def _cupy_remainder(a: Any, b: Any) -> Expr:
    if _is_float(a, b):
        return Expr("multiply_add", Expr("negative", _cupy_floor_divide(a, b)), b, a)
    return Expr("remainder", a, b)


CUPY_FUNCTIONS = NUMPY_FUNCTIONS | {
    "floor_divide": _cupy_floor_divide,
    "remainder": _cupy_remainder,
    "power": _plain("power"),
    "real": _plain("positive"),
}
