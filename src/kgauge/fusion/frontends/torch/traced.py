"""The stand-in for a tensor while a function is traced."""

import itertools
import math
import operator
from collections.abc import Callable
from typing import Any, Self

import torch

from kgauge.errors import InputError
from kgauge.fusion.frontends.frontend import Refusal
from kgauge.fusion.frontends.symbols import is_number
from kgauge.fusion.frontends.torch.functions import FUNCTIONS, compose
from kgauge.fusion.frontends.traced import NOT_POINTWISE, Traced, add_python_operators
from kgauge.fusion.ir import views
from kgauge.runtime.arrays.torch import to_torch_dtype, torch_device
from kgauge.runtime.device import HOST

# Functions that only take a view, or only read what a tensor is; each is a method below.
_VIEWS = {
    *("chunk", "split", "unbind", "unsqueeze", "squeeze", "transpose", "swapaxes", "t", "permute", "narrow", "select"),
    *("reshape", "broadcast_to", "numel", "is_floating_point"),
}


class TracedTensor(Traced, torch.Tensor):  # type: ignore[misc]
    """An empty tensor at heart, so that isinstance holds. What is not defined here reaches `__torch_function__`."""

    layout = torch.strided

    def __new__(cls, *_: Any, **__: Any) -> Self:
        return torch.Tensor.__new__(cls)  # type: ignore[no-any-return]

    @property
    def shape(self) -> Any:
        return torch.Size(self._extents())

    @property
    def dtype(self) -> Any:
        return to_torch_dtype(self._spec.dtype)

    @property
    def device(self) -> Any:
        return torch_device(self._trace.device)

    @property
    def is_cuda(self) -> bool:
        return bool(self._trace.device != HOST)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return self.ndim

    def numel(self) -> int:
        return math.prod(self._extents())

    def is_floating_point(self) -> bool:
        return self._spec.dtype.kind == "f"

    def t(self) -> Self:
        return self.T

    def transpose(self, dim0: int, dim1: int) -> Self:
        return self.swapaxes(dim0, dim1)

    def permute(self, *dims: Any) -> Self:
        return self._view(views.permute(self._spec.shape, _sizes(dims)))

    def unsqueeze(self, dim: int) -> Self:
        return self._unsqueeze(dim)

    def squeeze(self, dim: int | None = None) -> Self:
        return self._squeeze(dim)

    def view(self, *shape: Any) -> Self:
        if shape and isinstance(shape[0], torch.dtype):
            raise Refusal("a view as another dtype")
        return self.reshape(*shape)

    def expand(self, *sizes: Any) -> Self:
        padded = zip(_sizes(sizes)[::-1], itertools.chain(self._spec.shape[::-1], itertools.repeat(1)), strict=False)
        return self._view(views.broadcast(self._spec.shape, tuple(old if n == -1 else n for n, old in padded)[::-1]))

    broadcast_to = expand

    def expand_as(self, other: Traced) -> Self:
        return self.expand(other._spec.shape)

    def select(self, dim: int, index: int) -> Self:
        return self._view(views.narrow(self._spec.shape, dim, index))

    def narrow(self, dim: int, start: int, length: int) -> Self:
        start += self._spec.shape[dim] if start < 0 else 0
        if not 0 <= start <= start + length <= self._spec.shape[dim]:
            raise InputError(f"narrow({dim}, {start}, {length}) is out of range for the shape {self._spec.shape}.")
        return self._view(views.narrow(self._spec.shape, dim, slice(start, start + length)))

    def unbind(self, dim: int = 0) -> tuple[Self, ...]:
        return tuple(self.select(dim, index) for index in range(self._spec.shape[dim]))

    def split(self, split_size: Any, dim: int = 0) -> tuple[Self, ...]:
        length, sizes = self._spec.shape[dim], split_size
        if not isinstance(split_size, tuple | list):
            sizes = [
                min(split_size, length - start) for start in range(0, length, max(1, operator.index(split_size)))
            ] or [0]
        if sum(sizes) != length:
            raise InputError(f"The parts {list(sizes)} do not add up to the extent {length}.")
        return tuple(
            self.narrow(dim, end - size, size) for size, end in zip(sizes, itertools.accumulate(sizes), strict=True)
        )

    def chunk(self, chunks: int, dim: int = 0) -> tuple[Self, ...]:
        length = self._spec.shape[dim]
        return self.split(-(-length // operator.index(chunks)) if length else [0] * chunks, dim)

    def where(self, condition: Any, other: Any) -> Any:
        return torch.where(condition, self, other)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function.__name__.partition(".")[0].removeprefix("special_"), kwargs or {}
        if name in _VIEWS:
            return getattr(args[0], name)(*args[1:], **kwargs)
        if name == "real":
            return args[0]
        if name == "__get__":
            raise Refusal(f"Tensor.{function.__self__.__name__}", NOT_POINTWISE)
        if name.startswith("__") and isinstance(args[-1], Traced):  # an operator of a real tensor
            return NotImplemented
        if name.endswith("_") and name[:-1] in FUNCTIONS:
            function = getattr(torch.nn.functional, name[:-1], None) or getattr(torch, name[:-1])
        return apply(name, function, *args, **kwargs)


def _sizes(given: tuple[Any, ...]) -> list[int]:
    return [operator.index(n) for n in (given[0] if given and isinstance(given[0], tuple | list) else given)]


def apply(name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    in_place = kwargs.pop("inplace", False) or name.endswith("_")
    if (composed := compose(name.removesuffix("_"), args, kwargs)) is not None:
        return args[0]._become(composed, name) if in_place else composed
    if name.removesuffix("_") not in FUNCTIONS:
        raise Refusal(name, NOT_POINTWISE)
    trace = next(x for x in (*args, *kwargs.values()) if isinstance(x, Traced))._trace
    args = tuple(_sample_device(trace.device, trace.adopt(x)) for x in args)
    kwargs = {key: _sample_device(trace.device, trace.adopt(x)) for key, x in kwargs.items()}
    try:
        meaning = FUNCTIONS[name.removesuffix("_")](*args, **kwargs)
    except TypeError:
        raise Refusal(f"{name} with these arguments", NOT_POINTWISE) from None
    if name in ("type_as", "to") and len(args) > 1 and isinstance(args[1], TracedTensor):  # its shape does not count
        function, args = torch.Tensor.to, (args[0], args[1].dtype)
    result = trace.apply(meaning, function, args, kwargs)
    return args[0]._become(result, name) if in_place else result


def _sample_device(device: int, value: Any) -> Any:
    """The arrays' own device becomes that of the samples. Any other would be a copy."""
    if not isinstance(value, torch.device) and not (isinstance(value, str) and value.startswith(("cuda", "cpu"))):
        return value
    wanted = torch.device(value)
    if (wanted.type == "cpu") != (device == HOST) or wanted.index not in (None, device):
        raise Refusal(f"a copy to {wanted}")
    return sample_device(device)


def sample_device(device: int) -> Any:
    # On the CPU, which leaves the GPU's memory and streams alone. Only autocast's rules differ by device.
    return torch_device(device if torch.is_autocast_enabled("cuda") else HOST)


def _python_operator(name: str, function: Callable[..., Any], *operands: Any) -> Any:
    if name == "truediv" and is_number(operands[0]):  # torch's own __rtruediv__
        return operands[1].reciprocal() * operands[0]
    return apply(name, function, *operands)


add_python_operators(TracedTensor, _python_operator)
