"""`Fused.foreach`: one function over lists of arrays, with many items in each launch."""

import itertools
import math
import struct
from collections.abc import Callable, Container, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from kgauge.errors import InputError
from kgauge.fusion.codegen.emit import MAX_PARAMETER_BYTES, emit_program, parameter_bytes, parameter_layout
from kgauge.fusion.frontends.frontend import Spec
from kgauge.fusion.frontends.traced import is_stand_in
from kgauge.fusion.ir.layout import PACK_BYTES, Access
from kgauge.fusion.ir.tensors import span
from kgauge.fusion.launch.binding import Binding, Runner
from kgauge.fusion.launch.calls import CallingFrontend, Form, call_with, frontend_of, is_array
from kgauge.fusion.launch.launcher import load
from kgauge.fusion.launch.specializer import Specializer
from kgauge.fusion.launch.stages import PlannedKernel
from kgauge.fusion.plan import FuseOptions
from kgauge.fusion.schedule.base import Knobs
from kgauge.fusion.schedule.steps import NO_SLOT
from kgauge.runtime import observer
from kgauge.runtime.arrays.view import ArrayView, contiguous_strides
from kgauge.runtime.bounded import BoundedDict
from kgauge.runtime.dtypes import DType
from kgauge.runtime.registry import platform_on

_KNOBS = Knobs(threads=256, tile=2)
_MAX_ITEMS = 255  # what the kernel's search reaches
_MAX_OPERANDS, _RANDOM_BYTES = 64, 4

Item = Callable[[int], list[Any]]
"""Gives the arguments of one item."""


class AlikeItems(NamedTuple):
    """Items whose arrays are dense and alike but for their shapes."""

    items: list[int]  # the largest first, which is the one that is traced
    counts: Any
    specs: list[Spec]  # each item's layout
    allocators: dict[Hashable, list[Callable[[], Any]]]  # by the dtype of a result

    def allocate(self, frontend: CallingFrontend, chosen: Any, dtype: DType, device: int) -> list[Any]:
        if dtype not in self.allocators:
            self.allocators[dtype] = [frontend.allocator(spec._replace(dtype=dtype), device) for spec in self.specs]
        return [self.allocators[dtype][k]() for k in chosen]


class Lists(NamedTuple):
    """What is known about lists of arrays that have been seen before."""

    batches: list[AlikeItems]
    alone: list[int]
    low: Any  # for each array, where its bytes start and end, from its address
    high: Any


