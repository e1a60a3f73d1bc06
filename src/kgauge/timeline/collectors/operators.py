"""Records torch's operators and Triton's launches, each with its arguments and its Python stack."""

import contextlib
import ctypes
import dataclasses
import functools
import json
import sys
import threading
import time
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kgauge.compat import torch_tracing
from kgauge.cupti import activity
from kgauge.cupti.activity_rows import CALL, ROW, Activity
from kgauge.errors import CompileError, SetupError
from kgauge.runtime.platform import Platform
from kgauge.timeline.analysis.backward import link_backward
from kgauge.timeline.analysis.intervals import Nesting, earliest, pick
from kgauge.timeline.analysis.roles import outermost, role_of, with_operators_as_kernels
from kgauge.timeline.collectors import native
from kgauge.timeline.collectors.base import Clocks, Collector
from kgauge.timeline.collectors.imports import ImportWatcher
from kgauge.timeline.collectors.stacks import StackRecorder, Stacks
from kgauge.timeline.recorded import OPERATOR, POSITION, SPAN, WORK, WRAPPER, Operators, Recorded, Spans
from kgauge.timeline.zones import ZoneLog

MAX_OPERATORS = 1 << 23
_SLICES = ("inputs_at", "outputs_at", "input_count", "output_count")
_WORDS = ("thread", "autograd_thread", "name", "node", "scope", "inputs", "outputs", *_SLICES, "pad")
RAW = np.dtype([(name, "<i8") for name in ("start_ns", "end_ns", "sequence")] + [(name, "<i4") for name in _WORDS])
_NODE, _RANGE, _TRITON = 1, 2, 3  # a raw row's scope


@functools.cache
def _observer() -> ctypes.CDLL:
    torch = sys.modules["torch"]
    loaded = native.build("operators.cpp", torch_tracing.build_flags(), torch.__version__, torch.version.git_version)
    loaded.kg_stop.restype = ctypes.c_uint64
    return loaded


