"""PM sampling: the GPU writes its counters to a ring buffer at a fixed interval, whatever is running."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kgauge.cupti import holder, library
from kgauge.cupti import profiler_calls as calls
from kgauge.cupti.profiler_host import KINDS, Host, PassSchedule, Sampled, name_on
from kgauge.cupti.range_profiler import chip_of, initialize
from kgauge.errors import CountersError, CuptiError
from kgauge.runtime.cuda.platform import CudaPlatform

FIRST_VERSION = 26  # CUDA 12.8. Before it, a full ring cannot be told to keep the latest samples
RING_BYTES = 512 << 20
# CUPTI takes about 45 µs to decode and evaluate a sample, so shorter intervals than this can be read only in bursts.
SUSTAINED_INTERVAL_NS = 75_000
# Decoding empties the ring, and drops what the batch has no room for. Room for a sample takes 25 KB, and 8 µs to clear.
BATCH_SAMPLES, BURST_SAMPLES = 2048, 8192
_BY_TIME, _KEEP_LATEST = 1, 1


@functools.cache
def _reader() -> ctypes.CDLL:
    return library.load_callbacks(Path(__file__).with_suffix(".c"), "Sampling counters")


@functools.cache
def _schedule(device: int, metrics: tuple[str, ...]) -> PassSchedule:
    if library.version() < FIRST_VERSION:
        raise CountersError(
            'Sampled counters need CUPTI 12.8 or newer, and this one is older. Use metrics="live", '
            "or upgrade nvidia-cuda-cupti-cu12, or the framework that pins it."
        )
    chip, query = chip_of(device), calls.PmAvailability(deviceIndex=device).run()
    available = ctypes.create_string_buffer(query.counterAvailabilityImageSize)
    query.pCounterAvailabilityImage = ctypes.addressof(available)
    query.run()
    return schedule_on(chip, metrics, available)


def schedule_on(chip: str, metrics: Sequence[str], available: Sampled = True) -> PassSchedule:
    """For those of the metrics that the chip has, as far as they fit its one pass. The earlier ones go first."""
    host = Host(chip, sampled=True)
    bases = {name for kind in KINDS for name in host.base_metrics(kind)}
    known = [metric for metric in metrics if name_on(chip, metric).partition(".")[0] in bases]
    if known and (schedule := PassSchedule(chip, known, available)).passes == 1:
        return schedule
    taken: list[str] = []
    for metric in known:
        if PassSchedule(chip, [*taken, metric], available).passes == 1:
            taken.append(metric)
    if not taken:
        raise CountersError(f'The {chip} can sample none of these counters. Use metrics="live".')
    return PassSchedule(chip, taken, available)


def _field(call: calls.Call, name: str) -> int:
    return int(ctypes.addressof(call) + getattr(type(call), name).offset)


def _fill(rows: NDArray[Any], call: calls.Call, index: str, result: int) -> None:
    """Run `call` for each row, and copy what it leaves at the address `result`."""
    function = ctypes.cast(call.function(), ctypes.c_void_p).value or 0
    step = (ctypes.c_size_t * 5)(function, ctypes.addressof(call), _field(call, index), result, rows.shape[1] * 8)
    if status := _reader().kg_read(step, ctypes.c_size_t(len(rows)), rows.ctypes):
        raise calls.error_for(status, call.doing)


class PmSampler:
    def __init__(self, handle: int, schedule: PassSchedule, interval_ns: int) -> None:
        self.metrics = schedule.metrics
        keeps_up = interval_ns >= SUSTAINED_INTERVAL_NS
        room = BATCH_SAMPLES if keeps_up else BURST_SAMPLES
        # From one read to the next. Where reading keeps up, this leaves room for the samples that come during a read.
        self.period_s = room * (1 / 4 if keeps_up else 3 / 4) * interval_ns / 1e9
        own, names = {"pPmSamplingObject": handle}, {"numMetrics": len(schedule.metrics)}
        config = {"configSize": len(schedule.image), "pConfig": ctypes.addressof(schedule.image)}
        ring = {"hardwareBufferSize": RING_BYTES, "hwBufferAppendMode": _KEEP_LATEST}
        calls.PmSetConfig(**own, **config, **ring, samplingInterval=interval_ns, triggerMode=_BY_TIME).run()
        size = calls.PmGetCounterDataSize(**own, **names, pMetricNames=schedule.names, maxSamples=room).run()
        self._data = ctypes.create_string_buffer(size.counterDataSize)
        address = ctypes.addressof(self._data)
        data = {"pCounterDataImage": address, "counterDataImageSize": len(self._data)}
        self.start, self.stop = calls.PmStart(**own), calls.PmStop(**own)
        self._clear = calls.PmCounterDataImageInitialize(**own, counterDataSize=len(self._data), pCounterData=address)
        self._decode, self._tally = calls.PmDecodeData(**own, **data), calls.PmGetCounterDataInfo(**data)
        self._info = calls.PmGetSampleInfo(**own, **data)
        self._one_sample = (ctypes.c_double * len(schedule.metrics))()
        host = {"pHostObject": schedule.host.handle, "pMetricValues": ctypes.addressof(self._one_sample)}
        self._values = calls.EvaluateToGpuValues(**data, **names, **host, ppMetricNames=schedule.names)
        self._clear.run()

    def read(self) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        """The samples since the last read, as far as they fit: their starts and ends, and their values."""
        if (status := self._decode.status()) and not self._decode.overflow:  # samples were lost; their times show it
            raise calls.error_for(status, self._decode.doing)
        count = self._tally.run().numCompletedSamples
        times, values = np.empty((count, 2), np.int64), np.empty((count, self._values.numMetrics))
        _fill(times, self._info, "sampleIndex", _field(self._info, "startTimestamp"))
        _fill(values, self._values, "rangeIndex", ctypes.addressof(self._one_sample))
        self._clear.run()
        return times, values


@contextlib.contextmanager
def enabled(who: str, platform: CudaPlatform, metrics: Sequence[str], interval_ns: int) -> Iterator[PmSampler]:
    """Hold the GPU's counters. Nothing else on the machine can profile until they are released.

    The sampler's `metrics` are those that this GPU can sample.
    """
    _reader()
    with contextlib.ExitStack() as undo:
        try:
            undo.enter_context(holder.hold("profiler", who))
        except CuptiError as error:
            raise CountersError(str(error)) from None
        with platform.context.active():
            initialize()
            schedule = _schedule(platform.device, tuple(metrics))
            handle = calls.PmEnable(deviceIndex=platform.device).run().pPmSamplingObject
            undo.callback(calls.PmDisable(pPmSamplingObject=handle).status)
            sampler = PmSampler(handle, schedule, interval_ns)
        yield sampler
