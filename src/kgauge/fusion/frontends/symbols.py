"""Python scalars as arguments. Arithmetic on them is recorded and redone on the host for each call."""

import functools
import math
import numbers
import operator
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NoReturn

import numpy as np

from kgauge.runtime.arrays.nested import mapped

_NUMBERS = (int, float, np.generic)  # np.generic also covers the scalars of ml_dtypes


class NeedsValue(BaseException):
    """The function looked at a scalar's value, so it must be traced with the value itself.

    It is no Exception, so that the function's own handlers cannot swallow it.
    """


class Symbol:
    __slots__ = ("evaluate", "key", "tags", "value")

    def __init__(self, key: Hashable, value: Any, evaluate: Callable[[Sequence[Any]], Any], tags: "Tags") -> None:
        self.key = key  # equal for equal expressions
        self.value = value  # in the call being traced
        self.evaluate = evaluate  # takes a call's arguments
        self.tags = tags

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # so that isinstance(alpha, float) holds
        return type(self.value)

    @classmethod
    def __torch_function__(cls, function: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = mapped((args, kwargs or {}), lambda x: x.tag() if type(x) is Symbol else x, keep_types=True)
        return function(*args, **kwargs)

    def tag(self) -> int | float:
        """A number of the same type that stands for this one inside torch, and is recognised when it comes out."""
        serial = len(self.tags)
        tag = 1_000_003 + 101 * serial if type(self.value) is int else 0.318_309_886 + 1.414_213_562e-5 * serial
        self.tags[tag] = self
        return tag

    def _needs_value(self, *_: Any, **__: Any) -> NoReturn:
        raise NeedsValue

    __bool__ = __float__ = __int__ = __index__ = __round__ = __trunc__ = __array__ = __hash__ = _needs_value
    __repr__ = __format__ = _needs_value


Tags = dict[int | float, Symbol]


def argument(position: int, value: Any, tags: Tags) -> Symbol:
    return Symbol(position, value, operator.itemgetter(position), tags)


def is_number(value: Any) -> bool:
    kind = type(value)
    return kind is float or kind is Symbol or issubclass(kind, _NUMBERS)


def value_of(number: Any) -> Any:
    return number.value if type(number) is Symbol else number


def derive(function: Callable[..., Any], *operands: Any) -> Any:
    """`function(*operands)`, as a symbol if any operand is one."""
    value = function(*map(value_of, operands))
    if not any(type(x) is Symbol for x in operands):
        return value
    key = (function, *(x.key if type(x) is Symbol else repr(x) for x in operands))
    getters = [x.evaluate if type(x) is Symbol else (lambda _, x=x: x) for x in operands]
    tags = next(x.tags for x in operands if type(x) is Symbol)
    if len(getters) == 1:
        (only,) = getters
        return Symbol(key, value, lambda args: function(only(args)), tags)
    first, second = getters
    return Symbol(key, value, lambda args: function(first(args), second(args)), tags)


def with_symbols(value: Any) -> Any:
    """For the math module or one of its functions, a twin that takes symbols too. None for anything else."""
    return _MATH if value is math else vars(_MATH)[value.__name__] if any(value is x for x in _MATH_FUNCTIONS) else None


def _of_symbols(function: Callable[..., Any], *operands: Any) -> Any:
    return derive(function, *operands) if len(operands) <= 2 and all(map(is_number, operands)) else function(*operands)


_MATH_NAMES = "sqrt exp expm1 log log2 log10 log1p pow sin cos tan tanh erf fabs"
_MATH_FUNCTIONS = [getattr(math, name) for name in _MATH_NAMES.split()]
_MATH = types.SimpleNamespace(**vars(math) | {x.__name__: functools.partial(_of_symbols, x) for x in _MATH_FUNCTIONS})


def _binary(function: Callable[[Any, Any], Any], reflected: bool) -> Callable[[Symbol, Any], Any]:
    def method(self: Symbol, other: Any) -> Any:
        if not is_number(other):
            return NotImplemented
        if function is operator.pow and all(isinstance(x, numbers.Integral) for x in (self, other)):
            raise NeedsValue  # the result's type depends on the exponent's sign
        return derive(function, other, self) if reflected else derive(function, self, other)

    return method


def _unary(self: Symbol, function: Callable[[Any], Any]) -> Any:
    return derive(function, self)


def _comparison(self: Symbol, other: Any) -> Any:
    if is_number(other):
        raise NeedsValue
    return NotImplemented


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    setattr(Symbol, f"__{_name}__", _binary(getattr(operator, _name), reflected=False))
    setattr(Symbol, f"__r{_name}__", _binary(getattr(operator, _name), reflected=True))
for _name in ("neg", "pos", "abs"):
    setattr(Symbol, f"__{_name}__", functools.partialmethod(_unary, getattr(operator, _name)))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(Symbol, f"__{_name}__", _comparison)
