"""NumPy's and CuPy's reductions, by name."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from kgauge.errors import InputError
from kgauge.fusion.frontends import totals
from kgauge.fusion.frontends.expressions import Expr, checked_dtype
from kgauge.fusion.frontends.frontend import Refusal, Spec
from kgauge.fusion.frontends.totals import Axes, cast, computed, reduced, widened
from kgauge.fusion.frontends.traced import Traced
from kgauge.runtime import dtypes
from kgauge.runtime.arrays.host_copy import to_numpy_dtype
from kgauge.runtime.arrays.numpy import from_numpy_dtype
from kgauge.runtime.dtypes import DType


def _variance(x: Traced, axes: Axes, dtype: DType, ddof: Any = 0, correction: Any = None) -> Traced:
    return totals.moments(widened(x, dtype), axes, ddof if correction is None else correction).variance


_MEANINGS: dict[str, Callable[..., Traced]] = {
    "sum": lambda x, axes, dtype: totals.total(widened(x, dtype), axes),
    "prod": lambda x, axes, dtype: reduced("multiply", cast(x, dtype), axes),
    "mean": lambda x, axes, dtype: totals.mean(widened(x, dtype), axes),
    "var": _variance,
    "std": lambda *args, **options: computed(Expr("sqrt", _variance(*args, **options))),
    "max": lambda x, axes, dtype: totals.extreme("maximum", x, axes),
    "min": lambda x, axes, dtype: totals.extreme("minimum", x, axes),
    "argmax": lambda x, axes, dtype: totals.place_of_extreme("maximum", x, axes),
    "argmin": lambda x, axes, dtype: totals.place_of_extreme("minimum", x, axes),
    "any": lambda x, axes, dtype: reduced("maximum", cast(x, dtypes.BOOL), axes),
    "all": lambda x, axes, dtype: reduced("minimum", cast(x, dtypes.BOOL), axes),
}
_TAKE_A_DTYPE = ("sum", "prod", "mean", "var", "std")
OF_UFUNCS = {
    "add": "sum",
    "multiply": "prod",
    "maximum": "max",
    "minimum": "min",
    "logical_or": "any",
    "logical_and": "all",
}
"""What each ufunc's `reduce` is."""


def _finished(x: Traced, found: Traced, axes: Axes, keep: bool, dtype: DType) -> Traced:
    """NumPy keeps the order of the axes in memory, and gives a 0-d result as a scalar. CuPy does neither."""
    is_numpy, kept = (
        x._trace.frontend.library.name == "numpy",
        [a for a in range(len(x._spec.shape)) if keep or a not in axes],
    )
    like = Spec(dtype, *(tuple(values[axis] for axis in kept) for values in found._spec[1:]))
    result: Any = totals.result(found, axes, keep, dtype, like if is_numpy else None)
    result._is_scalar = is_numpy and not kept
    return result  # type: ignore[no-any-return]


def _reduce(name: str, x: Traced, axis: Any = None, *rest: Any, **options: Any) -> Traced:
    order = ("dtype",) * (name in _TAKE_A_DTYPE) + ("out",) + ("ddof",) * (name in ("var", "std")) + ("keepdims",)
    options |= zip(order, rest, strict=False)
    keepdims = bool(options.pop("keepdims", False))
    asked = {"dtype": wanted} if (wanted := options.pop("dtype", None)) is not None else {}
    if (
        options.pop("out", None) is not None
        or rest[len(order) :]
        or options.keys() - ({"ddof", "correction"} if name in ("var", "std") else set())
    ):
        raise Refusal(f"{name} with these arguments", "Use only axis, dtype, keepdims and ddof.")
    if name.startswith("arg") and isinstance(axis, tuple):
        raise InputError(f"{name} takes one axis, not {axis}.")
    x._trace.note(name, (x, axis, keepdims, asked, options))
    sample = getattr(np.ones(2, to_numpy_dtype(x._spec.dtype)), name)(**asked)
    dtype, axes = checked_dtype(from_numpy_dtype(sample.dtype)), totals.axes_of(x, axis)
    if name in ("mean", "var", "std") and dtype.kind != "f":
        raise Refusal(f"{name} in the dtype {dtype}", "Use a float dtype, and cast the result.")
    return _finished(x, _MEANINGS[name](x, axes, dtype, **options), axes, keepdims, dtype)


def _vector_norm(x: Traced, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Traced:
    x._trace.note("norm", (x, axis, keepdims, ord))
    dtype, axes = x._spec.dtype if x._spec.dtype.kind == "f" else dtypes.FLOAT64, totals.axes_of(x, axis)
    wide = widened(x, dtype)
    found = totals.norm(wide, ord, axes) if math.prod(x._spec.shape) else totals.total(wide, axes)
    return _finished(x, found, axes, keepdims, dtype)


def _norm(x: Traced, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Traced:
    rank, named = len(totals.axes_of(x, axis)), isinstance(ord, str)
    if (rank not in (1, 2) and (ord is not None or axis is not None)) or (rank == 1 and named):
        raise InputError(f"There is no norm of the order {ord!r} over {rank} of an array's axes.")
    if rank == 2 and ord is not None and not (named and ord in ("fro", "f")):
        raise Refusal("a matrix norm other than Frobenius's")
    return _vector_norm(x, axis=axis, keepdims=keepdims, ord=2 if ord is None or named else ord)


METHODS: dict[str, Callable[..., Traced]] = {name: functools.partial(_reduce, name) for name in _MEANINGS}
FUNCTIONS: dict[str, Callable[..., Traced]] = {
    **METHODS,
    **{"amax": METHODS["max"], "amin": METHODS["min"], "norm": _norm, "vector_norm": _vector_norm},
}
