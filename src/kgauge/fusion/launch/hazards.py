"""Whether a call's kernels would overwrite what they have yet to read."""

import itertools
from collections.abc import Callable, Iterator, Sequence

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
    for write, read, same_kernel in _reads_after_writes(steps):
        distance = 0 if write.slot == read.slot else apart.get((write.slot, read.slot))
        if write.slot < arguments and distance is not None and _clash(write, read, distance, same_kernel):
            return True
    return False


def may_lie_over(steps: Sequence[KernelStep | CallStep], result: int, argument: int) -> bool:
    """Whether the result in one slot can start where the argument in another does, which is then lost."""
    return all(isinstance(step, KernelStep) for step in steps) and not any(
        # Several threads read an element that stands for a whole row, and only one of them writes it.
        _clash(write, read, 0, same_kernel and not overlap.may_overlap_itself(read.view))
        for write, read, same_kernel in _reads_after_writes(steps)
        if (write.slot, read.slot) == (result, argument)
    )


def _reads_after_writes(steps: Sequence[KernelStep | CallStep]) -> Iterator[tuple[SlotView, SlotView, bool]]:
    """Each write with each read that may come later, and whether one kernel makes both."""
    kernels = [step for step in steps if isinstance(step, KernelStep)]
    for (i, writer), (j, reader) in itertools.product(enumerate(kernels), repeat=2):
        if i <= j or (writer.batch is not None and writer.batch == reader.batch):
            for write, read in itertools.product(writer.writes, reader.reads):
                if read.slot != NO_SLOT:
                    yield write, read, writer is reader


def _clash(write: SlotView, read: SlotView, distance: int, same_thread: bool) -> bool:
    moved = read.view._replace(pointer=read.view.pointer + distance)
    return not (same_thread and overlap.same_elements(write.view, moved)) and overlap.may_overlap(write.view, moved)
