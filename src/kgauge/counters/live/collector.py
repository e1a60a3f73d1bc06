"""Live mode: counters for a running program. It reads one pass of them, and so never replays anything."""

import contextlib
import threading
from collections.abc import Iterable

from kgauge import settings
from kgauge.counters.live.placement import KernelSlice as KernelSlice
from kgauge.counters.live.placement import LiveRange as LiveRange
from kgauge.counters.live.placement import place_on_kernels, place_on_zones
from kgauge.counters.metrics.catalog import Catalog, gpu_with_counters, parse_names
from kgauge.counters.metrics.overview import MEANINGS
from kgauge.cupti import range_profiler, range_stream
from kgauge.cupti.profiler_calls import error_for
from kgauge.cupti.profiler_host import PassSchedule
from kgauge.errors import CountersError, check_choice
from kgauge.runtime.arrays.libraries import current_stream
from kgauge.runtime.platform import Platform

UNWATCHED_RANGES = 1024  # each takes 1.4 ms to set up on an H200
_UNWATCHED_RENEWAL_S = 0.25  # a counted launch takes about 1 ms
_PROBES = (
    "Tracing adds about 8 instructions to each warp, so instruction and issue metrics read high where warps are "
    "very short. kg.count leaves them out."
)
_TIMING = {
    "kernel": "Counters were read per kernel: kernels ran one at a time and each launch waited for its kernel, "
    "so gaps, overlap and host times are not the program's own.",
    "zone": "Counters were read per outermost zone or graph launch. Kernels inside one still overlap, but the GPU "
    "drains at its edges, and a share of peak over elapsed time includes the gaps between launches.",
}
_UNWATCHED = (
    "CUPTI's one launch callback was taken (torch.profiler keeps it once it has run), so {consequence}. "
    "To avoid that, collect counters before torch.profiler first runs."
)
_CONSEQUENCE = {
    "kernel": f"only {UNWATCHED_RANGES:,} kernels fit between two edges of zones, "
    "and a graph launch or capture ends counting",
    "zone": "graph launches outside zones have no range",
}


def one_pass_schedule(catalog: Catalog, metrics: str | Iterable[str]) -> PassSchedule:
    """The schedule of `metrics`, which is "live" or a list that must fit one pass."""
    if metrics == "live":
        return catalog.schedule(catalog.live_set)
    schedule = catalog.schedule(parse_names(metrics))
    if schedule.passes > 1:
        subset = catalog.one_pass_subset(schedule.metrics)
        cure = f"This subset fits: {','.join(subset)}" if subset else 'None of them fits alone. Use metrics="live"'
        raise CountersError(
            f"These metrics need {schedule.passes} passes on the {catalog.chip}, and a trace runs the program once. "
            f"{cure}. Or use kg.count, which replays."
        )
    return schedule


class LiveCounters:
    """The counters of one trace. It holds the profiler only between `start` and `stop`."""

    def __init__(self, platform: Platform, metrics: str | Iterable[str] = "live", ranges: str = "kernel") -> None:
        check_choice("ranges", ranges, _TIMING)
        self._batch_ranges = settings.counter_ranges()
        self._platform, catalog = gpu_with_counters(platform)
        self._schedule = one_pass_schedule(catalog, metrics)
        self.metrics = self._schedule.metrics
        self.left_out = tuple(m for m in catalog.overview if m not in self.metrics) if metrics == "live" else ()
        self.lost = 0
        self.notes = catalog.overview_notes() if metrics == "live" else []
        if self.left_out:
            names = ", ".join(f"{MEANINGS[name].name} ({name})" for name in self.left_out)
            self._note(f"One pass on the {catalog.chip} has no room for: {names}. kg.count gives them.")
        self._ranges = ranges
        self._held: contextlib.ExitStack | None = None
        self._watched = False
        self._batches: list[range_stream.Batch] = []
        self._zones: dict[str, int] = {}
        self._open: dict[int, list[int | None]] = {}  # by thread: for each open zone, its label if it has the range
        self._lock = threading.RLock()

    def start(self) -> None:
        with self._lock, contextlib.ExitStack() as held:
            if self._held is not None:
                return
            self._platform.synchronize()
            self._watched = held.enter_context(range_stream.subscribed())
            automatic = self._ranges == "kernel"
            room = max(self._batch_ranges, UNWATCHED_RANGES if automatic and not self._watched else 0)
            profiler = held.enter_context(
                range_profiler.enabled(
                    "kg.trace", self._platform, self._schedule, capacity=room + 1, automatic=automatic
                )
            )
            held.callback(self._gather, room + 1)
            if status := range_stream.begin(profiler, room):
                raise error_for(status, "start the counters")
            self._note(_TIMING[self._ranges])
            self._note(_PROBES)
            if not self._watched:
                self._note(_UNWATCHED.format(consequence=_CONSEQUENCE[self._ranges]))
            self._held = held.pop_all()

    def stop(self) -> None:
        with self._lock:
            held, self._held = self._held, None
            if held is not None:
                held.close()

    def push(self, name: str) -> None:
        """A zone begins. It gets a range unless another one is open: CUPTI would replay to nest them."""
        if self._ranges != "zone":
            self._renew_unwatched()
            return
        with self._lock:
            label = None
            if self._held is not None and not self._unseen_capture():
                label = self._zones.setdefault(name, len(self._zones))
                label = label if range_stream.push(label) else None
            self._open.setdefault(threading.get_ident(), []).append(label)

    def pop(self) -> None:
        if self._ranges != "zone":
            self._renew_unwatched()
            return
        with self._lock:
            stack = self._open.get(threading.get_ident())
            if stack and (label := stack.pop()) is not None and self._held is not None:
                range_stream.pop(label)
            if not stack:
                self._open.pop(threading.get_ident(), None)

    def decode(self, kernels: Iterable[KernelSlice]) -> list[LiveRange]:
        """The ranges so far, placed with the help of this GPU's kernel records."""
        kernels = list(kernels)
        if self._ranges == "zone":
            ranges, self.lost = place_on_zones(self._batches, kernels, self.metrics, list(self._zones))
        else:
            ranges, self.lost = place_on_kernels(self._batches, kernels, self.metrics)
            if self._batches and any(kernel.graph_id for kernel in kernels):
                self._note('Kernels inside graph launches have no counters. ranges="zone" gives each launch one range.')
        if self.lost:
            self._note(f"{self.lost:,} counter ranges were lost, and are not shown.")
        return ranges

    def _unseen_capture(self) -> bool:
        return not self._watched and self._platform.is_capturing(current_stream(self._platform.device))

    def _renew_unwatched(self) -> None:
        with self._lock:
            if self._held is not None and not self._watched and not self._unseen_capture():
                range_stream.renew(_UNWATCHED_RENEWAL_S)

    def _gather(self, capacity: int) -> None:
        batches, failure = range_stream.end(len(self.metrics))
        # CUPTI does not report the automatic ranges that it has no room for.
        self._batches += [batch._replace(overflowed=len(batch.rows) == capacity) for batch in batches]
        if failure == range_stream.LOG_FULL:
            self._note(f"Counters stopped early, at {range_stream.MAX_LOG_BYTES >> 20} MiB of values.")
        elif failure:
            self._note(f"Counters stopped early. {error_for(failure, 'read them')}")

    def _note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)
