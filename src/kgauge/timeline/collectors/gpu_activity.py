"""Records the GPU's activity during a trace, and puts it on the host's clock."""

import contextlib
import dataclasses
import sys
import threading
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from kgauge.compat import jax
from kgauge.cupti import activity
from kgauge.cupti.activity_rows import CALL, KERNEL, Activity
from kgauge.errors import CuptiError
from kgauge.measure.timers.clock_sync import ClockMap
from kgauge.measure.timers.kernels import Words, kernels_on
from kgauge.runtime.cuda import driver
from kgauge.runtime.platform import Platform
from kgauge.runtime.registry import platform_on
from kgauge.timeline.analysis.losses import other_gpu_notes
from kgauge.timeline.collectors.base import Clocks, Collector
from kgauge.timeline.recorded import AUTOGRAD_THREAD, Recorded
from kgauge.timeline.scopes.arena import own_stream
from kgauge.timeline.zones import Span, ZoneLog

STAMP_KERNEL, STAMPS = "kg_timer_stamp", 5
Correction = Callable[[NDArray[np.int64]], NDArray[np.int64]]


def wait_for_gpus() -> None:
    """Wait until all that the program has asked of any GPU is done."""
    # JAX queues from threads of its own, so its work may not have reached a stream yet.
    if jax.is_started():
        for array in sys.modules["jax"].live_arrays():
            with contextlib.suppress(RuntimeError):  # a donated array, or an error that is the program's to see
                array.block_until_ready()
    for device in driver.devices_in_use():
        platform_on(device).synchronize()


def is_alone(recorded: Recorded) -> bool:
    """Whether no other thread can be inside a CUDA call. NCCL's watchdog and JAX's threads call at any time."""
    found, distributed = recorded.activity["cuda"], sys.modules.get("torch.distributed")
    if jax.is_started() or (distributed and distributed.is_available() and distributed.is_initialized()):
        return False
    callers = set(np.unique(found["thread"][found["kind"] == CALL]).tolist()) - {threading.get_native_id()}
    others = [thread for thread in threading.enumerate() if thread is not threading.current_thread()]
    # A backward thread works only while its caller waits, and tqdm's monitor never touches a GPU.
    return all(recorded.thread_names.get(thread, "").startswith(AUTOGRAD_THREAD) for thread in callers) and all(
        type(thread).__module__.startswith("tqdm") or thread.name.startswith("Dummy-") for thread in others
    )


class ActivityCollector(Collector):
    """CUPTI's records between two bursts of stamp kernels, which tie its clock to the GPU's own."""

    def __init__(self, platform: Platform, zones: ZoneLog) -> None:
        self._platform, self._zones, self._kernels = platform, zones, kernels_on(platform)
        self._stamps = Words(platform, 2 * STAMPS)
        self._found: Activity | None = None
        self._correction: Correction | None = None
        with contextlib.ExitStack() as held:
            self._recording = held.enter_context(activity.record("kg.trace", transfers=True, calls=True))
            self._stamp(closing=False)
            self._held = held.pop_all()

    def _stamp(self, *, closing: bool) -> None:
        stream = own_stream(self._platform)
        for slot in range(STAMPS):
            self._kernels.stamp(stream, self._stamps.address(closing * STAMPS + slot))
        self._stamps_ns = self._stamps.read((1 + closing) * STAMPS, stream)

    def close(self) -> None:
        try:
            with self._zones.own_work("read the clocks"):
                self._stamp(closing=True)
        finally:
            self._held.close()
            self._found = self._recording.activity

    def to_host_ns(self, times_ns: NDArray[np.int64]) -> NDArray[np.int64]:
        """From CUPTI's clock. It is corrected once this collector has gathered."""
        return times_ns if self._correction is None else self._correction(times_ns)

    def gather(self, recorded: Recorded, clocks: Clocks) -> None:
        found = self._found
        if found is None:
            return
        if self._platform in clocks:
            self._correction = clock_correction(found, self._platform.device, self._stamps_ns, clocks[self._platform])
            if self._correction is None and not (found.dropped or found.untimed):
                raise CuptiError(
                    "Another profiler, such as torch.profiler, ran during the trace and took CUPTI's records. "
                    "The zones and scopes are whole, but there is no GPU activity. Run them one after the other."
                )
        if self._correction is None:
            recorded.notes.append("GPU activity is placed by CUPTI's own clock, which may be microseconds off.")
        if not (found["kind"] == CALL).any():
            recorded.notes.append("CUPTI gave no CUDA calls, so there are no arrows, and kgauge's own kernels show.")
        whole = on_host_clock(found, self._platform.device, self.to_host_ns)
        recorded.activity["cuda"] = programs_part(whole, self._zones.own, recorded.start_ns, recorded.end_ns)
        recorded.notes += other_gpu_notes(recorded.activity["cuda"], self._platform.device)


def clock_correction(found: Activity, device: int, stamps_ns: NDArray[np.int64], clock: ClockMap) -> Correction | None:
    """The line through CUPTI's clock that centres the stamp kernels on what they read. None if those are missing."""
    rows = found.rows
    label = found.labels.index(STAMP_KERNEL) if STAMP_KERNEL in found.labels else -1
    ours = (rows["kind"] != CALL) & (rows["device"] == device)
    stamps = rows[ours & (rows["kind"] == KERNEL) & (rows["label"] == label)]
    if len(stamps) < 2 * STAMPS or len(stamps_ns) < 2 * STAMPS:
        return None
    stamps = np.concatenate([stamps[:STAMPS], stamps[-STAMPS:]])
    middles = (stamps["start_ns"] + stamps["end_ns"]) // 2
    errors = (clock.to_host_ns(stamps_ns) - middles).reshape(2, STAMPS)
    picked = errors.argsort(axis=1)[:, STAMPS // 2] + [0, STAMPS]
    (first, last), (first_error, last_error) = middles[picked].tolist(), errors.ravel()[picked].tolist()
    slope = (last_error - first_error) / max(last - first, 1)
    return lambda times: times + first_error + np.rint((times - first) * slope).astype(np.int64)


def on_host_clock(found: Activity, device: int, correction: Correction) -> Activity:
    rows = found.rows.copy()
    ours = (rows["kind"] != CALL) & (rows["device"] == device)
    for column in ("start_ns", "end_ns"):
        rows[column][ours] = correction(rows[column][ours])
    return dataclasses.replace(found, rows=rows[np.argsort(rows["start_ns"], kind="stable")])


def programs_part(found: Activity, own: Sequence[Span], start_ns: int, end_ns: int) -> Activity:
    """Without kgauge's own calls and what they queued, and without the driver calls inside runtime calls."""
    is_call = found["kind"] == CALL
    calls = np.flatnonzero(is_call)
    times, threads = found["start_ns"][calls], found["thread"][calls]
    hidden = (times < start_ns) | (times > end_ns)
    for span in own:
        low, high = np.searchsorted(times, (span.start_ns, span.end_ns))
        hidden[low:high] |= threads[low:high] == span.thread
    keep = ~is_call
    keep[calls[np.unique(found["correlation"][calls], return_index=True)[1]]] = True
    keep &= ~np.isin(found["correlation"], found["correlation"][calls[hidden]])
    return found.where(keep & (found["end_ns"] >= start_ns))
