"""`fuse`, and the callable that it gives."""

import functools
import os
import re
import sys
from collections.abc import Callable, Sequence
from types import FunctionType, MethodType
from typing import Any, overload

from kgauge import settings
from kgauge.compat import torch as compat
from kgauge.compat.torch import DYNAMO
from kgauge.errors import InputError, check_choice
from kgauge.fusion.codegen.emit import CodeOptions
from kgauge.fusion.frontends.traced import is_stand_in
from kgauge.fusion.launch.calls import Form, by_handle, call_with, flatten, preload
from kgauge.fusion.launch.foreach import Foreach
from kgauge.fusion.launch.specializer import Specializer
from kgauge.fusion.plan import FuseOptions, Plan
from kgauge.fusion.schedule.base import Knobs
from kgauge.fusion.schedule.planner import SCHEDULES
from kgauge.runtime.device import target_named

_ROUNDINGS = ("once", "eager")

_call_in_graph: Any = None


def _load_custom_op(handle: str) -> bool:
    global _call_in_graph
    from kgauge.fusion.launch.custom_op import call_in_graph

    _call_in_graph = call_in_graph
    by_handle[handle]._with_module_tensors(())
    return True


compat.mark_constant(_load_custom_op)  # Dynamo then runs the function instead of tracing it


def _forget_launchers() -> None:
    # A forked child's first call then takes the slow path, which says why CUDA cannot be used there.
    for fused in by_handle.values():
        fused._forget()


os.register_at_fork(after_in_child=_forget_launchers)


