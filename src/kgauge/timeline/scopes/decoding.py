"""Turns one launch's raw buffer into scopes. A pure function of the bytes."""

import dataclasses
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kgauge.errors import StoredDataError
from kgauge.timeline.scopes.layout import BUFFER_HEADER_BYTES, CLOCK_BITS, SEGMENT, SEGMENT_HEADER_BYTES, BufferLayout

# Records are paired this many at a time, which keeps the temporaries in cache and the cost linear.
_BATCH_RECORDS = 1 << 18
# The global timer steps by 32 ns or more, so a warp that lives for fewer cycles than this leans on the launch's rate.
_TRUSTED_CYCLES = 4096


@dataclasses.dataclass(frozen=True)
class Decoded:
    layout: BufferLayout
    names: dict[int, str]  # by id, each with the character that gives its kind
    warps: NDArray[Any]  # the SEGMENT header of each warp that ran to its end
    ns_per_tick: NDArray[np.float64]  # of each warp
    # One entry for each scope, by warp and then by start:
    warp: NDArray[np.int32]  # an index into `warps`
    scope: NDArray[np.uint8]
    depth: NDArray[np.int16]
    offset: NDArray[np.int64]  # ticks since the warp's entry
    ticks: NDArray[np.int64]
    lost: int  # records that had no room
    unpaired: int  # starts with no end and ends with no start, in warps that lost nothing
    unfinished: int  # warps that began and never stored their count

    @property
    def duration_ns(self) -> NDArray[np.float64]:
        return self.ticks * self.ns_per_tick[self.warp]

    def name(self, scope: int) -> str:
        return self.names[scope][1:] if scope in self.names else f"scope {scope}"


