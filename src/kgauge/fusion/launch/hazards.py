"""Whether a call's kernels would overwrite what they have yet to read."""

import itertools
from collections.abc import Callable, Sequence

from kgauge.fusion.ir import overlap
from kgauge.fusion.schedule.steps import NO_SLOT, CallStep, KernelStep, SlotView
from kgauge.runtime.arrays.view import ArrayView

Meetings = tuple[tuple[int, int, int], ...]
"""For each written argument whose bytes' range meets another's: both positions, and how far on the other starts."""


def meetings_finder(views: Sequence[ArrayView | None], written: Sequence[int]) -> Callable[[Sequence[int]], Meetings]:
    """Takes the arguments' addresses. It runs on every call, and nearly always finds nothing."""
    ranges = {k: view._replace(pointer=0).byte_range() for k, view in enumerate(views) if view and view.size}
    pairs = [
        (k, other, ranges[k][0] - high, ranges[k][1] - low)
        for k in written
        for other, (low, high) in ranges.items()
        if k in ranges and other != k
    ]

    def find(pointers: Sequence[int]) -> Meetings:
        return tuple(
            [
                (k, other, apart)
                for k, other, low, high in pairs
                if low < (apart := pointers[other] - pointers[k]) < high
            ]
        )

    return find


def has_hazard(steps: Sequence[KernelStep | CallStep], arguments: int, meetings: Meetings = ()) -> bool:
    """A thread may overwrite only the elements that it has just read itself."""
    apart = {(k, other): distance for k, other, distance in meetings}

    def clash(write: SlotView, read: SlotView, same_kernel: bool) -> bool:
        distance = 0 if write.slot == read.slot else apart.get((write.slot, read.slot))
        if distance is None or read.slot == NO_SLOT:
            return False
        moved = read.view._replace(pointer=read.view.pointer + distance)
        return not (same_kernel and overlap.same_elements(write.view, moved)) and overlap.may_overlap(write.view, moved)

    kernels = [step for step in steps if isinstance(step, KernelStep)]
    return any(
        clash(write, read, writer is reader)
        for (i, writer), (j, reader) in itertools.product(enumerate(kernels), repeat=2)
        if i <= j or (writer.batch is not None and writer.batch == reader.batch)
        for write in writer.writes
        if write.slot < arguments
        for read in reader.reads
    )
