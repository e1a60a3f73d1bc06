"""A scope buffer's layout, as <kgauge/trace/recorder.cuh> writes it, and the choice of its size."""

import dataclasses
import struct
from typing import NamedTuple

import numpy as np

from kgauge.errors import StoredDataError, TraceError

MAGIC = b"kgs1"  # the last character is the format's version
BUFFER_HEADER_BYTES = SEGMENT_HEADER_BYTES = 64
CLOCK_BITS, MAX_NAMES, MAX_NAME_BYTES, TEXT_BYTES_PER_WORD = 43, 256, 255, 7
SCOPE, MARK, ROLE = "s", "m", "r"  # the first character of a stored name

_HEADER = struct.Struct("<4s6I4x")
SEGMENT = np.dtype(
    [(name, "<i8") for name in ("entry_ns", "entry_cycles", "exit_ns", "exit_cycles")]
    + [("block", "<u4"), ("blocks", "<u4"), ("sm", "<u2"), ("warp", "u1"), ("warps", "u1"), ("capacity", "<u4")]
    + [("count", "<u4"), ("room", "<u4"), ("role", "<u2"), ("name_words", "<u2"), ("launches", "<u4")]
)

# What a launch gets when the user names no size: about _USUAL_BYTES, and never more than _MOST_BYTES.
_USUAL_BYTES, _MOST_BYTES = 8 << 20, 128 << 20
_FEWEST_RECORDS, _USUAL_RECORDS, _MOST_RECORDS = 64, 256, 8192


@dataclasses.dataclass(frozen=True)
class ScopeOptions:
    realtime: bool = False
    records_per_warp: int | None = None
    block_stride: int = 1
    warp_mask: int = 0xFFFFFFFF
    max_bytes: int = 2 << 30


class BufferLayout(NamedTuple):
    realtime: bool
    capacity: int  # 8-byte slots in a warp's segment, for records and names
    block_slots: int
    block_stride: int  # only blocks whose linear id is a multiple of this record
    warp_mask: int  # and in them, only these warps

    @property
    def segments(self) -> int:
        return self.block_slots * self.warp_mask.bit_count()

    @property
    def segment_bytes(self) -> int:
        return SEGMENT_HEADER_BYTES + 8 * self.capacity

    @property
    def nbytes(self) -> int:
        return BUFFER_HEADER_BYTES + self.segments * self.segment_bytes

    def header(self) -> bytes:
        return _HEADER.pack(MAGIC, *self, self.warp_mask.bit_count())

    @classmethod
    def parse(cls, data: bytes) -> "BufferLayout":
        if len(data) < _HEADER.size or data[:3] != MAGIC[:3]:
            raise StoredDataError("This is no scope buffer, or a kernel has written over its header.")
        magic, realtime, *sizes, _ = _HEADER.unpack_from(data)
        if magic != MAGIC:
            raise StoredDataError("This scope buffer comes from a newer release of kgauge. Upgrade to read it.")
        return cls(bool(realtime), *sizes)


def choose_layout(blocks: int, warps: int, options: ScopeOptions) -> BufferLayout:
    mask = options.warp_mask & ((1 << warps) - 1)

    def layout(capacity: int, stride: int = options.block_stride) -> BufferLayout:
        return BufferLayout(options.realtime, capacity, -(-blocks // stride), stride, mask)

    def records_within(nbytes: int) -> int:
        records = ((nbytes - BUFFER_HEADER_BYTES) // max(layout(0).segments, 1) - SEGMENT_HEADER_BYTES) // 8
        # Each segment then starts on a 32-byte sector. L2 must fetch from DRAM a sector that is written only in part.
        return records - records % 4

    if options.records_per_warp is None:
        most = min(_MOST_BYTES, options.max_bytes)
        usual = min(max(records_within(_USUAL_BYTES), _USUAL_RECORDS), _MOST_RECORDS)
        chosen = layout(max(min(usual, records_within(most)), _FEWEST_RECORDS))
        if chosen.nbytes > most:
            blocks_that_fit = (most - BUFFER_HEADER_BYTES) // (chosen.segment_bytes * max(mask.bit_count(), 1))
            # An odd stride does not fall in step with a grid whose rows are a power of two.
            chosen = layout(chosen.capacity, -(-blocks // max(blocks_that_fit, 1)) | 1)
    else:
        chosen = layout(options.records_per_warp)
    if chosen.nbytes > options.max_bytes or blocks >= 2**32:
        raise TraceError(
            f"Too little memory for the scope buffer: {chosen.segments:,} warps with {chosen.capacity:,} records each "
            f"need {chosen.nbytes:,} bytes, and max_bytes is {options.max_bytes:,}. "
            "Raise max_bytes, lower records_per_warp, or sample with block_stride or warps."
        )
    return chosen


def scope_id(ids: dict[str, int], text: str) -> int:
    """The id of `text` among one kernel's names, which it joins if it is new."""
    if text not in ids and len(ids) == MAX_NAMES:
        raise TraceError(f"More than {MAX_NAMES} scope names in one kernel. Use fewer.")
    return ids.setdefault(text, len(ids))


def name_words(scope: int, text: str) -> list[int]:
    """A name as it is stored: each word has the id in its top byte, and 7 bytes of text."""
    data = text.encode(errors="backslashreplace")
    if len(data) > MAX_NAME_BYTES + 1:
        raise TraceError(f"A scope name has {MAX_NAME_BYTES} bytes at most. Use a shorter one than {text[1:40]!r}...")
    pieces = [data[at : at + TEXT_BYTES_PER_WORD] for at in range(0, len(data), TEXT_BYTES_PER_WORD)]
    return [scope << 56 | int.from_bytes(piece, "little") for piece in pieces]