def decode(raw: NDArray[np.uint8], layout: BufferLayout | None = None, nominal_ns_per_cycle: float = 1.0) -> Decoded:
    """`nominal_ns_per_cycle` serves only if the whole launch fell between two steps of the global timer."""
    layout = layout or BufferLayout.parse(raw[:BUFFER_HEADER_BYTES].tobytes())
    if len(raw) < layout.nbytes:
        raise StoredDataError(f"The scope buffer has {len(raw)} bytes, but its header describes {layout.nbytes}.")
    segments = raw[BUFFER_HEADER_BYTES : layout.nbytes].view("<u8").reshape(layout.segments, layout.segment_bytes // 8)
    headers = np.ascontiguousarray(segments[:, : SEGMENT_HEADER_BYTES // 8]).view(SEGMENT)[:, 0]
    began = headers["launches"] > 0
    whole = began & (headers["exit_ns"] >= headers["entry_ns"]) & (headers["exit_cycles"] >= headers["entry_cycles"])
    whole &= (headers["exit_ns"] > 0) & (headers["room"].astype(np.int64) + headers["name_words"] <= layout.capacity)
    rows = np.flatnonzero(whole)
    warps, slots = headers[rows], segments[:, SEGMENT_HEADER_BYTES // 8 :]
    stored = np.minimum(warps["count"], warps["room"]).astype(np.int64)
    entry = warps["entry_ns" if layout.realtime else "entry_cycles"]

    batch_of = np.cumsum(stored) // _BATCH_RECORDS
    parts = []
    for batch in np.split(np.arange(len(rows), dtype=np.int32), np.flatnonzero(np.diff(batch_of)) + 1):
        width = int(stored[batch].max(initial=0))
        words = slots[rows[batch], :width][np.arange(width) < stored[batch, None]]
        parts.append(_scopes(words, np.repeat(batch, stored[batch]), entry))
    warp, scope, depth, offset, ticks = (np.concatenate(column) for column in zip(*parts, strict=True))

    lost = warps["count"] - stored
    unpaired = stored - 2 * np.bincount(warp, minlength=len(rows))
    return Decoded(
        layout,
        _names(slots, rows, warps["name_words"]),
        warps,
        np.ones(len(rows)) if layout.realtime else _ns_per_cycle(warps, nominal_ns_per_cycle),
        warp,
        scope,
        depth,
        offset,
        ticks,
        lost=int(lost.sum()),
        unpaired=int(unpaired[lost == 0].sum()),
        unfinished=int(began.sum()) - len(rows),
    )


def _scopes(words: NDArray[np.uint64], warp: NDArray[np.int32], entry: NDArray[np.int64]) -> tuple[NDArray[Any], ...]:
    first, second = words.view("<u4")[0::2], words.view("<u4")[1::2]
    is_end, scope = (first >> 31).astype(bool), (first >> 23).astype(np.uint8)
    clock = (first & 0x7FF).astype(np.int64) << 32 | second
    offset = (clock - entry[warp]) & ((1 << CLOCK_BITS) - 1)
    end_of = _pair(is_end, scope, warp)
    starts = np.flatnonzero(end_of >= 0)
    ends = end_of[starts]
    # A clock that ran backwards, as when a block is preempted and resumes on another SM, times nothing.
    forwards = offset[ends] >= offset[starts]
    starts, ends = starts[forwards], ends[forwards]
    step = np.zeros(len(words), np.int16)
    step[starts], step[ends] = 1, -1
    depth = np.cumsum(step, dtype=np.int16)[starts] - np.int16(1)
    return warp[starts], scope[starts], depth, offset[starts], offset[ends] - offset[starts]


def _pair(is_end: NDArray[np.bool_], scope: NDArray[np.uint8], warp: NDArray[np.int32]) -> NDArray[np.int64]:
    """For each start, the index of its end, else -1. An end closes its warp's latest open start of the same id."""
    end_of = np.full(len(scope), -1)

    def pair_neighbours(order: NDArray[np.int64], group: NDArray[np.int64]) -> NDArray[np.bool_]:
        ending = is_end[order]
        at = np.flatnonzero(~ending[:-1] & ending[1:] & (group[:-1] == group[1:]))
        end_of[order[at]] = order[at + 1]
        left = np.ones(len(order), bool)
        left[at] = left[at + 1] = False
        return left

    order = np.argsort(scope, kind="stable")
    group = (warp.astype(np.int64) << 8 | scope)[order]
    left = pair_neighbours(order, group)
    if left.any():  # a scope inside one of its own name, or an unbalanced one
        order, group = order[left], group[left]
        level = np.cumsum(np.where(is_end[order], -1, 1)) + is_end[order]
        by_level = np.argsort(level, kind="stable")
        pair_neighbours(order[by_level], group[by_level])
    return end_of


def _names(slots: NDArray[np.uint64], rows: NDArray[np.int64], counts: NDArray[np.uint16]) -> dict[int, str]:
    if not (width := int(counts.max(initial=0))):
        return {}
    tails = slots[rows, -width:]
    used = np.arange(width, 0, -1) <= counts[:, None]
    ids = (tails >> np.uint64(56)).astype(np.uint8)
    found, first = np.unique(ids[used], return_index=True)
    names = {}
    for scope, row in zip(found.tolist(), np.searchsorted(np.cumsum(counts), first, "right"), strict=True):
        text = tails[row][used[row] & (ids[row] == scope)].view(np.uint8).reshape(-1, 8)[:, :7]
        names[scope] = text.tobytes().rstrip(b"\0").decode(errors="backslashreplace")
    return names


def _ns_per_cycle(warps: NDArray[Any], nominal: float) -> NDArray[np.float64]:
    elapsed_ns, cycles = warps["exit_ns"] - warps["entry_ns"], warps["exit_cycles"] - warps["entry_cycles"]
    launch_rate = elapsed_ns.sum() / cycles.sum() if elapsed_ns.any() and cycles.any() else nominal
    rates: NDArray[np.float64] = (elapsed_ns + _TRUSTED_CYCLES * launch_rate) / (cycles + _TRUSTED_CYCLES)
    return rates
