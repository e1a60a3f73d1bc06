"""The stand-in for a tensor while a function is traced. torch itself keeps its aliases, modes and autograd graph."""

from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch

from kgauge.compat import torch as compat
from kgauge.fusion.frontends.frontend import Refusal
from kgauge.fusion.frontends.traced import Traced
from kgauge.runtime.arrays.torch import to_torch_dtype


def _noting_shapes(name: str, *, gives_sizes: bool) -> Any:
    """A Tensor attribute that tells the trace when the user's function reads it."""
    plain = getattr(torch.Tensor, name)

    def read(self: "TracedTensor", *args: Any, **kwargs: Any) -> Any:
        trace = self._traced._trace
        trace.uses_shapes = True
        trace.constants_vary |= gives_sizes  # a number made from them must not be compiled in
        return plain(self, *args, **kwargs) if callable(plain) else plain.__get__(self)

    return read if callable(plain) else property(read)


def _refusing(what: str, cure: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise Refusal(what, cure)

    return refuse


_OUTSIDE = "Do it outside the fused function."
_NO_GRAD = _refusing("a use of .grad", "Pass the gradient as an argument.")


class TracedTensor(torch.Tensor):  # type: ignore[misc]
    __torch_function__ = compat.no_torch_function()
    _traced: Traced
    _literal: tuple[Callable[[], Any], int] | None = None  # makes its value, until its storage is written again

    def __new__(cls, traced: Traced, device: Any) -> Self:
        dtype, shape, strides = traced._spec
        self: Self = compat.tensor_without_data(cls, shape, strides, traced._offset, to_torch_dtype(dtype), device)
        self._traced = traced
        traced._is_number = not shape and device.type == "cpu"
        return self

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> NoReturn:
        raise RuntimeError("This tensor stood for an argument while kg.fuse traced a function, and has no data.")

    shape, size, numel, nelement, stride, __len__ = (
        _noting_shapes(name, gives_sizes=True) for name in ("shape", "size", "numel", "nelement", "stride", "__len__")
    )
    ndim, dim, is_contiguous = (_noting_shapes(name, gives_sizes=False) for name in ("ndim", "dim", "is_contiguous"))

    numpy = __array__ = _refusing("a use of an array's value in Python", "Use torch's functions on the tensor instead.")
    data_ptr = untyped_storage = storage_offset = _refusing("a use of a tensor's memory", _OUTSIDE)
    backward = retain_grad = _refusing("a backward pass inside the function", _OUTSIDE)
    grad = property(_NO_GRAD, _NO_GRAD)
    data = property(torch.Tensor.data.__get__, _refusing("an assignment to .data", "Use .data.copy_() instead."))

    def __bool__(self) -> bool:
        if self._maker() is None:
            raise Refusal("a branch on an array's value", "Use where.")
        return bool(self.item())

    def tolist(self) -> Any:
        return self.item() if not self.ndim else [row.tolist() for row in self]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or self._traced._storage.argument is None or hasattr(torch.Tensor, name):
            raise AttributeError(name)
        raise Refusal(f"the attribute {name} of a tensor", "Pass it as an argument of its own.")

    def __repr__(self) -> str:
        return repr(self._traced)

    def __format__(self, spec: str) -> str:
        return repr(self)

    def _maker(self) -> Callable[[], Any] | None:
        """What makes the real tensor, if this one comes from numbers alone."""
        return self._literal[0] if self._literal and self._literal[1] == self._traced._storage.writes else None
