"""The stand-in for an array while a function is traced. Each frontend adds its library's functions."""

import math
import operator
from collections.abc import Callable
from typing import Any, NoReturn, Self

from kgauge.fusion.frontends.frontend import Refusal, Spec
from kgauge.fusion.ir import views
from kgauge.fusion.ir.views import View

NOT_POINTWISE = "It is not a pointwise operation that fuse knows. Do it outside the fused function."


class Traced:
    def __init__(self, trace: Any, node: int, spec: Spec, *, shares_memory: bool = False) -> None:
        self._trace = trace  # the Tracer that made it
        self._node = node
        self._spec = spec  # what eager would have here
        self._shares_memory = shares_memory  # with an input or a view, which an in-place change would have to reach

    def _extents(self) -> tuple[int, ...]:
        """The shape, for the user's function. A number made from it must not be compiled in."""
        self._trace.constants_vary = True
        return self._spec.shape

    @property
    def ndim(self) -> int:
        return len(self._spec.shape)

    @property
    def T(self) -> Self:
        return self._view(views.permute(self._spec.shape, range(self.ndim)[::-1]))

    @property
    def mT(self) -> Self:
        return self.swapaxes(-2, -1)

    @property
    def real(self) -> Self:
        return self

    def swapaxes(self, first: int, second: int) -> Self:
        return self._view(views.swap(self._spec.shape, first, second))

    def reshape(self, *shape: Any) -> Self:
        target = [operator.index(n) for n in (shape[0] if shape and isinstance(shape[0], tuple | list) else shape)]
        if target.count(-1) == 1:
            target[target.index(-1)] = math.prod(self._spec.shape) // max(1, -math.prod(target))
        view = views.with_unit_axes(self._spec.shape, tuple(target))
        if view is None:
            raise Refusal(f"a reshape from {self._spec.shape} to {tuple(target)}", "Reshape before or after the call.")
        return self._view(view)

    def _squeeze(self, axis: int | None) -> Self:
        chosen = range(self.ndim) if axis is None else [views.normalise_axis(axis, self.ndim)]
        return self.reshape([n for i, n in enumerate(self._spec.shape) if n != 1 or i not in chosen])

    def _unsqueeze(self, axis: int) -> Self:
        return self[(*[slice(None)] * views.normalise_axis(axis, self.ndim + 1), None)]

    def __len__(self) -> int:
        return self._extents()[0]

    def __iter__(self) -> NoReturn:
        raise Refusal("iteration over an array", "Index or split it instead.")

    def __getitem__(self, index: Any) -> Self:
        items = index if isinstance(index, tuple) else (index,)
        for item in items:
            is_integer = (
                hasattr(item, "__index__") and not isinstance(item, bool | Traced) and not hasattr(item, "__len__")
            )
            if not (item is None or item is ... or isinstance(item, slice) or is_integer):
                raise Refusal("indexing by an array", "Use where, or index outside the fused function.")
        return self._view(views.basic_index(self._spec.shape, items))

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise Refusal("assignment to part of an array", "Use where, and pass out= to write in place.")

    def _view(self, view: View) -> Self:
        self._shares_memory = True
        spec = Spec(self._spec.dtype, view.shape, view.strides(self._spec.strides))
        return type(self)(self._trace, self._trace.view(self._node, self._spec.shape, view), spec, shares_memory=True)

    def _become(self, result: "Traced", name: str) -> Self:
        """An in-place operation."""
        if self._shares_memory:
            raise Refusal(
                f"the in-place {name} on an input or a view", "Return the new value, and pass out= to store it."
            )
        if result._spec.shape != self._spec.shape or (result._spec.dtype.kind == "f" and self._spec.dtype.kind != "f"):
            raise Refusal(f"the in-place {name}", "Its result has another shape or kind of dtype than its target.")
        self._node = self._trace.cast(result._node, self._spec.dtype)
        return self

    def _needs_value(self, *_: Any, **__: Any) -> NoReturn:
        raise Refusal("a use of an array's value in Python", "Use the library's functions on the array instead.")

    __float__ = __int__ = __index__ = __complex__ = __array__ = item = tolist = _needs_value

    def __bool__(self) -> NoReturn:
        raise Refusal("a branch on an array's value", "Use where.")

    def __matmul__(self, other: Any) -> NoReturn:
        raise Refusal("matmul", NOT_POINTWISE)

    __rmatmul__ = __matmul__

    def __hash__(self) -> int:
        return id(self)

    def __repr__(self) -> str:
        return f"<an array being traced: {self._spec.dtype}{list(self._spec.shape)}>"


_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")
_OTHERS = ("eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs", "invert")


def add_python_operators(kind: type[Traced], apply: Callable[..., Traced]) -> None:
    """Give `kind` Python's operators. `apply(name, function, *operands)` gets, say, "add" and `operator.add`."""

    def define(name: str) -> None:
        function = getattr(operator, f"__{name}__")
        setattr(kind, f"__{name}__", lambda *operands: apply(name, function, *operands))
        if name in _ARITHMETIC:
            setattr(kind, f"__r{name}__", lambda x, other: apply(name, function, other, x))
            setattr(kind, f"__i{name}__", lambda x, other: x._become(apply(name, function, x, other), name))

    for name in (*_ARITHMETIC, *_OTHERS):
        define(name)
