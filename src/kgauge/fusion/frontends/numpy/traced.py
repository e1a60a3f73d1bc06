"""The stand-in for a NumPy or CuPy array while a function is traced."""

import functools
import math
import operator
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from kgauge.errors import InputError
from kgauge.fusion.frontends.expressions import Expr, checked_dtype
from kgauge.fusion.frontends.frontend import Refusal, Spec
from kgauge.fusion.frontends.miniatures import ask
from kgauge.fusion.frontends.numpy import reductions
from kgauge.fusion.frontends.numpy.functions import CUPY_FUNCTIONS, NUMPY_FUNCTIONS, OPERATOR_NAMES
from kgauge.fusion.frontends.symbols import is_number
from kgauge.fusion.frontends.traced import UNKNOWN_OPERATION, Traced
from kgauge.fusion.frontends.tracing import CLOSED_OVER, Tracer, laid_out_like
from kgauge.fusion.ir import views
from kgauge.runtime.arrays.host_copy import to_numpy_dtype
from kgauge.runtime.arrays.libraries import library_of
from kgauge.runtime.arrays.view import ArrayView


class TracedArray(Traced):
    _is_scalar = False  # NumPy gives a 0-d result as a scalar, which nothing can change

    @property  # type: ignore[misc]
    def __class__(self) -> Any:  # so that isinstance(x, np.ndarray) holds
        return self.__array_namespace__().ndarray

    def __array_namespace__(self, api_version: str | None = None) -> Any:
        return sys.modules[self._trace.frontend.library.name]

    @property
    def shape(self) -> tuple[int, ...]:
        self._trace.constants_vary = self._trace.uses_shapes = True  # a number made from it must not be compiled in
        return self._spec.shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def ndim(self) -> int:
        self._trace.uses_shapes = True
        return len(self._spec.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return to_numpy_dtype(self._spec.dtype)

    @property
    def T(self) -> Any:
        return self.transpose()

    @property
    def mT(self) -> Any:
        return self.swapaxes(-2, -1)

    @property
    def real(self) -> Any:
        return self

    def conj(self) -> Any:
        return self

    conjugate = conj

    def astype(self, dtype: Any, *, copy: bool = True) -> Any:
        return self if not copy and dtype == self.dtype else apply("astype", _method("astype"), self, dtype)

    def swapaxes(self, first: int, second: int) -> Any:
        return self._view(views.swap(self._spec.shape, first, second))

    def transpose(self, *axes: Any) -> Any:
        order = axes[0] if len(axes) == 1 and not isinstance(axes[0], int) else axes
        return self._view(views.permute(self._spec.shape, order or range(self.ndim)[::-1]))

    def squeeze(self, axis: int | None = None) -> Any:
        chosen = range(self.ndim) if axis is None else [views.normalise_axis(axis, self.ndim)]
        return self.reshape([n for i, n in enumerate(self._spec.shape) if n != 1 or i not in chosen])

    def reshape(self, *shape: Any) -> Any:
        dtype, old, strides = self._spec
        target = [operator.index(n) for n in (shape[0] if shape and isinstance(shape[0], tuple | list) else shape)]
        if target.count(-1) == 1:
            target[target.index(-1)] = math.prod(old) // max(1, -math.prod(target))
        if math.prod(target) != math.prod(old) or min(target, default=0) < 0:
            raise InputError(f"The shape {old} cannot become {tuple(target)}.")
        self._trace.uses_shapes = True
        if (found := views.reshaped_strides(old, strides, tuple(target))) is not None:
            return self._trace.view(self, Spec(dtype, tuple(target), found), self._offset)
        return self._trace.view(self._in_c_order(), laid_out_like(None, dtype, tuple(target)), 0)

    def flatten(self) -> Any:
        return self._in_c_order().reshape(-1)

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> NoReturn:
        raise Refusal("iteration over an array", "Index or split it instead.")

    def __getitem__(self, index: Any) -> Any:
        items = index if isinstance(index, tuple) else (index,)
        part = self._part(items)
        return _scalar(part._in_c_order()) if _is_numpy(part) and not part._spec.shape and ... not in items else part

    def __setitem__(self, index: Any, value: Any) -> None:
        part, value = self._part(index if isinstance(index, tuple) else (index,)), self._trace.adopt(value)
        self._trace.note("assign", (part, value))
        if not isinstance(value, Traced):
            value = self._trace.compute(Expr("full", value), Spec(part._spec.dtype, (), ()))
        self._trace.write(part, value)

    def _part(self, items: tuple[Any, ...]) -> Any:
        for item in items:
            is_integer = (
                hasattr(item, "__index__") and not isinstance(item, bool | Traced) and not hasattr(item, "__len__")
            )
            if not (item is None or item is ... or isinstance(item, slice) or is_integer):
                raise Refusal("indexing by an array", "Use where, or index outside the fused function.")
        return self._view(views.basic_index(self._spec.shape, items))

    def _view(self, view: views.View) -> Any:
        self._trace.uses_shapes = True
        return self._trace.viewed(self, view)

    def _in_c_order(self) -> Any:
        return self._trace.compute(Expr("full", self), laid_out_like(None, *self._spec[:2]))

    def _become(self, result: Traced, name: str) -> Any:
        """An in-place operation."""
        if self._is_scalar:
            return result
        if (
            not np.can_cast(to_numpy_dtype(result._spec.dtype), self.dtype, "same_kind")
            and self._spec.dtype.kind != "f"
        ):
            raise Refusal(f"the in-place {name}", "Its result has another kind of dtype than its target.")
        self._trace.write(self, result)
        return self

    def _needs_value(self, *_: Any, **__: Any) -> NoReturn:
        raise Refusal("a use of an array's value in Python", "Use the library's functions on the array instead.")

    __float__ = __int__ = __index__ = __complex__ = __array__ = item = tolist = _needs_value

    def __bool__(self) -> NoReturn:
        raise Refusal("a branch on an array's value", "Use where.")

    def __matmul__(self, other: Any) -> NoReturn:
        raise Refusal("matmul", UNKNOWN_OPERATION)

    __rmatmul__ = __matmul__

    def __hash__(self) -> int:
        return id(self)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self.__class__, name):
            raise AttributeError(name)
        if name == "imag":
            return apply(name, _imag, self)
        if name in reductions.METHODS:
            return functools.partial(reductions.METHODS[name], self)
        if name not in ("clip", "round", "copy"):
            raise Refusal(f"the method {name}", UNKNOWN_OPERATION)
        return functools.partial(apply, name, _method(name), self)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        if method == "reduce" and ufunc.__name__ in reductions.OF_UFUNCS:
            return reductions.METHODS[reductions.OF_UFUNCS[ufunc.__name__]](*args, **{"axis": 0} | kwargs)
        if method != "__call__":
            raise Refusal(f"{ufunc.__name__}.{method}", UNKNOWN_OPERATION)
        return apply(ufunc.__name__, ufunc, *args, **kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        name = function.__name__
        return _STRUCTURAL[name](*args, **kwargs) if name in _STRUCTURAL else apply(name, function, *args, **kwargs)

    def __cupy_override_reduction_kernel__(self, kernel: Any, axis: Any, dtype: Any, out: Any, keepdims: bool) -> Any:
        if kernel.name != "_norm_ord2" or dtype is not None or out is not None:
            raise Refusal(f"the reduction {kernel.name.removeprefix('cupy_')}", UNKNOWN_OPERATION)
        return reductions.FUNCTIONS["vector_norm"](self, axis=axis, keepdims=keepdims)

    def __cupy_override_elementwise_kernel__(self, kernel: Any, *args: Any, **kwargs: Any) -> Any:
        if type(kernel).__name__ != "ufunc":  # a user's own ElementwiseKernel may have any name
            raise Refusal(f"the kernel {kernel.name}", UNKNOWN_OPERATION)
        name = kernel.name.removeprefix("cupyx_scipy_special_").removeprefix("cupyx_scipy_").removeprefix("cupy_")
        return apply(name, kernel, *args, **kwargs)


class ArrayTracer(Tracer):
    traced_type = TracedArray

    @functools.cached_property
    def _literals(self) -> list[weakref.ref[Any]]:
        return []

    def stand_in(self, position: int, argument: Any, view: ArrayView | None) -> Any:
        assert view is not None
        return self.input(position, view)

    def unwrap(self, value: Any) -> Traced | None:
        if any(reference() is not None for reference in self._literals):  # it outlived the run, so it came from outside
            raise Refusal(*CLOSED_OVER)
        return value if isinstance(value, Traced) else None

    def adopt(self, value: Any) -> Any:
        """An operand as tracing needs it. A 0-d array that the function made itself becomes a constant."""
        if isinstance(value, Traced) or is_number(value) or (library := library_of(value)) is None:
            return value
        view = library.view(value)
        if view.shape or library is not self.frontend.library:
            raise Refusal(*CLOSED_OVER)
        self._literals.append(weakref.ref(value))
        self.note("literal", value.item())
        return self.compute(Expr("full", value.item()), Spec(checked_dtype(view.dtype), (), ()))


_imag = operator.attrgetter("imag")


@functools.cache
def _method(name: str) -> Callable[..., Any]:
    return lambda array, *args, **kwargs: getattr(array, name)(*args, **kwargs)


def _is_numpy(x: Traced) -> bool:
    return bool(x._trace.frontend.library.name == "numpy")


def _scalar(x: Any) -> Any:
    x._is_scalar = True
    return x


def apply(name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    outs = _outs(kwargs)
    first = next(x for x in (*args, *kwargs.values(), *outs) if isinstance(x, Traced))
    trace, functions = first._trace, NUMPY_FUNCTIONS if _is_numpy(first) else CUPY_FUNCTIONS
    if name not in functions:
        raise Refusal(name, UNKNOWN_OPERATION)
    args = tuple(map(trace.adopt, args))
    kwargs = {key: trace.adopt(value) for key, value in kwargs.items() if key != "out"}
    trace.note(name, (args, kwargs, outs))
    try:
        meaning = functions[name](*args, **kwargs)
    except TypeError:
        raise Refusal(f"{name} with these arguments", "Use its plain form.") from None
    with np.errstate(all="ignore"):
        result = trace.compute(meaning, trace.result_of(function, args, kwargs, copies=meaning.op in ("cast", "full")))
    if outs and not isinstance(outs[0], Traced):
        raise Refusal(f"{name} into an array that is not an argument", "Return the value, and pass out= to the call.")
    if outs:
        return outs[0]._become(result, name)
    return (
        _scalar(result)
        if isinstance(function, np.ufunc | type(abs)) and _is_numpy(first) and not result._spec.shape
        else result
    )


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


def _expand_dims(a: TracedArray, axis: int) -> Any:
    return a[(*[slice(None)] * views.normalise_axis(axis, a.ndim + 1), None)]


def _concatenate(arrays: Sequence[Any], axis: int = 0) -> Any:
    if not all(isinstance(x, Traced) for x in arrays):
        raise Refusal(*CLOSED_OVER)
    trace = arrays[0]._trace
    trace.note("concatenate", (arrays, axis))
    like = ask(trace.frontend, trace.device, _joined, (arrays, axis), {})
    return trace.concatenate(arrays, views.normalise_axis(axis, arrays[0].ndim), like)


def _joined(arrays: Sequence[Any], axis: int) -> Any:
    return np.concatenate(arrays, axis if arrays[0].size else 0)  # CuPy's samples are empty, and have one axis


def _flip(m: TracedArray, axis: Any = None) -> Any:
    axes = range(m.ndim) if axis is None else [views.normalise_axis(a, m.ndim) for a in np.atleast_1d(axis)]
    return m[tuple(slice(None, None, -1 if a in axes else 1) for a in range(m.ndim))]


_STRUCTURAL: dict[str, Callable[..., Any]] = {
    **reductions.FUNCTIONS,
    "split": _split,
    "array_split": functools.partial(_split, evenly=False),
    "transpose": lambda x, axes=None: x.transpose(axes),
    "matrix_transpose": lambda x: x.mT,
    "swapaxes": TracedArray.swapaxes,
    "squeeze": TracedArray.squeeze,
    "reshape": lambda x, shape: x.reshape(shape),
    "expand_dims": _expand_dims,
    "broadcast_to": lambda x, shape: x._view(views.broadcast(x._spec.shape, tuple(shape))),
    "flip": _flip,
    "concatenate": _concatenate,
    "stack": lambda arrays, axis=0: _concatenate([_expand_dims(x, axis) for x in arrays], axis),
    "real": lambda x: x,
    "shape": lambda x: x.shape,
    "ndim": lambda x: x.ndim,
}


def _python_operators() -> Iterator[tuple[str, Callable[..., Any]]]:
    for short, name in OPERATOR_NAMES.items():
        call = functools.partial(apply, name, getattr(operator, f"__{short}__"))
        yield f"__{short}__", lambda *operands, call=call: call(*operands)
        if hasattr(operator, f"__i{short}__"):
            yield f"__r{short}__", lambda x, other, call=call: call(other, x)
            yield f"__i{short}__", lambda x, other, call=call, name=name: x._become(call(x, other), name)


for _name, _function in _python_operators():
    setattr(TracedArray, _name, _function)
