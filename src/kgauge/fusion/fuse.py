"""`fuse`, and the callable that it gives."""

import functools
import os
import re
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any, overload

from kgauge import settings
from kgauge.compat import torch as compat
from kgauge.compat.torch import DYNAMO
from kgauge.errors import FuseError, InputError, check_choice
from kgauge.fusion.codegen.emit import CodeOptions
from kgauge.fusion.frontends.captures import Guard, find_guards
from kgauge.fusion.frontends.recording import CallArguments, record
from kgauge.fusion.frontends.symbols import NeedsValue, is_number
from kgauge.fusion.frontends.traced import Traced
from kgauge.fusion.launch.binding import Binding, Runner
from kgauge.fusion.launch.calls import Form, by_handle, call_with, flatten, frontend_of, is_array, preload
from kgauge.fusion.launch.launcher import ScalarMisfit
from kgauge.fusion.plan import FuseOptions, Plan
from kgauge.fusion.schedule.base import Knobs
from kgauge.fusion.schedule.planner import SCHEDULES
from kgauge.runtime.arrays.view import common_device
from kgauge.runtime.bounded import BoundedDict
from kgauge.runtime.device import DeviceInfo, target_named
from kgauge.runtime.registry import platform_on

MAX_SIGNATURES = 1024
_ROUNDINGS = ("once", "eager")

_call_in_graph: Any = None


def _load_custom_op() -> bool:
    global _call_in_graph
    from kgauge.fusion.launch.custom_op import call_in_graph

    _call_in_graph = call_in_graph
    return True


compat.mark_constant(_load_custom_op)  # Dynamo then runs the function instead of tracing it


def _forget_launchers() -> None:
    # A forked child's first call then takes the slow path, which says why CUDA cannot be used there.
    for fused in by_handle.values():
        fused._forget()


os.register_at_fork(after_in_child=_forget_launchers)


