"""Records kernels, copies, memsets, and the calls that launch and wait for them."""

import contextlib
import ctypes
import functools
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from kgauge.cupti import activity_rows, holder, library
from kgauge.cupti.activity_rows import ROW
from kgauge.cupti.activity_rows import Activity as Activity
from kgauge.errors import CuptiError

# CUpti_ActivityKind
_MEMCPY, _MEMSET, _DRIVER_CALLS, _RUNTIME_CALLS, _CONCURRENT_KERNEL, _PEER_COPY = 1, 2, 4, 5, 10, 22
_DRIVER, _RUNTIME = 1, 2  # CUpti_CallbackDomain
_FORCED_FLUSH = _SYSTEM_THREAD_IDS = 1
_MAX_CALLBACK_ID = 1200
_DETACHES_SAFELY = 24  # CUDA 12.6. Before it, attaching again crashes a process that has graphs
_OTHER_CALL = "another CUDA call"
# Tracing every call would slow the host, and bury these among calls such as cudaGetDevice.
_WANTED_CALLS = re.compile(
    r"cu(da)?(Launch(Cooperative)?Kernel|GraphLaunch|Memcpy|Memset|(Ctx|Device|Stream|Event)Synchronize"
    r"|Malloc(Host)?$|Free(Host)?$|HostAlloc$|Mem(Alloc|Free|HostAlloc)$)"
)

_kept = False


@functools.cache
def callbacks() -> ctypes.CDLL:
    """activity.c, built and loaded. It stays loaded, since CUPTI cannot be told to forget a callback."""
    loaded = library.load_callbacks(Path(__file__).with_suffix(".c"), "Recording GPU activity")
    loaded.kg_take.restype = ctypes.c_void_p
    loaded.kg_bind(library.load().cuptiActivityGetNextRecord)
    return loaded


@functools.cache
def _all_calls() -> dict[tuple[int, int], str]:
    """Names by (domain, callback id). Calls that are not wanted are all _OTHER_CALL."""
    calls, text = {}, ctypes.c_char_p()
    for domain in (_DRIVER, _RUNTIME):
        for callback_id in range(1, _MAX_CALLBACK_ID):
            if library.load().cuptiGetCallbackName(domain, callback_id, ctypes.byref(text)) == 0 and text.value:
                name = activity_rows.call_name(text.value.decode())
                calls[domain, callback_id] = name if _WANTED_CALLS.match(name) else _OTHER_CALL
    return calls


def _name_of(kind: int, label: int) -> str:
    if kind == activity_rows.KERNEL:
        return activity_rows.demangle(ctypes.string_at(label).decode(errors="replace")) if label else "kernel"
    if kind == activity_rows.CALL:
        return _all_calls().get((label >> 32, label & 0xFFFFFFFF), _OTHER_CALL)
    return activity_rows.copy_name(label) if kind == activity_rows.COPY else "Memset"


def collect(dropped: int = 0) -> Activity:
    """The records that CUPTI has delivered since the last call."""
    counts = (ctypes.c_size_t * 2)()
    address = callbacks().kg_take(counts)
    try:
        raw = np.frombuffer(ctypes.string_at(address, counts[0] * ROW.itemsize) if address else b"", ROW)
    finally:
        callbacks().kg_free(ctypes.c_void_p(address))
    found = activity_rows.from_raw(raw, dropped + counts[1], _name_of)
    return found.where(found["label"] != found.labels.index(_OTHER_CALL)) if _OTHER_CALL in found.labels else found


class ActivityRecorder:
    """Synchronise the GPU before `take` and before the end: unfinished work has no time, and counts as `untimed`."""

    def __init__(self) -> None:
        self.activity = Activity()  # after the end: all that `take` did not get

    def take(self) -> Activity:
        """What was recorded since the start, or since the last `take`."""
        cupti, dropped = library.load(), ctypes.c_size_t()
        callbacks().kg_recall_lent()
        library.check(cupti.cuptiActivityFlushAll(_FORCED_FLUSH), "flush CUPTI's records")
        if callbacks().kg_forget_lent() or holder.torch_profiler_is_running():
            raise CuptiError(
                "Another profiler, such as torch.profiler, started while kgauge was recording GPU activity, "
                "and took the records. Run them one after the other."
            )
        cupti.cuptiActivityGetNumDroppedRecords(None, 0, ctypes.byref(dropped))
        return collect(dropped.value)


