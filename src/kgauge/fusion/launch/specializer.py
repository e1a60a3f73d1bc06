"""Keeps what a function needs for each signature that it has been called with, and notices when that is stale."""

import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from kgauge.errors import FuseError, InputError
from kgauge.fusion.frontends.captures import Captures, Guard, find_captures
from kgauge.fusion.frontends.recording import CallArguments, Recording, record, record_for_any_numbers
from kgauge.fusion.frontends.symbols import NeedsValue, is_number
from kgauge.fusion.launch.binding import Binding, Runner
from kgauge.fusion.launch.calls import Form, call_with, frontend_of, views_of
from kgauge.fusion.launch.launcher import ScalarMisfit
from kgauge.fusion.plan import FuseOptions
from kgauge.runtime.arrays.view import ArrayView
from kgauge.runtime.bounded import BoundedDict
from kgauge.runtime.device import DeviceInfo
from kgauge.runtime.dtypes import INT64
from kgauge.runtime.registry import platform_on

MAX_SIGNATURES = 1024
_TRIES_FOR_ANY_NUMBER = 3  # a first value such as 1 may take a path through the library that others do not
_RESEEDING = frozenset(("manual_seed", "manual_seed_all", "set_rng_state", "fork_rng"))

tracing = threading.RLock()
"""Held during a trace, when modules have stand-ins for their tensors."""


class Specializer:
    """Its `args` are flat: the tensors of the modules that the function reads, then the call's own, then the outs."""

    def __init__(self, function: Callable[..., Any], options: FuseOptions) -> None:
        self._function, self._options = function, options
        self._runners: BoundedDict[Hashable, Runner] = BoundedDict(MAX_SIGNATURES)
        self._signature: Callable[[Sequence[Any]], tuple[Hashable, list[int]]] = lambda args: (None, [])
        self._shortcut: Callable[[Sequence[Any]], Any] | None = None  # for the signature that came last
        self._captures: Captures | None = None
        self._guards: list[Guard] = []
        self._module_tensors: list[tuple[dict[str, Any], str]] = []
        self._constants_vary = False

    def _make_runner(self, binding: Binding, args: Sequence[Any]) -> Runner:
        return frontend_of(args).runner(binding, args)

    def _traced_as(self, args: Sequence[Any]) -> Sequence[Any]:
        """The values that the trace takes all but shapes, strides and dtypes from."""
        return args

    def _run(self, args: Sequence[Any], form: Form | None) -> Any:
        try:
            key, pointers = self._signature(args)
            run = self._runners.get((key, form) if form else key)
        except (TypeError, RuntimeError):  # an argument that no kernel can take; the slow path says why
            run = None
        if run is None:
            return NotImplemented
        try:
            return run(pointers, args)
        except ScalarMisfit:
            return self._by_value(key, form, 0)(pointers, args)

    def _first_run(self, args: Sequence[Any], form: Form | None) -> Any:
        frontend = frontend_of(args)
        views_of(frontend, args)  # it refuses an array whose signature cannot be taken
        key, pointers = frontend.signature(args)
        self._signature, full_key = frontend.signature, (key, form) if form else key
        run = self._runners.get(full_key)  # there, if another library's call came in between
        if run is None:
            binding, tries = self._bind(args, form, _TRIES_FOR_ANY_NUMBER)
            run, settled, binding = self._prepared(binding, args)
            if tries is not None:
                if settled:
                    self._runners.put((key, form, _numbers(args)), run)
                run = self._by_value(key, form, tries)
            if settled:
                self._runners.put(full_key, run)
                self._shortcut = frontend.shortcut(binding, args) if tries is None and form is None else None
        try:
            return run(pointers, args)
        except ScalarMisfit:
            return self._by_value(key, form, 0)(pointers, args)

    def _by_value(self, key: Hashable, form: Form | None, tries: int) -> Runner:
        """For a function that looks at its numbers. It is traced for each new value, but not compiled again."""

        def run(pointers: list[int], args: Sequence[Any]) -> Any:
            nonlocal tries
            runner = self._runners.get(values := (key, form, _numbers(args)))
            if runner is None:
                binding, left = self._bind(args, form, tries)
                runner, settled, _ = self._prepared(binding, args)
                tries = left or 0
                if settled:
                    self._runners.put(values if left is not None else (key, form) if form else key, runner)
            return runner(pointers, args)

        return run

    def _prepared(self, binding: Binding, args: Sequence[Any]) -> tuple[Runner, bool, Binding]:
        binding, settled = self._tuned(binding, args)
        return self._make_runner(binding, args), settled, binding

    def _bind(
        self, args: Sequence[Any], form: Form | None, tries: int, info: DeviceInfo | None = None
    ) -> tuple[Binding, int | None]:
        """With None if it holds for any numbers; else with how often that is still worth trying."""
        names, out_count = form or ((), 0)
        frontend, count = frontend_of(args), len(args) - out_count
        views, device = views_of(frontend, args)
        outs = [view for view in views[count:] if view]
        if len(outs) < out_count:
            raise InputError("out= takes an array, or a tuple of one array for each result.")
        function, call = (
            functools.partial(self._call_flat, (names, 0)),
            CallArguments(self._traced_as(args[:count]), views[:count]),
        )
        kinds = {type(arg) for arg in args if is_number(arg)} - {bool}
        left: int | None = max(tries - 1, 0) if kinds else None
        with tracing:
            recording = record(function, frontend, device, call, constants_vary=self._constants_vary or bool(kinds))
            try:
                if tries and kinds and kinds <= {int, float}:
                    with self._captured().with_symbolic_math():
                        general = record_for_any_numbers(
                            function, frontend, device, call, recording, constants_vary=self._constants_vary
                        )
                    recording, left = (general, None) if general else (recording, left)
            except NeedsValue:
                left = 0
        seed = [ArrayView(0, (1,), (1,), INT64, device)] * recording.draws
        self._check_draws(recording)
        info = info or platform_on(device).info
        return Binding(recording, frontend, device, info, self._options, [*call.views, *seed], outs), left

    def _check_draws(self, recording: Recording) -> None:
        names = self._captured().names
        if recording.draws and (found := _RESEEDING & (names.attributes | names.globals)):
            raise FuseError(
                f"Cannot fuse a function that draws random numbers and calls {min(found)}. Seed before the call."
            )

    def _call_flat(self, form: Form | None, *args: Any) -> Any:
        count = len(self._module_tensors)
        with self._captured().replaced(args[:count]):
            return call_with(self._function, args[count:], form)

    def _tuned(self, binding: Binding, args: Sequence[Any]) -> tuple[Binding, bool]:
        if not self._options.tune:
            return binding, True
        from kgauge.fusion.launch.variants import fastest

        return fastest(binding, frontend_of(args), args)

    def _captured(self) -> Captures:
        if (captures := self._captures) is None:
            captures = self._captures = find_captures(self._function)
            self._guards, self._module_tensors = captures.guards, captures.tensors
        return captures

    def _with_module_tensors(self, args: Sequence[Any]) -> tuple[Any, ...]:
        with tracing:
            self._check_guards()
            return (*[holder[name] for holder, name in self._captured().tensors], *args)

    def _check_guards(self) -> None:
        with tracing:
            if not all(guard.holds() for guard in self._guards):
                self._forget()
                self._captures, self._guards, self._module_tensors = None, [], []
                self._constants_vary = True  # what has changed once will change again

    def _forget(self) -> None:
        self._runners.clear()
        self._shortcut = None


def _numbers(args: Sequence[Any]) -> str:
    return repr([arg for arg in args if is_number(arg)])
