"""Records Python stacks: at operators, at CUDA calls, and by sampling while there are neither. stacks.c reads them."""

import ctypes
import functools
import linecache
import os
import sys
import sysconfig
import threading
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kgauge.errors import SetupError
from kgauge.timeline.analysis.sites import is_programs, with_frame
from kgauge.timeline.collectors import native
from kgauge.timeline.recorded import Place, Site

_LINE = np.dtype([(name, "<i8") for name in ("file", "function", "line")])
_NODE = np.dtype([(name, "<i8") for name in ("caller", "line", "module", "type", "attribute")])
_MARK = np.dtype([(name, "<i8") for name in ("at_ns", "thread", "node", "sampled")])
_MAX_TEXT = 200


@functools.cache
def _library() -> ctypes.CDLL:
    headers = Path(sysconfig.get_path("include"))
    if not (headers / "internal").is_dir():
        raise SetupError(f"Tracing with ops=True needs Python's C headers in {headers}. Install python3-dev.")
    folders = (headers, headers / "internal", sysconfig.get_path("platinclude"))
    loaded = native.build("stacks.c", ["-DNDEBUG", *(f"-I{folder}" for folder in folders)], sys.version)
    loaded.kg_mark.argtypes = (ctypes.c_int64,)
    return loaded


class Stacks(NamedTuple):
    sites: tuple[Site, ...]
    site_of: NDArray[np.int32]  # by node, and with one more entry, for -1
    marks: NDArray[Any]


class StackRecorder:
    def __init__(self) -> None:
        self.library = _library()
        address = ctypes.cast(self.library.kg_here, ctypes.c_void_p).value or 0
        self.here = ctypes.PYFUNCTYPE(ctypes.c_int64)(address)  # these keep the GIL
        address = ctypes.cast(self.library.kg_sample, ctypes.c_void_p).value or 0
        self._sample = ctypes.PYFUNCTYPE(None, ctypes.c_int64)(address)
        self._folder = os.getcwd()
        self.library.kg_clear()
        self.library.kg_start()
        self._sampler = threading.Thread(target=self._sample_stalls, name="kgauge stacks", daemon=True)
        self._sampler.start()

    def _sample_stalls(self) -> None:
        while self.library.kg_await_quiet():
            self._sample(time.monotonic_ns())

    def stop(self) -> None:
        self._found = (ctypes.c_size_t * 9)()  # three times: an address, a count and a capacity
        self.library.kg_stop(self._found)

    def take(self) -> Stacks:
        self._sampler.join()
        lines, nodes, marks = (
            native.copy_of(self._found[3 * at], self._found[3 * at + 1] * dtype.itemsize, dtype)
            for at, dtype in enumerate((_LINE, _NODE, _MARK))
        )
        places = [self._place(*line) for line in lines.tolist()]
        by_node: list[Site] = []
        # A stack that was read inside a CUDA call has no names for its modules, but an operator's may have them.
        attributes = {(m, _text(t)): _text(a) for _, _, m, t, a in nodes[nodes["attribute"] != 0].tolist()}
        for caller, line, module, kind, attribute in nodes.tolist():
            site = with_frame(by_node[caller] if caller >= 0 else Site(), places[line])
            if module:
                name = _text(attribute) if attribute else site.module and attributes.get((module, _text(kind)))
                site = site._replace(module=f"{site.module}.{name or _text(kind)}".removeprefix("."))
            by_node.append(site)
        self.library.kg_clear()
        numbers = {Site(): 0}
        site_of = np.array([*(numbers.setdefault(site, len(numbers)) for site in by_node), 0], np.int32)
        return Stacks(tuple(numbers), site_of, marks)

    def _place(self, file_at: int, function_at: int, line: int) -> Place:
        file = ctypes.wstring_at(file_at)
        file = file if file.startswith("<") else os.path.normpath(os.path.join(self._folder, file))
        text = linecache.getline(file, line).strip()[:_MAX_TEXT] if is_programs(file) else ""
        return Place(file, line, ctypes.wstring_at(function_at), text)


def _text(address: int) -> str:
    return ctypes.string_at(address).decode(errors="replace")