class OperatorCollector(Collector):
    def __init__(self, platform: Platform, zones: ZoneLog, *, watch_calls: bool) -> None:
        self._platform, self._zones, self._undo = platform, zones, contextlib.ExitStack()
        self._observing, self._failure = False, ""
        self._raw, self._storages, self._texts = np.empty(0, RAW), np.empty(0, np.uint64), list[str]()
        self._launches: list[tuple[int, int, int, int, int]] = []  # start, end, thread, node and signature
        self._signatures: dict[tuple[Any, ...], int] = {}
        self._lost = 0
        self._stacks = StackRecorder()
        zones.call_listener = self._stacks.library.kg_mark
        if watch_calls:
            activity.callbacks().kg_listen_to_clock(self._stacks.library.kg_mark)
            self._undo.callback(activity.callbacks().kg_listen_to_clock, None)
        actions: dict[str, Callable[[ModuleType], None]] = dict.fromkeys(torch_tracing.LAUNCHERS, self._wrap_launcher)
        self._undo.callback(ImportWatcher({"torch": self._observe, **actions}).close)

    def _observe(self, torch: ModuleType) -> None:
        try:
            with self._zones.own_work("build the observer of operators"):
                observer, stacks = _observer(), self._stacks.library
        except (SetupError, CompileError) as error:  # it may be the program's own `import torch` that is running
            self._failure = str(error)[:600]
            return
        code = torch_tracing.module_call()
        stacks.kg_set_module_call(code and ctypes.py_object(code))
        observer.kg_clear()
        observer.kg_start(stacks.kg_here, stacks.kg_enter, stacks.kg_leave, ctypes.c_uint64(MAX_OPERATORS))
        self._observing = True

    def _wrap_launcher(self, module: ModuleType) -> None:
        class_name, name_of = torch_tracing.LAUNCHERS[module.__name__]
        if (run := getattr(launcher := getattr(module, class_name, None), "run", None)) is None:
            return
        launches, signatures, here = self._launches, self._signatures, self._stacks.here

        @functools.wraps(run)
        def timed_run(kernel: Any, *args: Any, **kwargs: Any) -> Any:
            start_ns, node = time.monotonic_ns(), here()
            try:
                return run(kernel, *args, **kwargs)
            finally:
                if len(launches) < MAX_OPERATORS and not kwargs.get("warmup"):
                    arrays = [(x.dtype, *x.shape) for x in (*args, *kwargs.values()) if _is_array(x.__class__)]
                    signature = signatures.setdefault((name_of(kernel), *arrays), len(signatures))
                    launches.append((start_ns, time.monotonic_ns(), threading.get_native_id(), node, signature))

        launcher.run = timed_run  # type: ignore[union-attr]
        self._undo.callback(setattr, launcher, "run", run)

    def stop(self, recorded: Recorded) -> None:
        self._undo.close()
        self._zones.call_listener = None
        self._stacks.stop()
        if self._observing:
            self._lost = _observer().kg_stop(found := (ctypes.c_uint64 * 6)())
            self._raw = native.copy_of(found[0], found[1], RAW)
            self._storages = native.copy_of(found[2], found[3], np.uint64)
            self._texts = ctypes.string_at(*found[4:6]).decode(errors="replace").split("\0")[:-1]
            _observer().kg_clear()

    def gather(self, recorded: Recorded, clocks: Clocks) -> None:
        stacks, raw = self._stacks.take(), np.concatenate([self._raw, self._triton_rows()])
        raw = raw[raw["start_ns"] >= recorded.start_ns]
        raw = raw[np.argsort(raw["start_ns"], kind="stable")]
        raw["end_ns"] = np.where(raw["end_ns"] > 0, raw["end_ns"], np.maximum(raw["start_ns"], recorded.end_ns))
        recorded.ranges = recorded.ranges.joined(self._ranges(raw[raw["scope"] == _RANGE]))
        operators = self._operators(raw[raw["scope"] != _RANGE], stacks)
        if self._platform.simulated:
            recorded.activity["sim"] = with_operators_as_kernels(recorded.activity.get("sim", Activity()), operators)
        calls = np.concatenate([np.empty(0, ROW), *(a.rows[a["kind"] == CALL] for a in recorded.activity.values())])
        marks = stacks.marks
        recorded.operators = dataclasses.replace(
            pruned(operators, calls),
            calls=_positions_of_calls(marks[marks["sampled"] == 0], calls, stacks),
            stalls=_positions(marks[marks["sampled"] == 1], stacks),
        )
        if self._lost:
            recorded.notes.append(f"{self._lost:,} operators came after the first {len(self._raw):,}, and were lost.")
        if self._failure:
            recorded.notes.append(f"There are lines, but none of torch's operators. {self._failure}")

    def _triton_rows(self) -> NDArray[Any]:
        first, launches = len(self._texts), np.array(list(self._launches), np.int64).reshape(-1, 5)
        for name, *arrays in list(self._signatures):
            described = [{"dtype": str(dtype).rpartition(".")[2], "shape": shape} for dtype, *shape in arrays]
            self._texts += f"{name}\n", json.dumps(described, default=str)
        rows = np.zeros(len(launches), RAW)
        rows["start_ns"], rows["end_ns"], rows["thread"], rows["node"], signature = launches.T
        rows["name"], rows["inputs"] = first + 2 * signature, first + 2 * signature + 1
        rows["scope"], rows["outputs"], rows["sequence"] = _TRITON, -1, -1
        return rows

    def _ranges(self, raw: NDArray[Any]) -> Spans:
        rows = np.empty(len(raw), SPAN)
        used, rows["name"] = np.unique(raw["name"], return_inverse=True)
        for column in ("thread", "start_ns", "end_ns"):
            rows[column] = raw[column]
        return Spans(rows, tuple(self._texts[text].rpartition("\n")[0] for text in used.tolist()))

    def _operators(self, raw: NDArray[Any], stacks: Stacks) -> Operators:
        texts, rows = ["", *self._texts], np.zeros(len(raw), OPERATOR)
        for column in ("start_ns", "end_ns", "thread", *_SLICES):
            rows[column] = raw[column]
        for column in ("name", "inputs", "outputs"):
            rows[column] = raw[column] + 1
        rows["site"] = stacks.site_of[raw["node"]]
        overloads, roles = np.zeros(len(texts), np.int32), np.zeros(len(texts), np.uint8)
        device = "cpu" if self._platform.simulated else "cuda"
        for text in np.unique(rows["name"]).tolist():
            texts[text], _, overload = texts[text].rpartition("\n")
            overloads[text], roles[text] = len(texts), role_of(texts[text], overload, device)
            texts.append(overload)
        rows["overload"] = overloads[rows["name"]]
        role = outermost(rows, np.where(raw["scope"] == _TRITON, WORK, roles[rows["name"]]))
        compiling = np.array([site.doing == "compilation" for site in stacks.sites])[rows["site"]]
        rows["role"] = np.where(compiling, WRAPPER, role)
        numbered = (raw["sequence"] >= 0) & (raw["sequence"] < 1 << 40)
        keys = np.where(numbered, raw["autograd_thread"].astype(np.int64) << 40 | raw["sequence"], -1)
        link_backward(rows, texts, stacks.sites, keys, raw["scope"] == _NODE)
        return Operators(rows, tuple(texts), self._storages, stacks.sites)