@contextlib.contextmanager
def record(who: str, *, transfers: bool = False, calls: bool = False) -> Iterator[ActivityRecorder]:
    """Record the kernels of all threads and devices; with `transfers` copies and memsets; with `calls` API calls."""
    cupti, ours = library.load(), callbacks()
    recording = ActivityRecorder()
    with holder.hold("activity", who), contextlib.ExitStack() as undo:
        # torch.profiler leaves its own callbacks behind, and its clock counts processor cycles.
        library.check(cupti.cuptiActivityRegisterTimestampCallback(ours.kg_now), "set CUPTI's clock")
        status = cupti.cuptiActivityRegisterCallbacks(ours.kg_buffer_requested, ours.kg_buffer_completed)
        library.check(status, "register for CUPTI's records")
        undo.callback(_discard)
        if calls:
            _use_system_thread_ids(cupti, undo)
        for kind in (_CONCURRENT_KERNEL, _MEMCPY, _MEMSET, _PEER_COPY) if transfers else (_CONCURRENT_KERNEL,):
            _enable(cupti, kind, undo)
        if calls:
            _enable_calls(cupti, undo)
        yield recording
        recording.activity = recording.take()


def detach() -> None:
    """Take CUPTI out of the process, where it slows every launch even when idle, unless another client may need it.

    The GPUs must have finished, and no other thread may be inside a CUDA call.
    """
    cupti, subscriber = library.load(), ctypes.c_void_p()
    if _kept or holder.holder_of("activity") or holder.holder_of("profiler") or library.version() < _DETACHES_SAFELY:
        return
    # Nsight, Proton and torch.profiler all hold the subscription, the last one from its first use on.
    if not cupti.cuptiSubscribe(ctypes.byref(subscriber), callbacks().kg_ignore, None):
        cupti.cuptiUnsubscribe(subscriber)
        cupti.cuptiFinalize()


def keep_attached() -> None:
    """For the profiler's functions, whose objects may not outlive a detachment."""
    global _kept
    _kept = True


def _enable(cupti: ctypes.CDLL, kind: int, undo: contextlib.ExitStack) -> None:
    library.check(cupti.cuptiActivityEnable(kind), "record GPU activity")
    undo.callback(_unless_taken_over, cupti.cuptiActivityDisable, kind)


def _use_system_thread_ids(cupti: ctypes.CDLL, undo: contextlib.ExitStack) -> None:
    before = ctypes.c_int()
    cupti.cuptiGetThreadIdType(ctypes.byref(before))
    library.check(cupti.cuptiSetThreadIdType(_SYSTEM_THREAD_IDS), "choose CUPTI's thread ids")
    undo.callback(_unless_taken_over, cupti.cuptiSetThreadIdType, before)


def _enable_calls(cupti: ctypes.CDLL, undo: contextlib.ExitStack) -> None:
    """All calls on, and then most of them off: calls that are only switched on one by one may give no records."""
    for kind in (_DRIVER_CALLS, _RUNTIME_CALLS):
        _enable(cupti, kind, undo)
    switches = {_DRIVER: cupti.cuptiActivityEnableDriverApi, _RUNTIME: cupti.cuptiActivityEnableRuntimeApi}
    for (domain, callback_id), name in _all_calls().items():
        if name == _OTHER_CALL:
            switches[domain](callback_id, 0)  # until the next client enables the kind


def _unless_taken_over(function: "ctypes._NamedFuncPointer", *args: object) -> None:
    # Switching off now would leave torch.profiler with an empty profile.
    if not holder.torch_profiler_is_running():
        function(*args)


def _discard() -> None:
    """Leave nothing for the next client to find."""
    callbacks().kg_recall_lent()
    _unless_taken_over(library.load().cuptiActivityFlushAll, _FORCED_FLUSH)
    callbacks().kg_forget_lent()
    callbacks().kg_free(ctypes.c_void_p(callbacks().kg_take((ctypes.c_size_t * 2)())))
