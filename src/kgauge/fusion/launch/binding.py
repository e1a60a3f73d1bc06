"""A recording bound to one signature of shapes, strides and dtypes: its kernels, and the code of a warm call."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from kgauge.errors import InputError
from kgauge.fusion.frontends.frontend import Frontend
from kgauge.fusion.frontends.recording import Recording, only
from kgauge.fusion.ir import overlap, views
from kgauge.fusion.ir.layout import PACK_BYTES, Layout, Operand
from kgauge.fusion.launch.launcher import Launch, make_launch, make_observed_launch, scalar_packer
from kgauge.fusion.plan import FuseOptions, Plan
from kgauge.runtime import observer
from kgauge.runtime.arrays.view import ArrayView
from kgauge.runtime.device import DeviceInfo
from kgauge.runtime.registry import platform_on

Runner = Callable[[list[int], Sequence[Any]], Any]
"""Takes each argument's address and the arguments themselves. Arrays given as `out=` come last in both."""
LaunchAll = Callable[[list[int], Sequence[Any], list[int]], None]
"""As Runner, and then the address of each result."""


class _Kernel(NamedTuple):
    plan: Plan
    reads: list[tuple[int, ArrayView]]  # an argument, and a view of it whose pointer is an offset from its address
    writes: list[int]  # which results
    pack_scalars: Callable[[Sequence[Any]], bytes] | None