@functools.cache
def _is_array(kind: type) -> bool:
    return hasattr(kind, "shape") and hasattr(kind, "dtype")


def _positions(marks: NDArray[Any], stacks: Stacks) -> NDArray[Any]:
    found = np.empty(len(marks), POSITION)
    found["at_ns"], found["thread"], found["site"] = marks["at_ns"], marks["thread"], stacks.site_of[marks["node"]]
    return found


def _positions_of_calls(marks: NDArray[Any], calls: NDArray[Any], stacks: Stacks) -> NDArray[Any]:
    """A mark that was made while a call ran is that call's."""
    first = earliest(marks["thread"], marks["at_ns"], calls["thread"], calls["start_ns"])
    marked = (first >= 0) & (pick(marks["at_ns"], first) <= calls["end_ns"])
    found = _positions(marks[first[marked]], stacks)
    found["at_ns"] = calls["start_ns"][marked]
    return found


def pruned(operators: Operators, calls: NDArray[Any]) -> Operators:
    """Without the inner operators that made no CUDA call, which are most, and without what only they refer to."""
    rows, nesting = operators.rows, Nesting.of(operators.rows)
    keep = (nesting.parent < 0) | (rows["role"] != WRAPPER)
    launching = nesting.innermost(calls["thread"], calls["start_ns"])
    for _, around in nesting.outwards(np.r_[np.unique(launching), nesting.parent[keep]]):
        keep[around] = True
    rows = rows[keep]
    storages, total = [], 0
    for side in ("input", "output"):
        counts = rows[f"{side}_count"] = rows[f"{side}_count"] * (rows["role"] != WRAPPER)
        starts = np.cumsum(counts) - counts
        storages.append(operators.storages[np.repeat(rows[f"{side}s_at"] - starts, counts) + np.arange(counts.sum())])
        rows[f"{side}s_at"], total = total + starts, total + len(storages[-1])
    columns = ("name", "overload", "inputs", "outputs")
    used = np.unique(np.concatenate([[0], *(rows[column] for column in columns)]))
    for column in columns:
        rows[column] = np.searchsorted(used, rows[column])
    texts = tuple(operators.texts[text] for text in used.tolist())
    return dataclasses.replace(operators, rows=rows, texts=texts, storages=np.concatenate(storages))
