"""The stand-in for a NumPy or CuPy array while a function is traced."""

import functools
import math
import operator
import sys
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from kgauge.errors import InputError
from kgauge.fusion.frontends.frontend import Refusal
from kgauge.fusion.frontends.numpy.functions import CUPY_FUNCTIONS, NUMPY_FUNCTIONS, OPERATOR_NAMES
from kgauge.fusion.frontends.traced import NOT_POINTWISE, Traced, add_python_operators
from kgauge.fusion.ir import views
from kgauge.runtime.arrays.host_copy import to_numpy_dtype


class TracedArray(Traced):
    @property  # type: ignore[misc]
    def __class__(self) -> Any:  # so that isinstance(x, np.ndarray) holds
        return self.__array_namespace__().ndarray

    def __array_namespace__(self, api_version: str | None = None) -> Any:
        return sys.modules[self._trace.frontend.library.name]

    @property
    def shape(self) -> tuple[int, ...]:
        return self._extents()

    @property
    def size(self) -> int:
        return math.prod(self._extents())

    @property
    def dtype(self) -> np.dtype[Any]:
        return to_numpy_dtype(self._spec.dtype)

    def transpose(self, *axes: Any) -> Self:
        order = axes[0] if len(axes) == 1 and not isinstance(axes[0], int) else axes
        return self._view(views.permute(self._spec.shape, order)) if order else self.T

    def squeeze(self, axis: int | None = None) -> Self:
        return self._squeeze(axis)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self.__class__, name):
            raise AttributeError(name)
        if name == "imag":
            return apply(name, _imag, self)
        if name not in ("astype", "clip", "round", "copy", "conj", "conjugate"):
            raise Refusal(f"the method {name}", NOT_POINTWISE)
        return functools.partial(apply, name, _method(name), self)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        if method != "__call__":
            raise Refusal(f"{ufunc.__name__}.{method}", NOT_POINTWISE)
        return apply(ufunc.__name__, ufunc, *args, **kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        name = function.__name__
        return _VIEWS[name](*args, **kwargs) if name in _VIEWS else apply(name, function, *args, **kwargs)

    def __cupy_override_elementwise_kernel__(self, kernel: Any, *args: Any, **kwargs: Any) -> Any:
        if type(kernel).__name__ != "ufunc":  # a user's own ElementwiseKernel may have any name
            raise Refusal(f"the kernel {kernel.name}", NOT_POINTWISE)
        return apply(
            kernel.name.removeprefix("cupyx_scipy_special_").removeprefix("cupyx_scipy_").removeprefix("cupy_"),
            kernel,
            *args,
            **kwargs,
        )


_imag = operator.attrgetter("imag")


@functools.cache
def _method(name: str) -> Callable[..., Any]:
    return lambda array, *args, **kwargs: getattr(array, name)(*args, **kwargs)


def apply(name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    trace = next(x for x in (*args, *kwargs.values(), *_outs(kwargs)) if isinstance(x, Traced))._trace
    functions = CUPY_FUNCTIONS if trace.frontend.library.name == "cupy" else NUMPY_FUNCTIONS
    if name not in functions:
        raise Refusal(name, NOT_POINTWISE)
    outs = _outs(kwargs)
    args = tuple(map(trace.adopt, args))
    kwargs = {key: trace.adopt(value) for key, value in kwargs.items() if key != "out"}
    try:
        meaning = functions[name](*args, **kwargs)
    except TypeError:
        raise Refusal(f"{name} with these arguments", "Use its plain form.") from None
    with np.errstate(all="ignore"):
        result = trace.apply(meaning, function, args, kwargs)
    if outs and not isinstance(outs[0], Traced):
        raise Refusal(f"{name} into an array that is not an argument", "Return the value, and pass out= to the call.")
    return outs[0]._become(result, name) if outs else result


def _outs(kwargs: dict[str, Any]) -> tuple[Any, ...]:
    out = kwargs.get("out")
    return out if isinstance(out, tuple) else () if out is None else (out,)


def _split(x: TracedArray, indices_or_sections: Any, axis: int = 0, *, evenly: bool = True) -> list[TracedArray]:
    length = x._spec.shape[axis]
    if hasattr(indices_or_sections, "__len__"):
        edges = [0, *indices_or_sections, length]
    else:
        size, extra = divmod(length, operator.index(indices_or_sections))
        if extra and evenly:
            raise InputError(f"An extent of {length} does not split into {indices_or_sections} equal parts.")
        edges = [part * size + min(part, extra) for part in range(indices_or_sections + 1)]
    return [x._view(views.narrow(x._spec.shape, axis, slice(*edges[k : k + 2]))) for k in range(len(edges) - 1)]


_VIEWS: dict[str, Callable[..., Any]] = {
    "split": _split,
    "array_split": functools.partial(_split, evenly=False),
    "transpose": lambda x, axes=None: x.transpose(axes),
    "matrix_transpose": lambda x: x.mT,
    "swapaxes": TracedArray.swapaxes,
    "squeeze": TracedArray.squeeze,
    "reshape": lambda x, shape: x.reshape(shape),
    "expand_dims": TracedArray._unsqueeze,
    "broadcast_to": lambda x, shape: x._view(views.broadcast(x._spec.shape, tuple(shape))),
    "real": lambda x: x,
    "shape": lambda x: x.shape,
    "ndim": lambda x: x.ndim,
}


def _python_operator(name: str, function: Callable[..., Any], *operands: Any) -> Any:
    return apply(OPERATOR_NAMES[name], function, *operands)


add_python_operators(TracedArray, _python_operator)
