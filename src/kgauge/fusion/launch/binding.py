"""A recording bound to one signature of shapes, strides and dtypes: its kernels, and the code of a warm call."""

import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from kgauge.errors import InputError
from kgauge.fusion.frontends.frontend import Frontend, Spec
from kgauge.fusion.frontends.recording import Recording, only
from kgauge.fusion.frontends.tracing import Constant
from kgauge.fusion.ir import overlap
from kgauge.fusion.ir.layout import PACK_BYTES
from kgauge.fusion.launch.hazards import Meetings, has_hazard, may_lie_over, meetings_finder
from kgauge.fusion.launch.launcher import Launch, make_launch, make_observed_launch
from kgauge.fusion.launch.stages import PlannedKernel, planned
from kgauge.fusion.plan import FuseOptions
from kgauge.fusion.schedule.steps import CallStep, Steps, Target, make_steps
from kgauge.runtime import observer
from kgauge.runtime.arrays.view import ArrayView
from kgauge.runtime.device import DeviceInfo
from kgauge.runtime.registry import platform_on

Runner = Callable[[list[int], Sequence[Any]], Any]
"""Takes each argument's address and the arguments themselves. Arrays given as `out=` come last in both."""


class Binding:
    """Making one only plans. Kernels are compiled and loaded when `run` or `compute` is first read."""

    def __init__(
        self,
        recording: Recording,
        frontend: Frontend,
        device: int,
        info: DeviceInfo,
        options: FuseOptions,
        arguments: Sequence[ArrayView | None],
        outs: Sequence[ArrayView] = (),
        *,
        detoured: bool = False,
    ) -> None:
        """If `detoured`, what goes into an argument or an out is complete in a temporary first."""
        self.recording, self.frontend, self.device, self.info, self.options = recording, frontend, device, info, options
        self.arguments = [view and _geometry(view) for view in arguments]
        self.outs = [_geometry(view) for view in outs]
        self._views = [*self.arguments, *self.outs]
        self.written = [*(position for position, _ in recording.writes), *range(len(arguments), len(self._views))]
        traced = {node.value for node in recording.graph.nodes if node.op == "input"}  # an array passed again is not
        self.distinct = [view if k in traced else None for k, view in enumerate(self.arguments)] + self.outs
        self._check_targets()
        self._steps = self._make_steps(detoured)
        if self.written and not detoured and has_hazard(self._steps.steps, len(self._views)):
            self._steps = self._make_steps(True)
        self.stages = list(planned(self._steps.steps, recording, info, options))
        self.plan, *others = (stage.plan for stage in self.stages if isinstance(stage, PlannedKernel))
        self.plan._others = others

    def varied(self, recording: Recording | None = None, options: FuseOptions | None = None, **more: Any) -> "Binding":
        fixed = self.frontend, self.device, self.info, options or self.options, self.arguments
        return Binding(recording or self.recording, *fixed, **more)

    def _check_targets(self) -> None:
        results = self.recording.results
        if self.outs and len(self.outs) != len(results):
            raise InputError(f"out= has {len(self.outs)} arrays, but the function gives {len(results)}.")
        for position in self.written:
            if (view := self._views[position]) and view.readonly:
                raise InputError(f"{self._name(position)} is read-only. Pass an array that can be written.")
        for k, (out, (_, spec)) in enumerate(zip(self.outs, results, strict=False)):
            if (out.shape, out.dtype) != (spec.shape, spec.dtype):
                raise InputError(
                    f"out[{k}] is {out.dtype}{list(out.shape)}, but the result is {spec.dtype}{list(spec.shape)}. "
                    "Pass an array that matches, or cast inside the function."
                )
            if overlap.may_overlap_itself(out):
                raise InputError(f"Elements of out[{k}] share memory, as in a broadcast view. Pass a dense array.")

    def _name(self, position: int) -> str:
        return f"argument {position}" if position < len(self.arguments) else f"out[{position - len(self.arguments)}]"

    def _make_steps(self, detoured: bool) -> Steps:
        recording, first = self.recording, len(self.arguments)
        places: list[ArrayView | Spec] = [*self.outs] or [result.spec for result in recording.results]
        targets = [
            Target(x.value, first + k, to.strides)
            for k, (x, to) in enumerate(zip(recording.results, places, strict=True))
        ]
        targets += (Target(x.value, k, view.strides) for k, x in recording.writes if (view := self.arguments[k]))
        addresses = [view.pointer if view else 0 for view in self._views]
        return make_steps(recording.graph, targets, addresses, first + len(places), self.info, detoured)

    def check_scalars(self, args: Sequence[Any]) -> None:
        """It raises `ScalarMisfit`, as a call with these arguments would."""
        for part in (part for stage in self.stages if isinstance(stage, PlannedKernel) for part in stage.parts):
            if part.pack_scalars:
                part.pack_scalars(args)

    @functools.cached_property
    def run(self) -> Runner:
        """Gives what the function returned."""
        compute, rebuild, launch = self.compute, self.recording.rebuild, self.plain_launch()
        if launch is None:
            return lambda pointers, args: rebuild(compute(pointers, args), args)
        allocate, pointer_of = (
            self.frontend.allocator(self.recording.results[0].spec, self.device),
            self.frontend.pointer_of,
        )
        current_stream = self.frontend.stream_getter(self.device)

        def run_plainly(pointers: list[int], args: Sequence[Any]) -> Any:
            if observer.current is not None:
                return compute(pointers, args)[0]
            result = allocate()
            launch(current_stream(), *pointers, pointer_of(result))
            return result

        return run_plainly

    def plain_launch(self) -> Launch | None:
        """For the common call, whose host time counts most: each argument read once as it is, and one new result."""
        match self.stages:
            case [PlannedKernel(plan, [(places, pack)])] if self.recording.rebuild is only and not self.written:
                fixed = not pack or all(isinstance(get, Constant) for get in self.recording.scalars)
                if plan.grid and fixed and places == tuple((k, 0) for k in range(len(self.arguments) + 1)):
                    return make_launch(plan, platform_on(self.device), pack(()) if pack else b"")
        return None

    @functools.cached_property
    def compute(self) -> Runner:
        """Gives the results as a list."""
        if not self.written:
            return self._run_stages
        find, run_stages, choose = (
            meetings_finder(self.distinct, self.written),
            self._run_stages,
            functools.lru_cache(maxsize=64)(self._for_meetings),
        )
        return lambda pointers, args: (choose(met) if (met := find(pointers)) else run_stages)(pointers, args)

    def check_apart(self, meetings: Meetings) -> None:
        """The trace took the arguments for separate memory. Only an out may lie over what is merely read."""
        for k, other, apart in meetings:
            mine, theirs = self._views[k], self._views[other]
            assert mine and theirs
            shared = overlap.may_overlap(mine._replace(pointer=0), theirs._replace(pointer=apart))
            if shared and (k < len(self.arguments) or other in self.written):
                cure = (
                    "Give each result its own array"
                    if other >= len(self.arguments)
                    else "The function writes one, so pass a copy"
                )
                raise InputError(f"{self._name(min(k, other))} and {self._name(max(k, other))} share memory. {cure}.")

    def _for_meetings(self, meetings: Meetings) -> Runner:
        self.check_apart(meetings)
        return (
            self._detour._run_stages if has_hazard(self._steps.steps, len(self._views), meetings) else self._run_stages
        )

    @functools.cached_property
    def _detour(self) -> "Binding":
        return self.varied(options=self.options._replace(schedule="auto"), outs=self.outs, detoured=True)

    def reusing(self, spare: Collection[int], restride: Callable[..., Any]) -> Runner:
        """Like `compute`, but results take over the memory of the `spare` arguments where they can.

        Those are dense, and share memory with nothing else. `restride` takes one, a shape, strides and an offset.
        """
        # An idle thread repeats another's loads. What it finds must not be an index, which it would check.
        left = {k: view for k in sorted(spare) if (view := self.arguments[k]) and view.dtype.kind == "f"}
        taken: dict[int, Callable[[Sequence[Any]], Any]] = {}
        for slot, (_, spec) in enumerate(() if self.written else self.recording.results, len(self._views)):
            for k, view in left.items():
                alike = (view.dtype, view.size, view.pointer) == (spec.dtype, math.prod(spec.shape), 0)
                if alike and may_lie_over(self._steps.steps, slot, k):
                    taken[slot] = functools.partial(lambda k, x, args: restride(args[k], *x[1:3], 0), k, spec)
                    del left[k]
                    break
        return self._runner(taken) if taken else self.compute

    @functools.cached_property
    def _run_stages(self) -> Runner:
        return self._runner({})

    def _runner(self, taken: Mapping[int, Callable[[Sequence[Any]], Any]]) -> Runner:
        """`taken` finds some slots' arrays among the arguments."""
        frontend, first = self.frontend, len(self.arguments)
        specs = [] if self.outs else [result.spec for result in self.recording.results]
        specs += (Spec(dtype, (count,), (1,)) for dtype, count in self._steps.temporaries.values())
        by_calls = {made.slot for stage in self.stages if isinstance(stage, CallStep) for _, made in stage.results}
        allocators = [
            None if slot in by_calls or slot in taken else frontend.allocator(spec, self.device)
            for slot, spec in enumerate(specs, len(self._views))
        ]
        stages = [
            self._call_runner(stage, specs) if isinstance(stage, CallStep) else self._kernel_runner(stage)
            for stage in self.stages
            if isinstance(stage, CallStep) or stage.plan.grid
        ]
        current_stream, pointer_of, end = (
            frontend.stream_getter(self.device),
            frontend.pointer_of,
            first + len(self.recording.results),
        )
        check = self.check_scalars if len(stages) > 1 and self.written else None  # so that a call is never half done
        takers = [(slot - len(self._views), take) for slot, take in taken.items()]

        def run(pointers: list[int], args: Sequence[Any]) -> list[Any]:
            if check:
                check(args)
            made = [allocate and allocate() for allocate in allocators]
            for k, take in takers:
                made[k] = take(args)
            arrays, table = [*args, *made], [*pointers, *[0 if x is None else pointer_of(x) for x in made], 0]
            stream = current_stream()
            for stage in stages:
                stage(stream, table, arrays)
            return arrays[first:end]

        return run

    def _kernel_runner(self, kernel: PlannedKernel) -> Callable[[int, list[int], list[Any]], None]:
        plan, platform = kernel.plan, platform_on(self.device)
        launch, observed = (
            make_launch(plan, platform),
            functools.cache(functools.partial(make_observed_launch, plan, platform)),
        )
        parts = [(*part, plan._part_tails[k : k + 1]) for k, part in enumerate(kernel.parts)]

        def run(stream: int, table: list[int], arrays: list[Any]) -> None:
            values: list[Any] = []
            for places, pack_scalars, tail in parts:
                values += [table[slot] + offset for slot, offset in places]
                if pack_scalars:
                    values.append(pack_scalars(arrays))
                values += tail
            (launch if observer.current is None else observed())(stream, *values)

        return run

    def _call_runner(self, step: CallStep, specs: Sequence[Spec]) -> Callable[[int, list[int], list[Any]], None]:
        frontend = self.frontend

        def run(stream: int, table: list[int], arrays: list[Any]) -> None:
            found = step.call.run([frontend.strided(arrays[slot], view) for slot, view in step.reads], arrays)
            for k, (slot, wanted) in step.results:
                array, view = found[k], frontend.library.view(found[k])
                if not overlap.same_elements(view._replace(pointer=view.pointer % PACK_BYTES), wanted):
                    array = frontend.library.allocate(wanted.shape, wanted.strides, wanted.dtype, self.device)
                    array[...] = found[k]
                dtype, shape, strides = specs[slot - len(self._views)]
                arrays[slot] = frontend.strided(array, ArrayView(0, shape, strides, dtype, self.device))
                table[slot] = frontend.pointer_of(array)

        return run


def _geometry(view: ArrayView) -> ArrayView:
    """Without the array itself, which a cache must not keep alive. Of its address, only the alignment is left."""
    return view._replace(pointer=view.pointer % PACK_BYTES, owner=None)
