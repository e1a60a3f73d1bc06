"""Records the NVTX ranges of the program and its libraries. nvtx_ranges.c is the tool that they report to."""

import contextlib
import ctypes
import functools
import os
from types import ModuleType
from typing import Any

import numpy as np

from kgauge import settings
from kgauge.compat.torch_tracing import NVTX_BINDING
from kgauge.timeline.collectors import native
from kgauge.timeline.collectors.base import Collector
from kgauge.timeline.collectors.imports import ImportWatcher
from kgauge.timeline.recorded import Recorded, Spans
from kgauge.timeline.zones import Span

_RANGE = np.dtype([(name, "<i8") for name in ("start_ns", "end_ns", "thread", "name")])
_TOOL = "NVTX_INJECTION64_PATH"


@functools.cache
def _library() -> ctypes.CDLL:
    loaded = native.build("nvtx_ranges.c")
    loaded.kg_stop.restype, loaded.kg_range_start.restype = ctypes.c_void_p, ctypes.c_uint64
    loaded.kg_range_end.argtypes = (ctypes.c_uint64,)
    return loaded


class _TorchBinding:
    """Stands in for torch's. NVTX looks for a tool only once, so a range in a warm-up would hide all later ones."""

    def __init__(self, original: Any) -> None:
        self._original, self.rangePop, self.rangeEnd = original, _library().kg_pop, _library().kg_range_end

    def rangePushA(self, name: str) -> int:
        return int(_library().kg_push(name.encode(errors="backslashreplace")))

    def rangeStartA(self, name: str) -> int:
        return int(_library().kg_range_start(name.encode(errors="backslashreplace")))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


class NvtxCollector(Collector):
    def __init__(self) -> None:
        self._undo, self._taken = contextlib.ExitStack(), settings.nvtx_is_watched()
        _library().kg_start()
        if not self._taken:
            # The file is gone, but the loader still knows the name. So a child process finds no tool.
            os.environ[_TOOL] = _library()._name
            self._undo.callback(os.environ.pop, _TOOL, None)
            self._undo.callback(ImportWatcher({"torch.cuda.nvtx": self._redirect}).close)

    def _redirect(self, module: ModuleType) -> None:
        if (original := getattr(module, NVTX_BINDING, None)) is not None:
            setattr(module, NVTX_BINDING, _TorchBinding(original))
            self._undo.callback(setattr, module, NVTX_BINDING, original)

    def stop(self, recorded: Recorded) -> None:
        counts = (ctypes.c_uint64 * 2)()
        rows = native.copy_of(_library().kg_stop(counts), counts[0] * _RANGE.itemsize, _RANGE)
        found = Spans.of(
            Span(ctypes.string_at(name).decode(errors="replace"), thread, start, end or max(start, recorded.end_ns))
            for start, end, thread, name in rows.tolist()
        )
        _library().kg_clear()
        recorded.ranges = recorded.ranges.joined(found.since(recorded.start_ns))
        if counts[1]:
            recorded.notes.append(f"{counts[1]:,} NVTX ranges came after the first {counts[0]:,}, and were lost.")
        if self._taken:
            recorded.notes.append("Another tool listens to NVTX, so its ranges are not in this trace.")

    def close(self) -> None:
        self._undo.close()