class Fused(Specializer):
    """A function as one kernel, or a few. Call it as you would the function; `out=` takes arrays for the results."""

    def __init__(self, function: Callable[..., Any], options: FuseOptions) -> None:
        functools.update_wrapper(self, function, updated=())
        super().__init__(function, options)
        # Random, so that torch.compile's caches never take another process's function for this one.
        self._handle = os.urandom(12).hex()
        by_handle[self._handle] = self

    def __call__(self, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        form = None
        if kwargs or out is not None:
            args, form = flatten(args, kwargs, out)
        if DYNAMO in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling():
            return self._call_while_compiling(args, form)
        for read, name, value in self._guards:
            try:
                if read(name) is not value:
                    self._check_guards()
                    break
            except (LookupError, AttributeError):
                self._check_guards()
        flat = (*[holder[name] for holder, name in self._module_tensors], *args) if self._module_tensors else args
        if form is None and (shortcut := self._shortcut) and (result := shortcut(flat)) is not None:
            return result
        if (result := self._run(flat, form)) is not NotImplemented:
            return result
        if any(map(is_stand_in, args)):  # inside another fused function
            return call_with(self._function, args, form)
        if any(map(compat.is_stand_in, args)):
            return self._call_while_compiling(args, form)
        return self._first_run(self._with_module_tensors(args), form)

    def _call_while_compiling(self, args: Sequence[Any], form: Form | None) -> Any:
        _load_custom_op(self._handle)
        return _call_in_graph(
            self._handle, *(form or ((), 0)), *[holder[name] for holder, name in self._module_tensors], *args
        )

    def foreach(self, *args: Any, **kwargs: Any) -> list[Any] | None:
        """`[f(*item) for item in zip(...)]` in few launches. Lists and tuples are zipped; any other argument is shared.

        It gives None if the function does.
        """
        return self._each(args, kwargs)

    @functools.cached_property
    def _each(self) -> Foreach:
        return Foreach(self, self._function, self._options)

    def plan(self, *args: Any, out: Any = None, target: str | None = None, **kwargs: Any) -> Plan:
        """How a call with these arguments would run: on their device, or on a `target` like "H100" or "sm_89"."""
        args, form = flatten(args, kwargs, out)
        args = self._with_module_tensors(args)
        binding, _ = self._bind(args, form, 1, None if target is None else target_named(target))
        return (binding if target else self._tuned(binding, args)[0]).plan

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        """A function whose first parameter is named self is a method. Each instance has its own traces."""
        function = self._function
        if instance is None or not isinstance(function, FunctionType) or function.__code__.co_varnames[:1] != ("self",):
            return self
        method = MethodType(function, instance)
        if DYNAMO in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling():
            return method
        if not hasattr(instance, "__dict__"):
            raise InputError(f"A {type(instance).__name__} has no __dict__, where a fused method keeps its traces.")
        kept = vars(instance).setdefault("_kgauge_methods", _Methods())
        if kept.owner is not instance and kept:  # it came along with a shallow copy
            kept = vars(instance)["_kgauge_methods"] = _Methods()
        if self._handle not in kept:
            kept[self._handle], kept.owner = Fused(method, self._options), instance
        return kept[self._handle]

    @functools.cached_property
    def _plain(self) -> Any:
        """pickle finds a function by its name, which a decorator has taken. It finds this copy here instead."""
        f = self._function
        assert isinstance(f, FunctionType)
        copy: Any = functools.update_wrapper(
            FunctionType(f.__code__, f.__globals__, None, f.__defaults__, f.__closure__), f
        )
        del copy.__wrapped__
        vars(copy).update(vars(f))
        copy.__kwdefaults__, copy.__qualname__ = f.__kwdefaults__, f"{f.__qualname__}._plain"
        return copy

    def __reduce__(self) -> tuple[Any, ...]:
        found: Any = sys.modules.get(self.__module__)
        for part in getattr(self._function, "__qualname__", "<none>").split("."):
            found = getattr(found, part, None)
        return Fused, (
            self._plain if found is self and isinstance(self._function, FunctionType) else self._function,
            self._options,
        )

    def __repr__(self) -> str:
        return f"fuse({str(getattr(self._function, '__qualname__', self._function)).removesuffix('._plain')})"


class _Methods(dict[str, Fused]):
    """An instance's fused methods. A copy or a pickle of the instance starts without them."""

    owner: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Methods, ()


@overload
def fuse(fn: Callable[..., Any], **options: Any) -> Fused: ...
@overload
def fuse(fn: None = None, **options: Any) -> Callable[[Callable[..., Any]], Fused]: ...
def fuse(  # type: ignore[misc]
    fn: Callable[..., Any] | None = None,
    *,
    schedule: str = "auto",
    rounding: str = "once",
    pdl: bool | None = None,
    tma_store: bool = False,
    tune: bool = False,
    scopes: bool = False,
) -> Fused | Callable[[Callable[..., Any]], Fused]:
    """Compile a function of torch, CuPy or NumPy arrays, a method or a module into one kernel. Also a decorator.

    `schedule` is "auto", "vector", "tma", "bulk", "transpose" or "strided". `rounding="eager"` rounds 16-bit values
    after every operator. `pdl=False` turns programmatic dependent launch off. `tma_store` has the "tma" schedule
    store by TMA too. `tune` races schedules, tiles and row layouts on each new shape, and stores the winner.
    `scopes` marks the load, the compute and the store for `kg.trace`.
    """
    check_choice("schedule", schedule, ("auto", *SCHEDULES))
    check_choice("rounding", rounding, _ROUNDINGS)

    def decorate(function: Callable[..., Any]) -> Fused:
        if not callable(function):
            raise InputError(f"fuse takes a function, not a {type(function).__name__}.")
        preload()
        name = "_".join(re.findall(r"[A-Za-z0-9]+", str(getattr(function, "__name__", type(function).__name__))))[:64]
        code = CodeOptions(f"kg_{name or 'fused'}", rounding == "eager", scopes)
        dependent = settings.dependent_launch() if pdl is None else pdl
        return Fused(function, FuseOptions(code, schedule, Knobs(tma_store=tma_store), dependent, tune))

    return decorate if fn is None else decorate(fn)
