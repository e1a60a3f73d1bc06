"""What torch's functions mean, by name. Each entry has the function's own parameters."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from kgauge.fusion.frontends.common_functions import clamp, round_to_decimals
from kgauge.fusion.frontends.frontend import Expr, Wide
from kgauge.fusion.frontends.symbols import derive, is_number
from kgauge.fusion.frontends.traced import Traced
from kgauge.fusion.ir.graph import is_narrow
from kgauge.fusion.ir.operators import OPERATORS
from kgauge.runtime.device import HOST

_SAME_NAME = """
    reciprocal remainder fmod positive detach negative abs sign copysign maximum minimum fmax fmin floor ceil trunc
    not_equal less less_equal greater greater_equal isnan isinf isfinite signbit bitwise_and bitwise_or bitwise_xor
    sqrt rsqrt hypot exp exp2 expm1 log log2 log10 log1p logaddexp sin cos tan asin acos atan atan2 sinh cosh tanh
    asinh acosh atanh erf erfc sigmoid log_sigmoid silu mish relu hardsigmoid hardswish
"""
_RENAMED = {
    **{"eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal"},
    **{"and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor", "bitwise_not": "invert", "invert": "invert"},
    # The result is a bool, so the operands become bools.
    **{"logical_and": "bitwise_and", "logical_or": "bitwise_or", "logical_xor": "bitwise_xor", "logical_not": "invert"},
    **{
        "lshift": "left_shift",
        "rshift": "right_shift",
        "bitwise_left_shift": "left_shift",
        "bitwise_right_shift": "right_shift",
    },
    **{"neg": "negative", "pos": "positive", "conj": "positive", "absolute": "abs", "sgn": "sign", "fix": "trunc"},
    **{"mod": "remainder", "nextafter": "next_after", "expit": "sigmoid", "ndtr": "normal_cdf"},
    **{"max": "maximum", "min": "minimum"},
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
}
_CASTS = "to type type_as _to_copy float double half bfloat16 bool long int short char byte"
_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def _plain(op: str) -> Callable[..., Expr]:
    def function(input: Any, *operands: Any, other: Any = None) -> Expr:
        operands = (input, *operands) if other is None else (input, *operands, other)
        if len(operands) != OPERATORS[op].arity or (op in ("maximum", "minimum") and is_number(operands[1])):
            raise TypeError  # a reduction, such as x.max() or x.max(0)
        return Expr(op, *operands)

    return function


def _on_gpu(*operands: Any) -> bool:
    return any(x._trace.device != HOST for x in operands if not is_number(x))


def _add(sign: int, input: Any, other: Any, *, alpha: Any = 1) -> Expr:
    # torch's GPU kernels keep a Python number in float32. Its CPU kernels do so only to multiply and divide.
    keep = Wide if _on_gpu(input, other) else lambda x: x
    if type(alpha) is int and alpha == 1:
        return Expr("add" if sign > 0 else "subtract", keep(input), keep(other))
    return Expr("multiply_add", keep(other), keep(alpha if sign > 0 else -alpha), keep(input))


def _multiply(input: Any, other: Any) -> Expr:
    return Expr("multiply", Wide(input), Wide(other))


def _inverse(x: float) -> float:
    return 1 / x if x else math.copysign(math.inf, x)


def _divide(input: Any, other: Any, *, rounding_mode: str | None = None) -> Expr:
    if rounding_mode is not None:
        return Expr(f"{rounding_mode}_divide" if rounding_mode in ("floor", "trunc") else "divide", input, Wide(other))
    if is_number(other) and _on_gpu(input):  # as torch's GPU kernel does
        return Expr("multiply", input, Wide(derive(_inverse, other)))
    return Expr("divide", input, Wide(other))


def _power(input: Any, exponent: Any) -> Expr:
    return Expr("scalar_power" if is_number(exponent) else "power", input, exponent)


def _nan_to_num(input: Any, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Expr:
    largest = torch.finfo(input.dtype).max if input.dtype.is_floating_point else 0
    defaults = zip((nan, posinf, neginf), (0, largest, -largest), strict=True)
    return Expr("nan_to_num", input, *(default if given is None else given for given, default in defaults))


def _elu(input: Any, alpha: Any = 1.0, scale: Any = 1.0, input_scale: Any = 1.0) -> Expr:
    return Expr("elu", input, Wide(alpha), Wide(scale), Wide(input_scale))


def _shrink(input: Any, lambd: Any, outside: Any) -> Expr:
    return Expr("where", Expr("less_equal", Expr("abs", input), lambd), 0, outside)


def _logit(input: Any, eps: Any = None) -> Expr:
    x = input if eps is None else Expr("clamp", input, Wide(eps), Wide(1 - eps))
    return Expr("log", Expr("divide", x, Expr("subtract", 1, x)))


def _xlogy(logarithm: str, input: Any, other: Any) -> Expr:
    product = Expr("multiply", input, Expr(logarithm, other))
    undefined = Expr("bitwise_and", Expr("equal", input, 0), Expr("isnan", product))
    return Expr("where", Expr("isnan", Expr("full", other)), other, Expr("where", undefined, 0, product))


def _dropout(input: Any, p: float = 0.5, training: bool = True, train: bool = True) -> Expr:
    if training and train and p:
        raise TypeError  # it draws random numbers
    return Expr("positive", input)


def _copy(input: Any, memory_format: Any = None) -> Expr:
    return Expr("positive", input)


FUNCTIONS: dict[str, Callable[..., Expr]] = {
    **{name: _plain(name) for name in _SAME_NAME.split()},
    **{name: _plain(op) for name, op in _RENAMED.items()},
    **dict.fromkeys(_CASTS.split(), lambda input, *_, **__: Expr("cast", input)),
    "add": functools.partial(_add, 1),
    **dict.fromkeys(("sub", "subtract"), functools.partial(_add, -1)),
    "rsub": lambda input, other, alpha=1: _add(-1, other, input, alpha=alpha),
    **dict.fromkeys(("mul", "multiply"), _multiply),
    **dict.fromkeys(("div", "divide", "true_divide", "truediv"), _divide),
    **dict.fromkeys(("floor_divide", "floordiv"), functools.partial(_divide, rounding_mode="floor")),
    **dict.fromkeys(("pow", "float_power"), _power),
    "square": lambda input: Expr("multiply", input, input),
    "addcmul": lambda input, tensor1, tensor2, *, value=1: Expr(
        "multiply_add", Expr("multiply", tensor1, tensor2), Wide(value), input
    ),
    "addcdiv": lambda input, tensor1, tensor2, *, value=1: Expr(
        "multiply_add", Expr("divide", tensor1, tensor2), Wide(value), input
    ),
    "lerp": lambda input, end, weight: Expr("lerp", input, end, Wide(weight)),
    **dict.fromkeys(("clamp", "clip"), lambda input, min=None, max=None: clamp(input, min, max)),
    "clamp_min": lambda input, min: clamp(input, min, None),
    "clamp_max": lambda input, max: clamp(input, None, max),
    "where": lambda condition, input, other: Expr("where", condition, input, other),
    "masked_fill": lambda input, mask, value: Expr("where", mask, value, input),
    "nan_to_num": _nan_to_num,
    "round": lambda input, *, decimals=0: round_to_decimals(input, decimals),
    "frac": lambda input: Expr("subtract", input, Expr("trunc", input)),
    "heaviside": lambda input, values: Expr("where", Expr("equal", input, 0), values, Expr("greater", input, 0)),
    "isposinf": lambda input: Expr("bitwise_and", Expr("isinf", input), Expr("greater", input, 0)),
    "isneginf": lambda input: Expr("bitwise_and", Expr("isinf", input), Expr("less", input, 0)),
    "deg2rad": lambda input: _multiply(input, math.pi / 180),
    "rad2deg": lambda input: _multiply(input, 180 / math.pi),
    "logit": _logit,
    "xlogy": functools.partial(_xlogy, "log"),
    "xlog1py": functools.partial(_xlogy, "log1p"),
    "gelu": lambda input, *, approximate="none": Expr("gelu_tanh" if approximate == "tanh" else "gelu", input),
    "softplus": lambda input, beta=1.0, threshold=20.0: Expr("softplus", input, Wide(beta), Wide(threshold)),
    "elu": _elu,
    "selu": lambda input: _elu(input, _SELU_ALPHA, _SELU_SCALE),
    "celu": lambda input, alpha=1.0: _elu(input, alpha, 1.0, 1 / alpha),
    "leaky_relu": lambda input, negative_slope=0.01: Expr("leaky_relu", input, Wide(negative_slope)),
    "hardtanh": lambda input, min_val=-1.0, max_val=1.0: Expr("hardtanh", input, min_val, max_val),
    "relu6": lambda input: Expr("hardtanh", input, 0, 6),
    **dict.fromkeys(
        ("threshold", "_threshold"),
        lambda input, threshold, value: Expr("where", Expr("less_equal", input, threshold), value, input),
    ),
    "hardshrink": lambda input, lambd=0.5: _shrink(input, lambd, input),
    "softshrink": lambda input, lambd=0.5: _shrink(
        input, lambd, Expr("subtract", input, Expr("copysign", lambd, input))
    ),
    "dropout": _dropout,
    **dict.fromkeys(("clone", "contiguous"), _copy),
    "zeros_like": lambda input, **_: Expr("full", 0),
    "ones_like": lambda input, **_: Expr("full", 1),
    "full_like": lambda input, fill_value, **_: Expr("full", fill_value),
}


def compose(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The result of a call that torch itself carries out in several steps, rounding each. None for any other."""
    x: Any = args[0] if args else None
    if not issubclass(type(x), Traced):
        return None
    if name == "softsign":
        return torch.div(x, torch.abs(x) + 1)
    if name == "tanhshrink":
        return x - torch.tanh(x)
    if name == "prelu" and len(args) == 2:
        per_channel = args[1].reshape([-1, *[1] * (x.ndim - 2)] if x.ndim else [])
        return torch.where(x > 0, x, x * per_channel)
    if name in ("new_zeros", "new_ones", "new_tensor") and len(args) == 2 and not kwargs:
        value = args[1] if name == "new_tensor" else int(name == "new_ones") if args[1] in ((), []) else None
        return x._trace.adopt(torch.tensor(value, dtype=x.dtype, device="cpu")) if is_number(value) else None
    if name == "glu":
        first, second = torch.chunk(x, 2, *args[1:] or [kwargs.get("dim", -1)])
        return first * second.sigmoid()
    if not is_narrow(x._spec.dtype) or len(args) != 2:
        return None
    if name == "pow" and type(args[1]) in (int, float) and args[1] == 3:
        return torch.square(x) * x
    if name in ("div", "divide") and kwargs == {"rounding_mode": "trunc"}:
        return torch.div(*args).trunc()
    return None
