"""The seam between `fuse` and one array library: how it spells operations."""

import abc
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from kgauge.fusion.frontends.symbols import is_number
from kgauge.fusion.ir.graph import CastRule
from kgauge.fusion.ir.views import axis_order
from kgauge.runtime.arrays.libraries import ArrayLibrary
from kgauge.runtime.arrays.view import ArrayView, dense_strides
from kgauge.runtime.dtypes import DType


class Refusal(BaseException):
    """Raised while tracing, for what cannot be fused. The user's line is added where it is caught.

    It is no Exception, so that the function's own handlers cannot swallow it and go down another path.
    """

    def __init__(self, what: str, cure: str = "Do it outside the fused function.") -> None:
        super().__init__(what)
        self.cure = cure


class Spec(NamedTuple):
    """An array without its data."""

    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def dense(self) -> "Spec":
        """An array of its own, without gaps, whose axes keep this one's order. A broadcast view gives C order."""
        broadcast = any(stride == 0 and n > 1 for n, stride in zip(self.shape, self.strides, strict=True))
        order = range(len(self.shape)) if broadcast else axis_order(self.shape, self.strides)
        return self._replace(strides=dense_strides(self.shape, order))


class Frontend(abc.ABC):
    library: ArrayLibrary
    tracer: Callable[..., Any]  # its subclass of Tracer

    @abc.abstractmethod
    def sample(self, spec: Spec, device: int) -> Any:
        """A tiny array of ones, on which the library's own functions show their result's dtype and layout."""

    def run_on_samples(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], device: int
    ) -> Any:
        return function(*args, **kwargs)

    def describe(self, result: Any) -> Spec:
        """What a function gave for samples."""
        view = self.library.view(result)
        return Spec(view.dtype, view.shape, view.strides)

    def mode(self) -> Hashable:
        """Any global state that changes what the library's functions give."""
        return None

    @abc.abstractmethod
    def promote(self, *operands: Any) -> Any:
        """A sample of the dtype in which the library compares these samples and numbers."""

    @abc.abstractmethod
    def cast_rule(self, dtype: DType) -> CastRule: ...

    @abc.abstractmethod
    def compares_exactly(self) -> bool:
        """Whether `uint8_array < 300` is true everywhere, rather than wrapping 300 first."""

    @abc.abstractmethod
    def signature(self, args: Sequence[Any]) -> tuple[Hashable, list[int]]:
        """A key for all that a plan depends on, and each argument's address (0 for one that is no array).

        It runs on every call. An argument that is not this library's array goes through `plain_key`.
        """

    @abc.abstractmethod
    def check_argument(self, array: Any) -> None:
        """Refuse an array, such as a subclass, whose meaning a kernel would lose."""

    @abc.abstractmethod
    def pointer_of(self, array: Any) -> int: ...

    def strided(self, array: Any, view: ArrayView) -> Any:
        """A view of `array`, whose pointer is an offset in bytes. For a library that is called between kernels."""
        raise NotImplementedError

    def allocator(self, spec: Spec, device: int) -> Callable[[], Any]:
        return lambda: self.library.allocate(spec.shape, spec.strides, spec.dtype, device)

    def stream_getter(self, device: int) -> Callable[[], int]:
        return lambda: self.library.current_stream(device) or 0


def plain_key(value: Any) -> Any:
    """Numbers are parameters, so only their type counts. Anything else is compiled in."""
    kind = type(value)
    if kind is not bool and is_number(value):
        return kind
    # The repr tells (1,) from (1.0,), which are equal.
    return (kind, repr(value)) if kind is tuple else (kind, value)


def repeats(args: Sequence[Any], pointers: Sequence[int]) -> list[tuple[int, int]]:
    """Each array that is passed again, and where it came first. The function can tell, and may write it."""
    first: dict[int, int] = {}
    return [(k, at) for k, x in enumerate(args) if pointers[k] and (at := first.setdefault(id(x), k)) != k]
