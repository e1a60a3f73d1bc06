"""The warnings that a measurement can carry: one code and one rule each."""

import dataclasses
from collections.abc import Iterator

from kgauge.measure.measurement import Measurement, MeasurementWarning
from kgauge.runtime.selection import gpu_names
from kgauge.stats.location import median_interval
from kgauge.stats.uneven import slow_count

_NOISY = 0.03  # the interval's half-width, as a share of the median
_HOST_BOUND = 1.25
_STRAY_DROPS = 0.02


@dataclasses.dataclass
class Circumstances:
    """What was seen while sampling."""

    launches: int | None = None  # per call; None if unknown
    other_streams: int = 0
    kernels: int = 0  # among the launches
    gpus: frozenset[int] = frozenset()  # those that it works on
    unchecked_because: str = ""
    ungated: bool = False
    queue_overflows: bool = False
    throttled_by: set[str] = dataclasses.field(default_factory=set)
    other_processes: int = 0
    other_threads: bool = False  # some launched work of their own
    gates_off: bool = False  # for all entries, since one overfills the queue
    fits_l2: bool = False  # with a warm cache
    dropped: int = 0  # brackets that the gate did not hold
    brackets: int = 1  # in each sample


def warnings_for(m: Measurement, seen: Circumstances) -> Iterator[MeasurementWarning]:
    if seen.ungated:
        cause = "has more launches than the GPU's queue holds" if seen.queue_overflows else "waits for the GPU"
        if seen.gates_off and not seen.queue_overflows:
            cause = "is measured as one that has more launches than the GPU's queue holds"
        effect = "is the GPU's busy time alone" if m.timer == "cupti" else "includes gaps that the host left"
        yield MeasurementWarning(
            "synchronizes", f"The callable {cause}, so it ran without the gate, and the time {effect}."
        )
    elif seen.dropped > _STRAY_DROPS * (kept := seen.brackets * len(m.samples_us)):
        yield MeasurementWarning(
            "samples_dropped",
            f"{seen.dropped} of {seen.dropped + kept} calls waited for the GPU, or the host paused in "
            "them. They are left out, so the time may be too low. Raise max_time_s.",
        )
    if slow_count(m.samples_us) > (m.timer == "host"):  # the host itself may have paused once
        yield MeasurementWarning(
            "uneven",
            f"{m.slow_share:.0%} of the calls take far longer than the others, up to {max(m.samples_us):,.2f} µs. "
            f"The mean is {m.mean_us:,.2f} µs.",
        )
    if seen.other_threads:
        yield MeasurementWarning(
            "other_thread",
            "Another thread of this process is using the GPU. Its work delays the samples, and is counted in them "
            "where it is on the same stream.",
        )
    if seen.launches == 0:
        yield MeasurementWarning(
            "no_gpu_work", 'The callable did no work on the GPU. To time the host, use timer="host".'
        )
    if seen.other_streams:
        effects = {"cupti": "CUPTI timed all streams.", "host": "The time includes launching it and waiting for it."}
        blind = 'This timer sees only work that the current stream waits for. Use timer="cupti".'
        yield MeasurementWarning(
            "other_stream", f"The callable queues work on another stream. {effects.get(m.timer, blind)}"
        )
    if len(seen.gpus) > 1:
        yield MeasurementWarning(
            "other_gpu",
            f"The callable, or another thread meanwhile, works on {gpu_names(seen.gpus)}. The time is the host's, "
            "until all have finished, and L2 is emptied on one at most.",
        )
    if seen.unchecked_because:
        yield MeasurementWarning(
            "streams_unchecked", f"Work on another stream or GPU would go unnoticed: {seen.unchecked_because}"
        )
    if m.below_floor:
        yield MeasurementWarning("below_floor", "The time is below what this timer can resolve, and is an upper bound.")
    elif m.platform == "cuda" and m.timer != "host" and not seen.ungated and m.host_us > _HOST_BOUND * m.median_us:
        yield MeasurementWarning(
            "host_bound",
            "The host takes longer to queue a call than the GPU takes to run it. Outside a graph, the GPU will wait.",
        )
    if seen.throttled_by:
        yield MeasurementWarning(
            "throttled", f"The clocks were held down by {' and '.join(sorted(seen.throttled_by))}."
        )
    if seen.other_processes:
        yield MeasurementWarning(
            "gpu_shared", "Another process has this GPU open, and any work of its own delays the samples."
        )
    low, high = median_interval(m.samples_us)
    if (high - low) / 2 > max(_NOISY * m.median_us, 2 * m.resolution_us):
        yield MeasurementWarning("noisy", f"The median is uncertain by over {_NOISY:.0%}. Raise max_time_s.")
    if (m.bandwidth_share or 0) > 1:
        yield MeasurementWarning(
            "above_peak", "The bandwidth is above the card's peak: the data is in L2, or nbytes is too high."
        )
    elif seen.fits_l2 and m.bandwidth_share:
        yield MeasurementWarning(
            "in_l2", 'Much of the data stays in L2, so the share of peak is not memory traffic. Use cache="rotate".'
        )
