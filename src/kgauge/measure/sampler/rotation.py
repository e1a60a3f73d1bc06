"""Copies of a call's arguments, so that back-to-back launches find none of their data in L2."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from kgauge.errors import InputError
from kgauge.runtime.arrays.libraries import library_of, view_of
from kgauge.runtime.arrays.nested import arrays_in, mapped
from kgauge.runtime.arrays.view import is_jax
from kgauge.runtime.platform import Platform

_L2_MULTIPLE = 4  # L2 does not evict in strict order of age, so a ring just above its size would still hit
_MAX_COPIES, _MAX_RING_BYTES = 256, 4 << 30
_MIN_CALLS, _MAX_FILL_CALLS, _SAMPLE_US = 2, 32, 1000.0
_SIM_COPIES = 4
_ALIGNMENT = 256


class Ring(NamedTuple):
    copies: int
    calls: int  # in one sample
    exceeds_l2: bool  # if not, L2 is emptied before each sample, which then uses each copy once


def plan_ring(call_bytes: int, l2_bytes: int, call_us: float, max_calls: int = _MAX_COPIES) -> Ring:
    needed = math.ceil(_L2_MULTIPLE * l2_bytes / max(call_bytes, 1))
    most = max(_MIN_CALLS, min(max_calls, _MAX_COPIES))
    if needed > most:
        return Ring(most, most, False)
    # Enough calls that the first, which overlaps with nothing, hardly counts.
    wanted = max(_MIN_CALLS, min(_SAMPLE_US / max(call_us, 1.0), _MAX_FILL_CALLS, most))
    return Ring(needed, needed * math.ceil(wanted / needed), True)


class Copies:
    """Entries that share an array share its copies. Copy 0 is the array itself."""

    def __init__(self, platform: Platform, stream: int) -> None:
        self._platform, self._stream = platform, stream
        self._copies: dict[int, list[Any]] = {}

    def arrays(self, value: Any) -> list[Any]:
        """The distinct arrays of this device in `value`."""
        found = {id(array): array for array in arrays_in(value)}.values()
        return [array for array in found if view_of(array).device == self._platform.device]

    def nbytes(self, value: Any) -> int:
        ranges = {view.byte_range(): view.nbytes for view in map(view_of, self.arrays(value))}
        return sum(min(nbytes, high - low) for (low, high), nbytes in ranges.items())

    def affordable(self, value: Any) -> int:
        """How many copies of these arrays may exist at once. A view with gaps takes the room of the gaps too."""
        if self._platform.simulated:
            return _SIM_COPIES
        spanned = sum(high - low for low, high in (view_of(array).byte_range() for array in self.arrays(value)))
        return _MAX_RING_BYTES // max(spanned, 1)

    def rotating(
        self, fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], ring: Ring
    ) -> Callable[[], Any]:
        for array in self.arrays((args, kwargs)):
            copies = self._copies.setdefault(id(array), [array])
            copies += [self._clone(array) for _ in range(ring.copies - len(copies))]
        sets = [self._swapped((args, dict(kwargs)), index) for index in range(ring.copies)]
        order = [index % ring.copies for index in range(ring.calls)]

        def work() -> list[Any]:
            # Results are held, so that an allocator cannot hand every call the same lines of L2.
            results: list[Any] = [None] * ring.copies
            for index in order:
                results[index] = None
                results[index] = fn(*sets[index][0], **sets[index][1])
            return results

        return work

    def _swapped(self, value: Any, index: int) -> Any:
        return mapped(value, lambda x: self._copies[id(x)][index] if id(x) in self._copies else x, keep_types=True)

    def _clone(self, array: Any) -> Any:
        """The same values, strides and misalignment, since each can decide which kernel runs."""
        if is_jax(array):
            return array.copy()
        view, library = view_of(array), library_of(array)
        assert library is not None
        if any(stride < 0 for stride in view.strides):
            raise InputError('cache="rotate" cannot copy an array with negative strides. Use cache="cold".')
        offset = view.pointer % _ALIGNMENT // view.dtype.itemsize
        clone = library.allocate((2, *view.shape), (offset, *view.strides), view.dtype, view.device)[1, ...]
        low, high = view.byte_range()
        if high > low:
            self._platform.copy(view_of(clone).pointer, low, high - low, self._stream)
        return clone.requires_grad_() if getattr(array, "requires_grad", False) else clone
