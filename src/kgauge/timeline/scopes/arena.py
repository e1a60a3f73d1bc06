"""Zeroed memory for scope buffers. It is prepared on a stream of its own, so that no launch waits for the user's."""

import functools
from typing import Any

import numpy as np

from kgauge.errors import OutOfMemoryError
from kgauge.runtime.platform import Buffer, Platform
from kgauge.timeline.scopes.layout import BufferLayout

_ALIGNMENT, _SMALLEST_CHUNK, _LARGEST_CHUNK = 256, 16 << 20, 256 << 20
MAX_GRAPH_BYTES = 512 << 20


@functools.cache
def own_stream(platform: Platform) -> int:
    return platform.new_stream()


class ScopeBuffer(Buffer):
    """Room for the scopes of one launch. Triton and `Kernel` take it as it is; other code takes `data_ptr()`."""

    def __init__(self, platform: Platform, chunk: Buffer, offset: int, layout: BufferLayout) -> None:
        super().__init__(chunk.pointer + offset, layout.nbytes, platform.device)
        self.platform, self.layout, self._chunk = platform, layout, chunk
        # Triton compiles a kernel for each pointer type, which is how its scopes learn the clock.
        self.dtype = "int64" if layout.realtime else "uint64"

    def data_ptr(self) -> int:
        return self.pointer

    def write_header(self) -> None:
        header = np.frombuffer(self.layout.header(), np.uint8)
        with self.platform.beside_capture():
            self.platform.copy(self.pointer, header.ctypes.data, header.nbytes, own_stream(self.platform))
            self.platform.synchronize(own_stream(self.platform))

    def read_into(self, raw: Any) -> None:
        self.platform.copy(raw.ctypes.data, self.pointer, self.nbytes, own_stream(self.platform))
        self.platform.synchronize(own_stream(self.platform))


class Arena:
    """Hands out up to `max_bytes`. A chunk is freed when the last of its buffers is."""

    def __init__(self, platform: Platform, max_bytes: int) -> None:
        self._platform, self._left = platform, max_bytes
        self._chunk: Buffer | None = None
        self._used = 0

    def has_room_ready(self, layout: BufferLayout) -> bool:
        return self._chunk is not None and self._used + layout.nbytes <= self._chunk.nbytes

    def take(self, layout: BufferLayout) -> ScopeBuffer | None:
        """None once the arena is full."""
        if self._chunk is None or not self.has_room_ready(layout):
            if layout.nbytes > self._left:
                return None
            # A whole number of such buffers, since the next launches are likely the same as this one.
            size = layout.nbytes + -layout.nbytes % _ALIGNMENT
            grown = min(2 * self._chunk.nbytes, _LARGEST_CHUNK) if self._chunk else _SMALLEST_CHUNK
            self._chunk, self._used = self._zeroed(min(-(-grown // size) * size, self._left)), 0
            self._left -= self._chunk.nbytes
        offset, self._used = self._used, self._used + layout.nbytes + -layout.nbytes % _ALIGNMENT
        return ScopeBuffer(self._platform, self._chunk, offset, layout)

    def _zeroed(self, nbytes: int) -> Buffer:
        try:
            chunk = self._platform.allocate(nbytes)
        except OutOfMemoryError as error:
            raise OutOfMemoryError(
                f"Too little memory for a scope buffer: {nbytes:,} bytes do not fit. "
                "Lower the trace's max_bytes or records_per_warp, or sample with block_stride or warps."
            ) from error
        if chunk.host is None:
            with self._platform.beside_capture():
                self._platform.fill(chunk.pointer, 0, nbytes, own_stream(self._platform))
                self._platform.synchronize(own_stream(self._platform))
        return chunk


class GraphArena(Arena):
    """Never frees: a captured graph holds its buffers' addresses, and may be replayed long after the trace."""

    def __init__(self, platform: Platform) -> None:
        super().__init__(platform, MAX_GRAPH_BYTES)
        self._kept: list[Buffer] = []

    def _zeroed(self, nbytes: int) -> Buffer:
        self._kept.append(super()._zeroed(nbytes))
        return self._kept[-1]


graph_arena = functools.cache(GraphArena)
