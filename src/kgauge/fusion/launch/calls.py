"""The arguments of a fused call: flattened into one sequence, and checked."""

import enum
import importlib
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from kgauge.errors import FuseError, InputError
from kgauge.fusion.frontends.frontend import Frontend
from kgauge.fusion.frontends.symbols import is_number
from kgauge.fusion.launch.binding import Binding, Runner
from kgauge.runtime.arrays.libraries import NATIVE, library_of
from kgauge.runtime.arrays.view import ArrayView, common_device
from kgauge.runtime.device import HOST

Form = tuple[tuple[str, ...], int]
"""How flat arguments end: the names of those given by keyword, and then the number of outs."""


class CallingFrontend(Frontend):
    """What a library adds to the call of a binding."""

    def runner(self, binding: Binding, args: Sequence[Any]) -> Runner:
        """`binding.run`, with whatever the library adds to a call, such as autograd."""
        return binding.run

    def seed(self, device: int, *, fresh: bool = True) -> Any:
        """An array of one int64. A fresh one is drawn from the library's generator."""
        raise NotImplementedError

    def likeness(self, arrays: Sequence[Any]) -> Callable[..., bool] | None:
        """A quick check that other arrays have all that `signature` reads of these, but for their addresses."""
        return None

    def mark_written(self, arrays: Sequence[Any]) -> None:
        """Tell the library, before a kernel changes them."""

    def shortcut(self, binding: Binding, args: Sequence[Any]) -> Callable[[Sequence[Any]], Any] | None:
        """A quicker way to make the same call again. Given arguments that differ in any way, it returns None."""
        return None


by_handle: "weakref.WeakValueDictionary[str, Any]" = weakref.WeakValueDictionary()
"""Every `Fused`, by the name that a compiled graph knows it by."""


def flatten(args: tuple[Any, ...], kwargs: dict[str, Any], out: Any) -> tuple[tuple[Any, ...], Form]:
    outs = () if out is None else out if isinstance(out, tuple | list) else (out,)
    return (*args, *kwargs.values(), *outs), (tuple(kwargs), len(outs))


def call_with(function: Callable[..., Any], args: Sequence[Any], form: Form | None) -> Any:
    names, out_count = form or ((), 0)
    if out_count:
        raise FuseError("A fused function cannot take out= inside another one. Use its result instead.")
    split = len(args) - len(names)
    return function(*args[:split], **dict(zip(names, args[split:], strict=True)))


def is_array(value: Any) -> bool:
    return library_of(value) is not None and not is_number(value)


def views_of(frontend: Frontend, args: Sequence[Any]) -> tuple[list[ArrayView | None], int]:
    """And their device. Beside GPU tensors, a 0-d CPU tensor is a number."""
    views = [frontend.library.view(arg) if is_array(arg) else None for arg in args]
    if frontend.library.name == "torch" and any(view and view.device != HOST for view in views):
        views = [None if view and view.device == HOST and not view.shape else view for view in views]
    for k, view in enumerate(views):
        if view and view.device != HOST and view.size and view.pointer % view.dtype.itemsize:
            raise InputError(
                f"Argument {k} starts at {view.pointer:#x}, but a GPU reads its elements only at multiples of "
                f"{view.dtype.itemsize} bytes. Copy its bytes to an array of its own."
            )
    return views, common_device([view for view in views if view])


def _is_constant(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_constant, value))
    return (
        is_number(value) or isinstance(value, str | enum.Enum | type | None) or "dtype" in type(value).__name__.lower()
    )


def preload() -> None:
    """Import now what a first call on the GPU would import, so that a program's first request does not wait for it.

    It opens no GPU context.
    """
    for name in {"torch", "cupy"} & sys.modules.keys():
        if sys.modules[name] is not None:
            _frontend_named(name)
            importlib.import_module("cuda.bindings.driver")
            importlib.import_module("kgauge.runtime.cuda.platform")


def _frontend_named(name: str) -> CallingFrontend:
    frontend: CallingFrontend = importlib.import_module(f"kgauge.fusion.launch.{name}").FRONTEND
    return frontend


def frontend_of(args: Sequence[Any]) -> CallingFrontend:
    names = sorted({library.name for arg in args if is_array(arg) and (library := library_of(arg))})
    if not names:
        raise InputError("A fused function needs a torch, CuPy or NumPy array among its arguments.")
    if len(names) > 1:
        raise InputError(f"The arrays come from different libraries: {' and '.join(names)}. Convert them to one.")
    if names[0] not in NATIVE:
        raise InputError(
            "fuse takes torch, CuPy and NumPy arrays. Convert others with from_dlpack, which makes no copy."
        )
    frontend = _frontend_named(names[0])
    for position, arg in enumerate(args):
        if is_array(arg):
            frontend.check_argument(arg)
        elif not _is_constant(arg):
            raise InputError(
                f"Argument {position} is a {type(arg).__name__}. A fused function takes arrays, real numbers, "
                "and constants such as None, strings and dtypes, each as an argument of its own."
            )
    return frontend