class Template:
    """A binding's one kernel, made to run on many items."""

    def __init__(self, binding: Binding, kernel: PlannedKernel) -> None:
        self.binding, (self.part,) = binding, kernel.parts
        plan, self._platform = kernel.plan, platform_on(binding.device)
        graph, shape = plan._parts[0]
        self._head, self._tail = parameter_layout(graph, shape)
        self._item_words = len(self.part.places) + 1
        room = MAX_PARAMETER_BYTES - parameter_bytes(graph, shape)
        self._capacity = min(room // (8 * self._item_words + 4), _MAX_ITEMS) & -2
        self._program = emit_program([(graph, shape)], binding.options.code, plan.pdl, self._capacity)
        self._function, self._config = load(self._platform, self._program), plan._config
        self._per_block = shape.block[0] * shape.vector_width * shape.tiling["unroll"]

    def serves(self, traced: Spec, listed: Container[int]) -> bool:
        """Whether all that it writes belongs to one item, and has that item's shape."""
        recording = self.binding.recording
        results = (*recording.results, *(result for _, result in recording.writes))
        return all(k in listed for k in self.binding.written) and all(x.spec[1:] == traced[1:] for x in results)

    def launch(self, slots: Sequence[Any], counts: Any, scalars: Sequence[bytes], stream: int) -> None:
        """For each slot, `slots` has one address or one for each item."""
        rounded = -(-counts // PACK_BYTES) * PACK_BYTES  # each item has a stretch of the random streams to itself
        table = np.empty((len(counts), len(self.part.places)), np.int64)
        for k, (slot, offset) in enumerate(self.part.places):
            table[:, k] = offset + ((np.cumsum(rounded) - rounded) * _RANDOM_BYTES if slot == NO_SLOT else slots[slot])
        shared = struct.pack("<" + self._head, *[0] * len(self.part.places), *scalars) + self._tail
        rows, blocks = np.column_stack([table, counts]), -(-counts // self._per_block)
        for start in range(0, len(counts), self._capacity):
            items, ends = rows[start : start + self._capacity], np.cumsum(blocks[start : start + self._capacity])
            firsts = np.full(self._capacity, 2**32 - 1, np.uint32)
            firsts[0], firsts[1 : len(ends)] = 0, ends[:-1]
            data = shared + items.tobytes().ljust(8 * self._item_words * self._capacity, b"\0") + firsts.tobytes()
            config = self._config._replace(grid=(int(ends[-1]), 1, 1))
            observer.dispatch(observer.Launch(self._platform, self._program, self._function, config, [data], stream))


class _Prepared(NamedTuple):
    template: Template
    scalars: list[bytes]
    pointers: list[int]  # of the item that was traced


class Foreach(Specializer):
    """It traces one item of each batch. Items that do not fit a batch are called one by one."""

    def __init__(self, single: Callable[..., Any], function: Callable[..., Any], options: FuseOptions) -> None:
        code = options.code._replace(scopes=False)
        super().__init__(function, options._replace(code=code, schedule="auto", knobs=_KNOBS, tune=False))
        self._single = single
        self._known: BoundedDict[Hashable, Lists] = BoundedDict(16)
        self._last: tuple[Callable[..., bool], Hashable, Lists] | None = None

    def __call__(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any] | None:
        values, form = (*args, *kwargs.values()), (tuple(kwargs), 0)
        lists = {k: value for k, value in enumerate(values) if isinstance(value, list | tuple)}
        if len(lengths := {len(value) for value in lists.values()}) != 1:
            found = f"these have {' and '.join(map(str, sorted(lengths)))} items" if lengths else "there is none"
            raise InputError(f"foreach takes lists of one length, but {found}.")

        def item(index: int) -> list[Any]:
            return [value[index] if k in lists else value for k, value in enumerate(values)]

        (count,), arrays = lengths, list(itertools.chain(*lists.values()))
        results: list[Any] = [None] * count
        alone: Sequence[int] = range(count)
        if count > 1 and (known := self._lists(arrays, count, tuple(lists))):
            alone = self._run_batches(known, arrays, list(lists), item, form, results)
        for index in alone:
            results[index] = call_with(self._single, item(index), form)
        return results if not results or any(result is not None for result in results) else None

    def _lists(self, arrays: Sequence[Any], count: int, positions: Hashable) -> Lists | None:
        if (last := self._last) and last[1] == (count, positions) and last[0](*arrays):
            return last[2]
        if not all(is_array(x) and not is_stand_in(x) for x in arrays):
            return None
        frontend = frontend_of(arrays)
        key = count, tuple(frontend.signature([x])[0] for x in arrays)
        known = self._known.get(key) or self._known.put(key, _sorted_out(frontend, arrays, count))
        alike = frontend.likeness(arrays)
        self._last = (alike, (count, positions), known) if alike else None
        return known

    def _run_batches(
        self, known: Lists, arrays: Sequence[Any], positions: list[int], item: Item, form: Form, results: list[Any]
    ) -> Sequence[int]:
        """It gives the items that are left."""
        frontend, count = frontend_of(item(0)), len(results)
        pointers = np.array(list(map(frontend.pointer_of, arrays)), np.int64).reshape(len(positions), count)
        captured = self._with_module_tensors(())
        columns = {len(captured) + position: column for column, position in enumerate(positions)}
        shared = [
            frontend.library.view(x) for k, x in enumerate((*captured, *item(0))) if k not in columns and is_array(x)
        ]
        if any(view.shape for view in shared):
            return range(count)
        jobs: list[tuple[AlikeItems, Any, _Prepared]] = []
        alone = list(known.alone)
        for batch in known.batches:
            misaligned: Any = (pointers[:, batch.items] % PACK_BYTES).any(0)
            chosen, found = np.flatnonzero(~misaligned), None
            if len(chosen):
                args = (*captured, *item(batch.items[chosen[0]]))
                found = self._run(args, form)
                found = self._first_run(args, form) if found is NotImplemented else found
            if found and found.template.serves(batch.specs[chosen[0]], columns):
                jobs.append((batch, chosen, found))
                alone += (batch.items[k] for k in np.flatnonzero(misaligned))
            else:
                alone += batch.items
        written = sorted({columns[k] for *_, found in jobs for k in found.template.binding.written})
        if jobs and written and _may_meet(pointers + known.low, pointers + known.high, written, shared):
            return range(count)  # then their order may count
        for batch, chosen, (template, scalars, own) in jobs:
            items, binding = [batch.items[k] for k in chosen], template.binding
            made = [batch.allocate(frontend, chosen, x.spec.dtype, binding.device) for x in binding.recording.results]
            seeds = [frontend.seed(binding.device)] if binding.recording.draws else []
            table = [pointers[columns[k], items] if k in columns else pointer for k, pointer in enumerate(own)]
            table += [*map(frontend.pointer_of, seeds), *(np.array(list(map(frontend.pointer_of, xs))) for xs in made)]
            frontend.mark_written([arrays[columns[k] * count + index] for k in binding.written for index in items])
            template.launch(table, batch.counts[chosen], scalars, frontend.stream_getter(binding.device)())
            rebuild = binding.recording.rebuild
            if rebuild([x[0] for x in made], (*captured, *item(items[0]))) is not None:
                for at, index in enumerate(items):
                    results[index] = rebuild([x[at] for x in made], (*captured, *item(index)))
        return sorted(alone)

    def _make_runner(self, binding: Binding, args: Sequence[Any]) -> Runner:
        """The runner launches nothing. It gives None if items cannot share the kernel."""
        match binding.stages:
            case [PlannedKernel(plan, [part]) as kernel] if not (
                binding.recording.uses_shapes or binding.recording.gradients
            ):
                layout, pack = plan._shape.layout, part.pack_scalars
                accesses = {layout.access(k) for k in range(len(layout.operands))}
                if plan.grid and accesses <= {Access.FLAT, Access.UNIFORM} and len(layout.operands) <= _MAX_OPERANDS:
                    template = Template(binding, kernel)
                    return lambda pointers, args: _Prepared(template, [pack(args)] if pack else [], pointers)
        return lambda pointers, args: None


def _sorted_out(frontend: CallingFrontend, arrays: Sequence[Any], count: int) -> Lists:
    views = [frontend.library.view(x) for x in arrays]
    groups: dict[Hashable, list[int]] = {}
    alone = []
    for index in range(count):
        own = views[index::count]
        first, layouts = (
            own[0],
            {(view.shape, tuple(s * (n > 1) for n, s in zip(view.shape, view.strides, strict=True))) for view in own},
        )
        dense = (
            span(first.shape, first.strides) == range(first.size)
            and Spec(first.dtype, *first[1:3]).dense()[1:] == first[1:3]
        )
        if len(layouts) == 1 and first.shape and first.size and dense and not any(view.readonly for view in own):
            flags = (
                first.strides == contiguous_strides(first.shape),
                *(getattr(x, "requires_grad", None) for x in arrays[index::count]),
            )
            groups.setdefault(
                (*((view.dtype, view.device) for view in own), *flags, *map(type, arrays[index::count])), []
            ).append(index)
        else:
            alone.append(index)
    batches = []
    for items in groups.values():
        items.sort(key=lambda index: -views[index].size)
        specs = [Spec(views[index].dtype, views[index].shape, views[index].strides) for index in items]
        batches.append(AlikeItems(items, np.array([math.prod(spec.shape) for spec in specs], np.int64), specs, {}))
    low, high = np.array([view._replace(pointer=0).byte_range() for view in views], np.int64).T.reshape(2, -1, count)
    return Lists(batches, alone, low, high)


def _may_meet(low: Any, high: Any, written: Sequence[int], shared: Sequence[ArrayView]) -> bool:
    """Whether the range of a written array meets any other's."""
    is_written = np.zeros(low.shape, bool)
    is_written[written] = True
    extra = np.array([view.byte_range() for view in shared], np.int64).reshape(-1, 2)
    low, high = np.append(low, extra[:, 0]), np.append(high, extra[:, 1])
    order = np.argsort(low, kind="stable")
    order = order[high[order] > low[order]]
    low, high, is_written = low[order], high[order], np.append(is_written, np.zeros(len(extra), bool))[order]
    reach, written_reach = np.maximum.accumulate(high), np.maximum.accumulate(high * is_written)
    return bool((low[1:] < np.where(is_written[1:], reach[:-1], written_reach[:-1])).any())