class Binding:
    """Making one only plans. Kernels are compiled and loaded when `run` is first read."""

    def __init__(
        self,
        recording: Recording,
        frontend: Frontend,
        device: int,
        info: DeviceInfo,
        options: FuseOptions,
        arguments: Sequence[ArrayView | None],
        outs: Sequence[ArrayView] = (),
    ) -> None:
        self.recording, self.frontend, self.device, self.info, self.options = recording, frontend, device, info, options
        self.arguments = [view and _geometry(view) for view in arguments]
        self.outs = [_geometry(view) for view in outs]
        if outs:
            _check_outs(recording, outs)
        shapes = dict.fromkeys(result.spec.shape for result in recording.results)
        self._kernels = [self._plan_kernel(shape) for shape in shapes]
        self.plan = self._kernels[0].plan
        self.plan._others = [kernel.plan for kernel in self._kernels[1:]]

    def _plan_kernel(self, shape: views.Shape) -> _Kernel:
        recording = self.recording
        writes = [k for k, result in enumerate(recording.results) if result.spec.shape == shape]
        graph, leaves, scalars = recording.builder.extract([recording.results[k].node for k in writes])
        reads, inputs, outputs = [], [], []
        for argument, view in (recording.leaves[leaf] for leaf in leaves):
            base, spread = self.arguments[argument], view.then(views.broadcast(view.shape, shape))
            assert base is not None
            offset, strides = spread.offset(base.strides) * base.dtype.itemsize, spread.strides(base.strides)
            reads.append((argument, base._replace(pointer=offset, shape=shape, strides=strides)))
            inputs.append(Operand(f"input {argument}", base.dtype, strides, (base.pointer + offset) % PACK_BYTES))
        for k in writes:
            target = self.outs[k] if self.outs else recording.results[k].spec
            outputs.append(
                Operand(f"output {k}", target.dtype, target.strides, self.outs[k].pointer if self.outs else 0)
            )
        plan = Plan(graph, Layout(shape, tuple(inputs), tuple(outputs)), self.info, self.options)
        getters = [recording.scalars[index] for index in scalars]
        return _Kernel(plan, reads, writes, scalar_packer(graph.sources("scalar"), getters) if scalars else None)

    @functools.cached_property
    def run(self) -> Runner:
        allocators = [self.frontend.allocator(result.spec, self.device) for result in self.recording.results]
        launch_all, pointer_of, rebuild = self.launcher(), self.frontend.pointer_of, self.recording.rebuild
        if self.outs:
            return self._run_into_outs(launch_all)

        def run(pointers: list[int], args: Sequence[Any]) -> Any:
            results = [allocate() for allocate in allocators]
            launch_all(pointers, args, [pointer_of(result) for result in results])
            return rebuild(results)

        launch = self.plain_launch()
        if launch is None:
            return run
        (allocate,), current_stream = allocators, self.frontend.stream_getter(self.device)

        def run_plainly(pointers: list[int], args: Sequence[Any]) -> Any:
            if observer.current is not None:
                return run(pointers, args)
            result = allocate()
            launch(current_stream(), *pointers, pointer_of(result))
            return result

        return run_plainly

    def plain_launch(self) -> Launch | None:
        """For the common call, whose host time counts most: each argument read once as it is, and one new result."""
        plan, reads, _, pack_scalars = self._kernels[0]
        in_order = [(argument, view.pointer) for argument, view in reads] == [
            (k, 0) for k in range(len(self.arguments))
        ]
        if self.recording.rebuild is only and in_order and plan.grid and not (pack_scalars or self.outs):
            return make_launch(plan, platform_on(self.device))
        return None

    def launcher(self) -> LaunchAll:
        platform, current_stream = platform_on(self.device), self.frontend.stream_getter(self.device)
        steps = [
            (
                make_launch(plan, platform),
                functools.cache(functools.partial(make_observed_launch, plan, platform)),
                [(argument, view.pointer) for argument, view in reads],
                writes,
                pack_scalars,
            )
            for plan, reads, writes, pack_scalars in self._kernels
            if plan.grid
        ]

        def launch_all(pointers: list[int], args: Sequence[Any], targets: list[int]) -> None:
            stream, queue = current_stream(), []
            for launch, observed, reads, writes, pack_scalars in steps:
                values: list[Any] = [pointers[argument] + offset for argument, offset in reads]
                values += [targets[k] for k in writes]
                if pack_scalars:  # it may raise, so nothing is launched until all are packed
                    values.append(pack_scalars(args))
                queue.append((launch if observer.current is None else observed(), values))
            for launch, values in queue:
                launch(stream, *values)

        return launch_all

    def _run_into_outs(self, launch_all: LaunchAll) -> Runner:
        first, rebuild = len(self.arguments), self.recording.rebuild
        conflicts = functools.lru_cache(maxsize=64)(self._conflicts)

        def run(pointers: list[int], args: Sequence[Any]) -> Any:
            outs, targets = list(args[first:]), pointers[first:]
            if not (conflicting := conflicts(*pointers)):
                launch_all(pointers, args, targets)
                return rebuild(outs)
            temporaries = {k: self._temporary(k) for k in conflicting}
            detoured = [
                self.frontend.library.view(temporaries[k]) if k in temporaries else out
                for k, out in enumerate(self.outs)
            ]
            targets = [detoured[k].pointer if k in temporaries else target for k, target in enumerate(targets)]
            self._detour(tuple(map(_geometry, detoured)))(pointers, args, targets)
            for k, temporary in temporaries.items():
                outs[k][...] = temporary
            return rebuild(outs)

        return run

    def _temporary(self, k: int) -> Any:
        spec = self.recording.results[k].spec
        return self.frontend.library.allocate(spec.shape, spec.strides, spec.dtype, self.device)

    @functools.cached_property
    def _detour(self) -> Callable[[tuple[ArrayView, ...]], LaunchAll]:
        fixed = (
            self.recording,
            self.frontend,
            self.device,
            self.info,
            self.options._replace(schedule="auto"),
            self.arguments,
        )
        return functools.lru_cache(maxsize=4)(lambda outs: Binding(*fixed, outs).launcher())

    def _conflicts(self, *pointers: int) -> list[int]:
        """The outs that would be written before an input has been read, and so must go by way of a temporary."""
        outs = [
            out._replace(pointer=pointer)
            for out, pointer in zip(self.outs, pointers[len(self.arguments) :], strict=True)
        ]
        for (i, a), (j, b) in itertools.combinations(enumerate(outs), 2):
            if overlap.may_overlap(a, b):
                raise InputError(f"out[{i}] and out[{j}] share memory. Give each result its own array.")
        conflicting = set()
        for position, writer in enumerate(self._kernels):
            for reader in self._kernels[position:]:
                for (argument, view), k in itertools.product(reader.reads, writer.writes):
                    read = view._replace(pointer=pointers[argument] + view.pointer)
                    if not (reader is writer and overlap.same_elements(read, outs[k])) and overlap.may_overlap(
                        read, outs[k]
                    ):
                        conflicting.add(k)
        return sorted(conflicting)


def _geometry(view: ArrayView) -> ArrayView:
    """Without the array itself, which a cache must not keep alive. Of its address, only the alignment is left."""
    return view._replace(pointer=view.pointer % PACK_BYTES, owner=None)


def _check_outs(recording: Recording, outs: Sequence[ArrayView]) -> None:
    if len(outs) != len(recording.results):
        raise InputError(f"out= has {len(outs)} arrays, but the function gives {len(recording.results)}.")
    for k, (out, (_, spec)) in enumerate(zip(outs, recording.results, strict=True)):
        if (out.shape, out.dtype) != (spec.shape, spec.dtype):
            raise InputError(
                f"out[{k}] is {out.dtype}{list(out.shape)}, but the result is {spec.dtype}{list(spec.shape)}. "
                "Pass an array that matches, or cast inside the function."
            )
        if out.readonly:
            raise InputError(f"out[{k}] is read-only. Pass an array that can be written.")
        if overlap.may_overlap_itself(out):
            raise InputError(f"Elements of out[{k}] share memory, as in a broadcast view. Pass a dense array.")