class Fused:
    """A pointwise function as one kernel. Call it as you would the function; `out=` takes arrays for the results."""

    def __init__(self, function: Callable[..., Any], options: FuseOptions) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._options = function, options
        self._runners: BoundedDict[Hashable, Runner] = BoundedDict(MAX_SIGNATURES)
        self._signature: Callable[[Sequence[Any]], tuple[Hashable, list[int]]] = lambda args: (None, [])
        self._shortcut: Callable[[Sequence[Any]], Any] | None = None  # for the signature that came last
        self._guards: list[Guard] = []
        self._constants_vary = False
        self._generation = 0  # counts changes to what the function reads from outside
        # Random, so that torch.compile's caches never take another process's function for this one.
        self._handle = os.urandom(12).hex()
        by_handle[self._handle] = self

    def __call__(self, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        form = None
        if kwargs or out is not None:
            args, form = flatten(args, kwargs, out)
        if DYNAMO in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling() and _load_custom_op():
            return _call_in_graph(self._handle, *(form or ((), 0)), *args)
        for read, name, value in self._guards:
            try:
                if read(name) is not value:
                    self._check_guards()
            except (LookupError, AttributeError):
                self._check_guards()
        if form is None and (shortcut := self._shortcut) and (result := shortcut(args)) is not None:
            return result
        try:
            key, pointers = self._signature(args)
            run = self._runners.get((key, form) if form else key)
        except (TypeError, RuntimeError):  # an argument that no kernel can take; the slow path says why
            run = None
        if run is None:
            if any(isinstance(arg, Traced) for arg in args):  # inside another fused function
                return call_with(self._function, args, form)
            if any(map(compat.is_stand_in, args)) and _load_custom_op():
                return _call_in_graph(self._handle, *(form or ((), 0)), *args)
            run, key, pointers = self._first_runner(args, form)
        try:
            return run(pointers, args)
        except ScalarMisfit:
            return self._run_by_value(key, form)(pointers, args)

    def plan(self, *args: Any, out: Any = None, target: str | None = None, **kwargs: Any) -> Plan:
        """How a call with these arguments would run: on their device, or on a `target` such as "H100"."""
        args, form = flatten(args, kwargs, out)
        info = None if target is None else target_named(target)
        find_guards(self._function)
        binding = self._bind_symbolically(args, form, info) or self._bind(args, form, info, symbolic=False)
        return (binding if target else self._tuned(binding, args)[0]).plan

    def _first_runner(self, args: Sequence[Any], form: Form | None) -> tuple[Runner, Hashable, list[int]]:
        frontend = frontend_of(args)
        self._check_guards()
        self._guards = find_guards(self._function)
        for array in filter(is_array, args):
            frontend.library.view(array)  # it refuses an array whose signature cannot be taken
        key, pointers = frontend.signature(args)
        self._signature = frontend.signature
        run = self._runners.get((key, form) if form else key)  # there, if another library's call came in between
        if run is None:
            binding = self._bind_symbolically(args, form)
            binding, settled = self._tuned(binding, args) if binding else (None, True)
            run = frontend.runner(binding, args) if binding else self._run_by_value(key, form)
            if settled:
                self._runners.put((key, form) if form else key, run)
                self._shortcut = frontend.shortcut(binding, args) if binding and form is None else None
        return run, key, pointers

    def _run_by_value(self, key: Hashable, form: Form | None) -> Runner:
        """For a function that looks at its scalars. It is traced for each new value, but not compiled again."""

        def run(pointers: list[int], args: Sequence[Any]) -> Any:
            values = key, form, repr([arg for arg in args if is_number(arg)])
            runner = self._runners.get(values)
            if runner is None:
                binding, settled = self._tuned(self._bind(args, form, symbolic=False), args)
                runner = frontend_of(args).runner(binding, args)
                if settled:
                    self._runners.put(values, runner)
            return runner(pointers, args)

        return run

    def _bind_symbolically(
        self, args: Sequence[Any], form: Form | None, info: DeviceInfo | None = None
    ) -> Binding | None:
        has_scalars = any(type(arg) in (int, float) for arg in args)
        if any(is_number(arg) and type(arg) not in (int, float, bool) for arg in args):
            return None
        try:
            return self._bind(args, form, info, symbolic=True)
        except NeedsValue:
            return None
        except FuseError:
            if has_scalars:  # the stand-in for a number may be to blame
                return None
            raise

    def _bind(
        self, args: Sequence[Any], form: Form | None, info: DeviceInfo | None = None, *, symbolic: bool
    ) -> Binding:
        names, out_count = form or ((), 0)
        frontend = frontend_of(args)
        views = [frontend.library.view(arg) if is_array(arg) else None for arg in args]
        device = common_device([view for view in views if view])
        count = len(args) - out_count
        outs = [view for view in views[count:] if view]
        if len(outs) < out_count:
            raise InputError("out= takes an array, or a tuple of one array for each result.")
        call = CallArguments(args[:count], names, views[:count])
        vary = self._constants_vary or not symbolic
        recording = record(self._function, frontend, device, call, symbolic=symbolic, constants_vary=vary)
        return Binding(recording, frontend, device, info or platform_on(device).info, self._options, call.views, outs)

    def _tuned(self, binding: Binding, args: Sequence[Any]) -> tuple[Binding, bool]:
        if not self._options.tune:
            return binding, True
        from kgauge.fusion.launch.variants import fastest

        return fastest(binding, args)

    def _check_guards(self) -> None:
        if not all(guard.holds() for guard in self._guards):
            self._forget()
            self._guards = []
            self._generation += 1
            self._constants_vary = True  # what has changed once will change again

    def _forget(self) -> None:
        self._runners.clear()
        self._shortcut = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Fused, (self._function, self._options)

    def __repr__(self) -> str:
        return f"fuse({getattr(self._function, '__qualname__', self._function)})"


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
    """Compile a pointwise function of torch, CuPy or NumPy arrays into one kernel. Also a decorator.

    `schedule` is "auto", "vector", "tma", "bulk", "transpose" or "strided". `rounding="eager"` rounds 16-bit values
    after every operator. `pdl=False` turns programmatic dependent launch off. `tma_store` has the "tma" schedule
    store by TMA too. `tune` races schedules and tiles on each new shape, and stores the winner.
    `scopes` marks the load, the compute and the store for `kg.trace`.
    """
    check_choice("schedule", schedule, ("auto", *SCHEDULES))
    check_choice("rounding", rounding, _ROUNDINGS)

    def decorate(function: Callable[..., Any]) -> Fused:
        if not callable(function):
            raise InputError(f"fuse takes a function, not a {type(function).__name__}.")
        preload()
        name = "_".join(re.findall(r"[A-Za-z0-9]+", str(getattr(function, "__name__", ""))))[:64]
        code = CodeOptions(f"kg_{name or 'fused'}", rounding == "eager", scopes)
        dependent = settings.dependent_launch() if pdl is None else pdl
        return Fused(function, FuseOptions(code, schedule, Knobs(tma_store=tma_store), dependent, tune))

    return decorate if fn is None else decorate(fn)
